"""Opens a run or an export as a forward function. Only those that need TensorFlow import it."""

import importlib
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from deeplab.checkpoints.manager import CheckpointName
from deeplab.checkpoints.run_directory import RunDirectory
from deeplab.config import OutputStride
from deeplab.errors import InputError
from deeplab.filesystem import read_bytes
from deeplab.inference.predictor import ForwardFunction
from deeplab.parsing import read_text
from deeplab.progress import suppress_stderr
from deeplab.schemas import ModelMetadata
from deeplab.system import get_cpu_count

if TYPE_CHECKING:
    from deeplab.inference.network import InferenceNetwork

METADATA_NAME = "deeplab.json"
SAVEDMODEL_METADATA_PATH = Path("assets.extra", METADATA_NAME)
# No cuDNN search for each new image size, and no rounding to TF32.
CUDA_PROVIDER = "CUDAExecutionProvider", {"cudnn_conv_algo_search": "HEURISTIC", "use_tf32": "0"}

type LoadedModel = tuple[ModelMetadata, ForwardFunction]


@dataclass(frozen=True)
class ModelSource:
    """A run or an export, and how to open it."""

    path: Path
    checkpoint: CheckpointName = "best"
    output_stride: OutputStride | None = None
    devices: str | None = None

    @property
    def run(self) -> RunDirectory | None:
        markers = self.path / "saved_model.pb", self.path / SAVEDMODEL_METADATA_PATH
        is_export = self.path.is_file() or any(path.exists() for path in markers)
        return None if is_export else RunDirectory(self.path)

    def read_run_metadata(self) -> ModelMetadata:
        """The same weights work at either output stride, because dilation rates scale with it."""
        metadata = RunDirectory(self.path).read_metadata()
        changes = {"output_stride": self.output_stride or metadata.architecture.output_stride}
        metadata.architecture = metadata.architecture.model_copy(update=changes)
        return metadata

    def load_network(self) -> InferenceNetwork:
        architecture = self.read_run_metadata().architecture
        checkpoint = RunDirectory(self.path).checkpoints.load(self.checkpoint)
        from deeplab.inference.network import InferenceNetwork

        return InferenceNetwork(architecture, checkpoint.arrays, self.path)


def import_optional_dependency(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(
            f'{module} is not installed. In the project\'s directory, run: pip install ".[{extra}]"'
        ) from None


def wrap_batch_function(function: Callable[[np.ndarray], Any]) -> ForwardFunction:
    """Adapt a function from a batch of images to a dict with `classes` and `scores`."""

    def forward(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        outputs = function(image[None])
        return np.asarray(outputs["classes"])[0], np.asarray(memoryview(outputs["scores"]))[0]

    return forward


def select_onnx_providers(available: list[str], devices: str | None) -> list[Any]:
    name, options = CUDA_PROVIDER
    first_device = (devices or "0").lower().replace("gpu:", "").split(",")[0].strip()
    if name not in available or not first_device.isdecimal():
        return ["CPUExecutionProvider"]
    return [(name, options | {"device_id": first_device}), "CPUExecutionProvider"]


def open_onnx(source: ModelSource) -> tuple[str, Callable[[np.ndarray], Any]]:
    runtime = import_optional_dependency("onnxruntime", "onnx")
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = get_cpu_count(), 3
    options.enable_mem_pattern = False  # it would keep a plan, and its memory, for each image size
    # A spinning thread would starve the threads that decode and write.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    providers = select_onnx_providers(runtime.get_available_providers(), source.devices)
    if len(providers) > 1:
        runtime.preload_dlls()  # finds the CUDA libraries that pip installed
    session, names = (
        runtime.InferenceSession(source.path, options, providers),
        ["classes", "scores"],
    )
    return session.get_modelmeta().custom_metadata_map[METADATA_NAME], lambda images: dict(
        zip(names, session.run(names, {"pixels": images}), strict=True)
    )


def open_tflite(source: ModelSource) -> tuple[str, Callable[[np.ndarray], Any]]:
    runtime = import_optional_dependency("ai_edge_litert.interpreter", "tflite")
    metadata_json = zipfile.Path(source.path, METADATA_NAME).read_text("utf-8")
    interpreter = runtime.Interpreter(str(source.path), num_threads=get_cpu_count())
    with suppress_stderr():
        interpreter.allocate_tensors()
    runner = interpreter.get_signature_runner()
    return metadata_json, lambda images: runner(pixels=images)


def open_savedmodel(source: ModelSource) -> tuple[str, Callable[[np.ndarray], Any]]:
    from deeplab.execution.devices import configure_devices
    from deeplab.tf_compat import freeze_function, has_slow_single_image_kernel, tf

    metadata_json, gpus = (
        read_text(source.path / SAVEDMODEL_METADATA_PATH),
        configure_devices(source.devices),
    )
    module = tf.saved_model.load(source.path)
    # Version 1 exports keep their kernels in variables.
    if module.weights and not gpus and has_slow_single_image_kernel(tf.float32):
        return metadata_json, freeze_function(module.segment.concrete_functions[0])
    return metadata_json, lambda images: module.segment(images)  # `module` owns the variables


def open_export(source: ModelSource) -> LoadedModel:
    path = source.path
    if path.is_dir():
        open_format = open_savedmodel
    else:
        open_format = open_tflite if read_bytes(path, 8)[4:] == b"TFL3" else open_onnx
    try:
        metadata_json, function = open_format(source)
    except InputError:
        raise
    except Exception as error:  # the runtimes' exceptions share no narrower base class
        cause = " ".join(str(error).split())[:200]
        raise InputError(
            f"{path}: is not a valid deeplab export ({cause}). Export again."
        ) from None
    metadata = ModelMetadata.parse(metadata_json, path)
    if source.output_stride not in (None, metadata.architecture.output_stride):
        raise InputError(f"{path}: its output stride is fixed. Export again with --output-stride.")
    return metadata, wrap_batch_function(function)


def open_model(source: ModelSource) -> LoadedModel:
    if not (run := source.run):
        return open_export(source)
    metadata, config, network = source.read_run_metadata(), run.read_config(), source.load_network()
    from deeplab.execution.devices import configure_devices, select_precision
    from deeplab.inference.network import create_inference_context

    gpus = configure_devices(source.devices)
    precision = config.precision or select_precision(gpus)
    if not gpus:
        return metadata, wrap_batch_function(network.create_cpu_session(precision))
    function = network.create_function(
        network.weights, lambda variables: create_inference_context(variables, precision, True)
    )
    return metadata, wrap_batch_function(function)
