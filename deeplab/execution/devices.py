"""Selects this machine's devices and the precision that they compute in."""

import logging
import os
import re
import subprocess
import timeit
from pathlib import Path
from typing import Any

from deeplab.config import Precision
from deeplab.errors import InputError
from deeplab.system import read_cpu_flags
from deeplab.tf_compat import has_onednn, tf

logger = logging.getLogger(__name__)
UNUSABLE_GPU_MESSAGE = (
    "This machine has an NVIDIA card that TensorFlow cannot use. Install CUDA with "
    '`pip install ".[gpu]"` in the project\'s directory, and check `nvidia-smi`. To use the CPU, '
    "pass --devices cpu."
)
FALLBACK_GPU_MEMORY = 8 * 2**30


def has_visible_nvidia_gpu() -> bool:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and any(Path("/dev").glob("nvidia[0-9]*"))


def select_gpus(choice: str | None, requires_usable_gpu: bool) -> list[Any]:
    gpus: list[Any] = tf.config.list_physical_devices("GPU")
    if choice is None:
        if not gpus and has_visible_nvidia_gpu():
            if requires_usable_gpu:
                raise InputError(UNUSABLE_GPU_MESSAGE)
            logger.warning(UNUSABLE_GPU_MESSAGE)
        return gpus
    names = re.split(r"\s*,\s*", choice.lower().replace("gpu:", ""))
    if {*names} == {"cpu"}:
        return []
    if not {*names} <= {*map(str, range(len(gpus)))}:
        raise InputError(
            f"--devices {choice}: must be 'cpu', or GPU indices such as 0,1. "
            f"TensorFlow sees {len(gpus)} GPUs."
        )
    return [gpus[int(name)] for name in dict.fromkeys(names)]


def configure_devices(choice: str | None, requires_usable_gpu: bool = False) -> list[Any]:
    """Make only the chosen devices visible, and return the GPUs among them."""
    gpus = select_gpus(choice, requires_usable_gpu)
    try:
        if gpus != tf.config.get_visible_devices("GPU"):
            tf.config.set_visible_devices(gpus, "GPU")
        if not gpus and choice and "," in choice:
            tf.config.set_logical_device_configuration(
                tf.config.list_physical_devices("CPU")[0],
                [tf.config.LogicalDeviceConfiguration() for _ in choice.split(",")],
            )
    except RuntimeError:
        raise InputError(
            f"devices: '{choice}' needs a new process, because TensorFlow is initialized."
        ) from None
    return gpus


def select_precision(gpus: list[Any]) -> Precision:
    if gpus:
        details = map(tf.config.experimental.get_device_details, gpus)
        oldest = min(detail.get("compute_capability", (0, 0)) for detail in details)
        return "bfloat16" if oldest >= (8, 0) else "float16" if oldest >= (7, 0) else "float32"
    has_bfloat16 = read_cpu_flags() & {"avx512_bf16", "amx_bf16"}
    return "bfloat16" if has_bfloat16 and has_onednn() else "float32"


def measure_gflops(precision: Precision) -> float:
    """Time a matrix product on the CPU. The best of several repeats ignores brief contention."""
    size = 1024
    with tf.device("CPU"):
        matrix = tf.ones((size, size), precision)
        seconds = min(timeit.repeat(lambda: tf.matmul(matrix, matrix), number=1, repeat=20))
    return max(float(f"{2 * size**3 / seconds / 1e9:.2g}"), 1)


def query_gpu_memory() -> int:
    """Return the bytes of the smallest card. TensorFlow reports only the memory in use."""
    command = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        return 2**20 * min(map(int, subprocess.check_output(command, timeout=30).split()))
    except OSError, ValueError, subprocess.SubprocessError:
        return FALLBACK_GPU_MEMORY
