"""ConvNeXt and MobileNetV3 against JAX versions that write random weights under timm's names."""

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.model.test_pretrained import run_backbone
from tests.support import compute_relative_error

IMAGES = np.random.default_rng(0).normal(size=(2, 64, 96, 3)).astype(np.float32)


class ReferenceLayers:
    """Tensors are channels first, as in PyTorch."""

    def __init__(self):
        self.random, self.tensors = np.random.default_rng(0), {}

    def create_vector(self, name, size):
        self.tensors[name] = self.random.uniform(0.5, 1, size)
        return self.tensors[name][:, None, None]

    def conv(self, x, name, width, size=1, stride=1, groups=1, has_bias=True, is_linear=False):
        shape = width, x.shape[1] // groups, size, size
        kernel = self.random.normal(size=shape) / np.prod(shape[1:]) ** 0.5
        self.tensors[f"{name}.weight"] = kernel[..., 0, 0] if is_linear else kernel
        padding = [(size // 2 * (size % 2),) * 2] * 2
        x = jax.lax.conv_general_dilated(
            np.float32(x), np.float32(kernel), (stride,) * 2, padding, feature_group_count=groups
        )
        return np.asarray(x) + (self.create_vector(f"{name}.bias", width) if has_bias else 0)

    def normalize(self, x, name, is_layer_norm):
        def create(leaf):
            return self.create_vector(f"{name}.{leaf}", x.shape[1])

        if is_layer_norm:
            x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6)
        else:
            x = (x - create("running_mean")) / np.sqrt(create("running_var") + 1e-5)
        return x * create("weight") + create("bias")


def run_convnext(layers, x):
    x = layers.normalize(layers.conv(x, "stem.0", 96, 4, 4), "stem.1", True)
    for stage, depth in enumerate((3, 3, 9, 3)):
        width = 96 << stage
        if stage:
            x = layers.normalize(x, f"stages.{stage}.downsample.0", True)
            x = layers.conv(x, f"stages.{stage}.downsample.1", width, 2, 2)
        for name in (f"stages.{stage}.blocks.{index}" for index in range(depth)):
            y = layers.conv(x, f"{name}.conv_dw", width, 7, groups=width)
            y = layers.normalize(y, f"{name}.norm", True)
            y = layers.conv(y, f"{name}.mlp.fc1", 4 * width, is_linear=True)
            y = layers.conv(jax.nn.gelu(y, False), f"{name}.mlp.fc2", width, is_linear=True)
            x = x + y * layers.create_vector(f"{name}.gamma", width)
    return x


def run_mobilenet(layers, x):
    def conv_norm(x, prefix, conv, norm, *arguments):
        x = layers.conv(x, prefix + conv, *arguments, has_bias=False)
        return layers.normalize(x, prefix + norm, False)

    x = np.asarray(jax.nn.hard_swish(conv_norm(x, "", "conv_stem", "bn1", 16, 3, 2)))
    y = conv_norm(x, "blocks.0.0.", "conv_dw", "bn1", 16, 3, 1, 16).clip(0)
    x = x + conv_norm(y, "blocks.0.0.", "conv_pw", "bn2", 16)
    # Table 1 of the paper: stride, kernel size, output width, and each unit's expanded width.
    blocks = [(2, 3, 24, 64, 72), (2, 5, 40, 72, 120, 120), (2, 3, 80, 240, 200, 184, 184)]
    blocks += [(1, 3, 112, 480, 672), (2, 5, 160, 672, 960, 960)]
    for block, (stride, size, width, *expanded_widths) in enumerate(blocks, 1):
        activate = jax.nn.relu if block < 3 else jax.nn.hard_swish
        for index, expanded in enumerate(expanded_widths):
            name, unit_stride = f"blocks.{block}.{index}.", 1 if index else stride
            y = activate(conv_norm(x, name, "conv_pw", "bn1", expanded))
            y = activate(
                conv_norm(y, name, "conv_dw", "bn2", expanded, size, unit_stride, expanded)
            )
            if block in (2, 4, 5):
                squeezed = 8 * -(-expanded // 32)
                gate = layers.conv(y.mean((2, 3), keepdims=True), f"{name}se.conv_reduce", squeezed)
                y *= jax.nn.hard_sigmoid(
                    layers.conv(gate.clip(0), f"{name}se.conv_expand", expanded)
                )
            x = conv_norm(y, name, "conv_pwl", "bn3", width) + (x if index else 0)
    return x


@pytest.mark.parametrize(
    ("name", "run_reference"),
    [("convnext_tiny", run_convnext), ("mobilenet_v3_large", run_mobilenet)],
)
def test_features_match_the_reference(tmp_path, name, run_reference):
    layers, path = ReferenceLayers(), tmp_path / "model.safetensors"
    expected = run_reference(layers, IMAGES.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)
    save_file({key: value.astype(np.float32) for key, value in layers.tensors.items()}, path)
    actual = run_backbone(IMAGES, backbone=name, weights=path, output_stride=32)[-1].tensor
    assert compute_relative_error(actual, expected) < 1e-4
