"""The network's weights as a dict under slim's variable names: specs, initial values, folding."""

import functools
import zlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from deeplab.errors import InputError, format_truncated_list
from deeplab.model.backbones import get_backbone
from deeplab.model.context import ForwardContext, Kind, VariableSpec, Weights
from deeplab.model.network import compute_logits, create_images_spec
from deeplab.model.normalization import EPSILON
from deeplab.schemas import Architecture
from deeplab.tf_compat import tf

type Specs = dict[str, VariableSpec]


@functools.lru_cache(8)
def collect_variable_specs(architecture: Architecture) -> Specs:
    strides = get_backbone(architecture.backbone).list_output_strides(architecture.stages)
    if architecture.output_stride not in strides:
        raise InputError(
            f"output_stride: must be {' or '.join(map(str, strides))} for {architecture.backbone} "
            f"with {architecture.stages} stages, not {architecture.output_stride}."
        )
    context = ForwardContext(None, min_convolve_channels=0)  # slim's layers are slower to trace
    with tf.Graph().as_default():
        channel_count = create_images_spec(architecture).shape[3]
        compute_logits(tf.zeros((1, 33, 33, channel_count)), architecture, context)
    return context.specs


def get_input_kernel_name(specs: Specs) -> str:
    """Specs are in the order of declaration, and every backbone starts with a convolution."""
    return next(iter(specs))


def create_initial_value(name: str, spec: VariableSpec, seed: int) -> np.ndarray:
    if spec.kind != "kernel":
        return np.full(spec.shape, spec.kind in ("scale", "variance"), np.float32)
    random = np.random.default_rng([seed, zlib.crc32(name.encode())])
    kernel = random.standard_normal(spec.shape, np.float32)
    if spec.role.zero_outer_taps:
        kernel *= np.pad([[1]], 1)[..., None, None]
    # A third of He's variance: under batch norm, smaller kernels learn faster.
    return kernel * np.float32(np.sqrt(2 / 3 / np.prod(spec.shape[:3])))


def select_matching_weights(weights: Weights, specs: Specs, origin: object) -> Weights:
    """Return the entry of `weights` for each spec, or raise if one is missing or misshapen."""
    errors = [
        f"{name} is "
        + (f"{weights[name].shape}, not {spec.shape}" if name in weights else "missing")
        for name, spec in specs.items()
        if name not in weights or weights[name].shape != spec.shape
    ]
    if errors:
        raise InputError(
            f"{origin}: does not match the network: {format_truncated_list(errors, 3)}. Check "
            "the settings 'backbone', 'variant', 'stages', 'head' and 'decoder'."
        )
    return {name: np.ascontiguousarray(weights[name], np.float32) for name in specs}


def fold_batch_norm(weights: Mapping[str, Any], specs: Specs) -> dict[str, Any]:
    """Merge each batch norm that follows a convolution into it. Takes arrays or tensors."""
    layers: dict[str, dict[Kind, str]] = defaultdict(dict)
    for name, spec in specs.items():
        layers[spec.layer][spec.kind] = name
    folded = dict(weights)
    for layer, names in layers.items():
        if {"kernel", "scale"} <= names.keys():
            values = {kind: folded.pop(name) for kind, name in names.items()}
            scale = values["scale"] / (values["variance"] + EPSILON) ** 0.5
            folded[names["kernel"]] = values["kernel"] * scale
            folded[f"{layer}/biases"] = values["offset"] - values["mean"] * scale
    return folded


def prune_zero_taps(weights: Weights, specs: Specs) -> Weights:
    """Reduce to 1x1 each kernel whose outer taps are still zero, as they saw only padding."""
    return weights | {
        name: kernel[1:2, 1:2]
        for name, spec in specs.items()
        if spec.kind == "kernel"
        and spec.role.zero_outer_taps
        and np.count_nonzero(kernel := weights[name]) == np.count_nonzero(kernel[1, 1])
    }
