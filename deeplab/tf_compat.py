"""Imports TensorFlow and tf-slim. Every workaround for them is here, with its reason."""

import logging
import os
import platform
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from deeplab.filesystem import get_cache_directory
from deeplab.progress import suppress_stderr
from deeplab.system import get_cpu_count, read_cpu_flags

__all__ = ["disable_autograph", "has_onednn", "slim", "tf"]

XLA_CACHE_DIRECTORY = get_cache_directory() / "xla"
MAX_XLA_ENTRIES = 32
UID_ALIGNMENT = 2**18
ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "GRPC_VERBOSITY": "NONE",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    # Outside XLA, cuDNN would build and time every algorithm again for each new image size.
    # With these it builds only its first choice, and times nothing.
    "TF_CUDNN_DETERMINISTIC": "1",
    "TF_CUDNN_USE_AUTOTUNE": "0",
}
if platform.machine() in ("x86_64", "AMD64"):
    ENVIRONMENT["TF_ENABLE_ONEDNN_OPTS"] = "1"  # off by default on CPUs with only AVX2
if get_cpu_count() < (os.process_cpu_count() or 1):  # TensorFlow ignores cgroup quotas
    ENVIRONMENT |= dict.fromkeys(
        ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"), str(get_cpu_count())
    )
os.environ.update(ENVIRONMENT | dict(os.environ))
xla_flags = os.environ.get("TF_XLA_FLAGS", "")
# XLA fails the step if it cannot write to its cache.
cache_parent = next(filter(os.path.exists, [XLA_CACHE_DIRECTORY, *XLA_CACHE_DIRECTORY.parents]))
if "tf_xla_persistent_cache" not in xla_flags and os.access(cache_parent, os.W_OK):
    os.environ["TF_XLA_FLAGS"] = (
        f'{xla_flags} --tf_xla_persistent_cache_directory="{XLA_CACHE_DIRECTORY}"'
    )

# slim.conv2d calls these deprecated methods on the layer that it builds.
warnings.filterwarnings("ignore", message=r"`layer\.(apply|updates)`")

with suppress_stderr():
    import tensorflow as tf
    import tf_slim as slim
    from tensorflow.python.eager import record
    from tensorflow.python.framework import convert_to_constants, ops
    from tensorflow.python.util import _pywrap_util_port

    tf.get_logger().setLevel(logging.ERROR)
    logging.getLogger("absl").setLevel(logging.ERROR)
    tf.config.list_physical_devices()
    _pywrap_util_port.IsMklEnabled()  # the first call prints a notice

# tf.data would rewrite its functions with AutoGraph, which none needs and which takes a second.
disable_autograph = tf.autograph.experimental.do_not_convert


def has_onednn() -> bool:
    """Return whether oneDNN runs the CPU kernels. TensorFlow has no public API for this."""
    return bool(_pywrap_util_port.IsMklEnabled())


def has_slow_single_image_kernel(dtype: tf.DType) -> bool:
    """Return whether a 2D convolution of batch 1 with a variable kernel is 300 times slower.

    TensorFlow then fixes the kernel's layout, for which oneDNN has only its reference code on AVX2.
    """
    flags = read_cpu_flags()
    is_avx2 = "avx2" in flags and ("avx512f" not in flags or "ONEDNN_MAX_CPU_ISA" in os.environ)
    return is_avx2 and dtype == tf.float32 and has_onednn()


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Recent GPUs round float32 products to 10 bits by default."""
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)


def call_with_gradient(
    forward: Callable[[], tf.Tensor], inputs: list[tf.Tensor], gradient_fn: Callable[..., Any]
) -> tf.Tensor:
    """Like tf.custom_gradient, whose global registry would keep each graph and its variables."""
    with record.stop_recording():
        outputs = forward()
    record.record_operation("CustomGradient", [outputs], inputs, gradient_fn)
    return outputs


def freeze_function(function: Any) -> Callable[[Any], Any]:
    """Turn a concrete function's variables into constants. TensorFlow has no public API for it."""
    frozen = convert_to_constants.convert_variables_to_constants_v2(function)
    return lambda inputs: tf.nest.pack_sequence_as(
        function.structured_outputs, tf.nest.flatten(frozen(tf.constant(inputs)))
    )


def compile_function(function: Callable[..., Any], hardware: str) -> Callable[..., Any]:
    """Compile with XLA, through its persistent cache.

    The cache's key has the traced function's name, but not the GPU model, so the name gets that.
    The name also ends in a global counter, which must not depend on what the process did before.
    """

    def wrapper(*arguments: Any) -> Any:
        return function(*arguments)

    wrapper.__name__ = f"compiled_{zlib.crc32(f'{tf.__version__} {hardware}'.encode()):x}"
    for _ in range(-ops.uid() % UID_ALIGNMENT):
        ops.uid()
    with suppress(OSError):  # another job may be deleting the same entries
        for path in sorted(XLA_CACHE_DIRECTORY.iterdir(), key=os.path.getmtime)[:-MAX_XLA_ENTRIES]:
            path.unlink()
    return tf.function(wrapper, jit_compile=True, autograph=False)
