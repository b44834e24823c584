"""ONNX, in float32 or int8."""

import json
import logging
import mmap
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from deeplab.exporters.exporter import WEIGHTS_ONLY, Exporter, create_export_context
from deeplab.filesystem import check_replaceable
from deeplab.inference.backends import METADATA_NAME, import_optional_dependency
from deeplab.inference.network import InferenceNetwork, Outputs
from deeplab.model.backbones import get_backbone
from deeplab.model.context import Weights
from deeplab.model.convolution import (
    Convolve,
    convolve_by_kernel_rows,
    convolve_with_explicit_padding,
)
from deeplab.tf_compat import tf

onnx, tf2onnx, reference, quantization = (
    import_optional_dependency(name, "onnx")
    for name in ("onnx", "tf2onnx", "onnx.reference", "onnxruntime.quantization")
)


def fold_constants(graph: Any, inputs: Weights) -> None:
    """Bind `inputs` to constants, and evaluate every node that depends only on constants."""
    values = inputs | {item.name: onnx.numpy_helper.to_array(item) for item in graph.initializer}
    for node in [*graph.node]:
        if all(name in values for name in node.input):
            outputs = reference.ReferenceEvaluator(node).run(None, values)
            values.update(zip(node.output, outputs, strict=True))
            graph.node.remove(node)
    used_names = dict.fromkeys(n for node in graph.node for n in node.input if n in values)
    del graph.initializer[:], graph.input[1:]
    graph.initializer.extend(onnx.numpy_helper.from_array(values[n], n) for n in used_names)


def convert_network(network: InferenceNetwork, convolve: Convolve) -> Any:
    """tf2onnx copies every constant dozens of times, so the kernels pass through it as inputs."""
    logging.getLogger("tf2onnx").setLevel(logging.ERROR)
    kernels = {name: value for name, value in network.weights.items() if value.ndim == 4}
    specs = {name: tf.TensorSpec(value.shape, name=name) for name, value in kernels.items()}

    @tf.function(autograph=False)
    def segment(pixels: tf.Tensor, kernels: dict[str, tf.Tensor]) -> Outputs:
        return network.build(pixels, create_export_context(network.weights | kernels, convolve))

    model, _ = tf2onnx.convert.from_function(segment, [network.images_spec, specs], opset=17)
    fold_constants(model.graph, kernels)
    for value in (*model.graph.input, *model.graph.output):
        dimensions = value.type.tensor_type.shape.dim
        for dimension, name in zip(dimensions, ("batch", "height", "width"), strict=False):
            dimension.dim_param = name
    return model


def quantize_pads(graph: Any) -> None:
    """ONNX Runtime would dequantize a tensor and quantize it again, only to pad it."""
    producers = {node.output[0]: node for node in graph.node}
    consumers = {name: node for node in graph.node for name in node.input}
    for pad in [node for node in graph.node if node.op_type == "Pad"]:
        producer, consumer = producers[pad.input[0]], consumers[pad.output[0]]
        if consumer.op_type == "QuantizeLinear" and producer.input[1:] == consumer.input[1:]:
            zero_point = consumer.input[2]
            pad.input[:], pad.output[:] = (
                (producer.input[0], pad.input[1], zero_point),
                consumer.output,
            )
            graph.node.remove(consumer)
    used_names = {name for node in graph.node for name in node.input}
    for node in [node for node in graph.node if node.op_type == "DequantizeLinear"]:
        if node.output[0] not in used_names:
            graph.node.remove(node)


def save_model(model: Any, metadata_json: str, path: Path) -> None:
    encoding = json.loads(metadata_json)["encoding"]
    properties = {key: json.dumps(encoding[key]) for key in ("classes", "pixel_range", "bands")}
    onnx.helper.set_model_props(model, {METADATA_NAME: metadata_json, **properties})
    path.write_bytes(model.SerializeToString())


def write_float(
    network: InferenceNetwork, metadata_json: str, path: Path, _: list[np.ndarray]
) -> None:
    save_model(convert_network(network, convolve_with_explicit_padding), metadata_json, path)


def write_int8(
    network: InferenceNetwork,
    metadata_json: str,
    path: Path,
    calibration_images: list[np.ndarray],
    **weight_options: Any,
) -> None:
    batches = ({"pixels": image[None]} for image in calibration_images)
    model = convert_network(network, convolve_by_kernel_rows)
    float_names = []
    if count := get_backbone(network.architecture.backbone).float_layer_count:
        nodes = [*model.graph.node]
        end = [index for index, node in enumerate(nodes) if node.op_type == "Conv"][count]
        float_names = [node.name for node in nodes[:end]]
    with tempfile.TemporaryDirectory() as directory:
        quantization.quantize_static(
            model,
            Path(directory, "int8.onnx"),
            SimpleNamespace(get_next=lambda: next(batches, None)),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            op_types_to_quantize=["Conv", "Add", "Relu", "MaxPool", "Concat", "Pad", "Slice"],
            nodes_to_exclude=float_names,
            **weight_options,
        )
        model = onnx.load(Path(directory, "int8.onnx"))
    quantize_pads(model.graph)
    save_model(model, metadata_json, path)


def write_int8_weights(
    network: InferenceNetwork, metadata_json: str, path: Path, _: list[np.ndarray]
) -> None:
    """Store kernels in int8, which the runtime converts to float32 once, on loading."""
    model = convert_network(network, convolve_with_explicit_padding)
    graph, helper = model.graph, onnx.helper
    kernel_names = {node.input[1] for node in graph.node if node.op_type == "Conv"}
    for item in [item for item in graph.initializer if item.name in kernel_names]:
        kernel, name = onnx.numpy_helper.to_array(item), item.name
        scale = np.abs(kernel).max((1, 2, 3), keepdims=True).clip(1e-20) / 127
        item.CopyFrom(onnx.numpy_helper.from_array(np.int8(np.rint(kernel / scale)), f"{name}/q"))
        graph.initializer.append(onnx.numpy_helper.from_array(scale, f"{name}/scale"))
        to_float = {"to": onnx.TensorProto.FLOAT}
        graph.node.insert(0, helper.make_node("Mul", [f"{name}/f", f"{name}/scale"], [name]))
        graph.node.insert(0, helper.make_node("Cast", [f"{name}/q"], [f"{name}/f"], **to_float))
    save_model(model, metadata_json, path)


def is_own_export(path: Path) -> bool:
    serialized_key = onnx.StringStringEntryProto(key=METADATA_NAME).SerializeToString()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data[:1] == b"\x08" and data.rfind(serialized_key) >= 0  # field 1 is ir_version


# On x86 CPUs without VNNI, ONNX Runtime adds pairs of uint8 x int8 products in 16 bits, which
# saturates. None of these can: 7-bit weights are as fast, and uint8 weights more accurate.
EXPORTER = Exporter(
    lambda path: check_replaceable([path], is_own_export),
    write_float,
    {
        "7-bit weights": partial(write_int8, reduce_range=True),
        "uint8 weights": partial(write_int8, weight_type=quantization.QuantType.QUInt8),
        WEIGHTS_ONLY: write_int8_weights,
    },
)
