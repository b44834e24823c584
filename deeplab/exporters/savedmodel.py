"""SavedModel, for TensorFlow Serving."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from deeplab.errors import InputError
from deeplab.execution.decoding import decode_image
from deeplab.exporters.exporter import Exporter, create_export_context
from deeplab.filesystem import write_text
from deeplab.inference.backends import SAVEDMODEL_METADATA_PATH
from deeplab.inference.network import InferenceNetwork
from deeplab.model.convolution import convolve_natively
from deeplab.tf_compat import tf

OWN_FILES = re.compile(
    r"(saved_model|fingerprint)\.pb|variables/variables\.(index|data-\d+-of-\d+)"
    r"|assets\.extra/deeplab\.json"
)


def create_module(function: Any) -> tf.Module:
    module = tf.Module()
    module.segment, module.weights = function, list(function.get_concrete_function().variables)
    return module


def write_savedmodel(
    network: InferenceNetwork, metadata_json: str, path: Path, _: list[np.ndarray]
) -> None:
    # Constant kernels avoid has_slow_single_image_kernel on whichever CPU serves the model.
    @tf.function(input_signature=[network.images_spec], autograph=False)
    def segment(pixels: tf.Tensor) -> Any:
        return network.build(pixels, create_export_context(network.weights, convolve_natively))

    # TensorFlow Serving's REST API takes base64 for inputs whose names end in _bytes.
    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "image_bytes")])
    def segment_encoded(image_bytes: tf.Tensor) -> Any:
        return segment(tf.map_fn(decode_image, image_bytes, fn_output_signature=tf.uint8))

    signatures = {"serving_default": segment}
    if not network.architecture.band_mean:  # TensorFlow cannot decode TIFF
        signatures["serving_bytes"] = segment_encoded
    tf.saved_model.save(create_module(segment), str(path), signatures)
    write_text(path / SAVEDMODEL_METADATA_PATH, metadata_json)


def check_output(path: Path) -> None:
    if path.exists() and not path.is_dir():
        raise InputError(f"{path}: is a file, and a SavedModel is a directory. Use another path.")
    is_export = (path / SAVEDMODEL_METADATA_PATH).exists()
    # The whole directory is replaced, so even an empty file of the user's would be lost.
    for file in path.rglob("*"):
        is_own = is_export and OWN_FILES.fullmatch(file.relative_to(path).as_posix())
        if (file.is_symlink() or not file.is_dir()) and not is_own:
            raise InputError(
                f"{file}: was not written by this command, which does not delete it. Move it, or "
                "use another output path."
            )


EXPORTER = Exporter(check_output, write_savedmodel)
