"""Readers of weight files that do not depend on the backbone."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from deeplab.errors import InputError
from deeplab.model.context import Weights
from deeplab.tf_compat import tf

TORCH_CONV_NAMES = {"weight": "weights", "bias": "biases"}
TORCH_NORM_NAMES = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "moving_mean",
    "running_var": "moving_variance",
}


def read_safetensors(path: Path) -> Weights:
    try:
        return load_file(path)
    except (SafetensorError, OSError, TypeError) as error:
        raise InputError(f"{path}: is not a readable safetensors file ({error}).") from None


def create_torch_readers(
    find_scope: Callable[[str], str | None],
) -> dict[str, Callable[[Path, Any], Weights]]:
    """Return Backbone.readers. `find_scope` maps a PyTorch module's name to its variable scope."""

    def read_torch_weights(path: Path, backbone: Any) -> Weights:
        weights = read_safetensors(path)
        for name, value in [*weights.items()]:
            module, _, leaf = name.rpartition(".")
            if not (scope := find_scope(module)):
                continue
            if value.ndim > 1:  # a linear layer is a 1x1 convolution
                value = value.reshape((*value.shape, 1, 1)[:4]).transpose(2, 3, 1, 0)
            if f"{module}.running_mean" in weights:
                scope += "/BatchNorm"
            is_conv = np.ndim(weights.get(f"{module}.weight", 0)) > 1
            leaf = (TORCH_CONV_NAMES if is_conv else TORCH_NORM_NAMES).get(leaf, leaf)
            weights[f"{backbone.name}/{scope}/{leaf}"] = value
        return weights

    return {".safetensors": read_torch_weights}


def read_slim_checkpoint(path: Path) -> Weights:
    """Read a V1 or V2 checkpoint, given its prefix, any of its files, or its directory."""
    if path.is_dir():
        # The directory's `checkpoint` file often names a path on the machine that wrote it.
        files = [*path.glob("*.index"), *path.glob("*.ckpt"), *path.glob("train/*.index")]
        path = max(files, key=lambda file: (len(file.name), file.name), default=path)
    try:
        reader = tf.train.load_checkpoint(re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", str(path)))
        names = [n for n in reader.get_variable_to_shape_map() if not re.search(r"/Adam(_1)?$", n)]
        return {name: np.asarray(reader.get_tensor(name)) for name in names}
    except tf.errors.OpError, ValueError, IndexError, RuntimeError:
        raise InputError(
            f"{path}: is not a readable TensorFlow checkpoint. Check the path, and that all of "
            "the checkpoint's files exist."
        ) from None
