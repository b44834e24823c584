"""TFLite, in float32 or int8."""

import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from deeplab.exporters.exporter import WEIGHTS_ONLY, Exporter, create_export_context
from deeplab.exporters.savedmodel import create_module
from deeplab.filesystem import check_replaceable, read_bytes
from deeplab.inference.backends import METADATA_NAME, import_optional_dependency
from deeplab.inference.network import InferenceNetwork
from deeplab.model.convolution import convolve_with_explicit_padding
from deeplab.tf_compat import tf


def quantize_model(converter: Any, calibration_images: list[np.ndarray]) -> bytes:
    """Upsampling the logits stays in float32, where TFLite is ten times as fast."""
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([image[None]] for image in calibration_images)
    tools = tf.lite.experimental  # only its debugger can exclude ops
    float_ops = ["BATCH_MATMUL", "MUL", "RESHAPE"]
    if calibration_images[0].dtype == np.float32:  # before normalization, bands need over 8 bits
        float_ops += ["RESIZE_BILINEAR", "AVERAGE_POOL_2D", "SUB"]
    options = tools.QuantizationDebugOptions(denylisted_ops=float_ops)
    debugger = tools.QuantizationDebugger(converter=converter, debug_options=options)
    return debugger.get_nondebug_quantized_model()


def quantize_weights(converter: Any, _: list[np.ndarray]) -> bytes:
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    return converter.convert()


def write_tflite(
    network: InferenceNetwork,
    metadata_json: str,
    path: Path,
    calibration_images: list[np.ndarray],
    convert: Callable[[Any, list[np.ndarray]], bytes] = lambda converter, _: converter.convert(),
) -> None:
    import_optional_dependency("ai_edge_litert", "tflite")  # verification needs it
    function = network.create_function(
        network.weights,
        lambda variables: create_export_context(variables, convolve_with_explicit_padding),
    )
    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [function.get_concrete_function()], create_module(function)
    )
    path.write_bytes(convert(converter, calibration_images))
    with zipfile.ZipFile(path, "a") as archive:  # TFLite's standard way to attach files
        archive.writestr(METADATA_NAME, metadata_json)


def is_own_export(path: Path) -> bool:
    is_archive = read_bytes(path, 8)[4:] == b"TFL3" and zipfile.is_zipfile(path)
    return is_archive and zipfile.Path(path, METADATA_NAME).exists()


EXPORTER = Exporter(
    lambda path: check_replaceable([path], is_own_export),
    write_tflite,
    {
        "int8": partial(write_tflite, convert=quantize_model),
        WEIGHTS_ONLY: partial(write_tflite, convert=quantize_weights),
    },
)
