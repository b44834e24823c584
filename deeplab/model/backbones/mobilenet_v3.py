"""MobileNetV3 (arXiv 1905.02244), as in timm."""

import re
from typing import NamedTuple

from deeplab.model.backbones.record import IMAGENET_NORMALIZATION, Backbone, FeatureMap
from deeplab.model.context import declare_role
from deeplab.model.downloads import HubFile
from deeplab.model.layers import Activation, conv, depthwise_conv
from deeplab.model.resampling import pool_globally
from deeplab.model.weight_files import create_torch_readers
from deeplab.schemas import Architecture
from deeplab.tf_compat import tf


class Unit(NamedTuple):
    kernel_size: int
    expanded_width: int
    width: int
    squeezed_width: int = 0  # 0 omits squeeze-and-excitation


# Each stage halves the resolution in its first unit.
STAGES = (
    (Unit(3, 64, 24), Unit(3, 72, 24)),
    (Unit(5, 72, 40, 24), Unit(5, 120, 40, 32), Unit(5, 120, 40, 32)),
    (
        *(Unit(3, 240, 80), Unit(3, 200, 80), Unit(3, 184, 80), Unit(3, 184, 80)),
        *(Unit(3, 480, 112, 120), Unit(3, 672, 112, 168)),
    ),
    (Unit(5, 672, 160, 168), Unit(5, 960, 160, 240), Unit(5, 960, 160, 240)),
)
TORCH_BLOCKS = {1: (1, 1), 2: (2, 1), 3: (3, 1), 4: (3, 5), 5: (4, 1)}  # stage and first unit
TORCH_LAYER_NAMES = {
    **dict.fromkeys(("conv_pw", "bn1"), "expand"),
    **dict.fromkeys(("conv_dw", "bn2"), "depthwise"),
    **dict.fromkeys(("conv_pwl", "bn3"), "project"),
    **{"se.conv_reduce": "squeeze", "se.conv_expand": "excite"},
}
TORCH_STEM_NAMES = {
    **dict.fromkeys(("conv_stem", "bn1"), "stem/conv"),
    **dict.fromkeys(("blocks.0.0.conv_dw", "blocks.0.0.bn1"), "stem/depthwise"),
    **dict.fromkeys(("blocks.0.0.conv_pw", "blocks.0.0.bn2"), "stem/project"),
}


def hard_sigmoid(inputs: tf.Tensor) -> tf.Tensor:
    return tf.nn.relu6(inputs + 3) * (1 / 6)


def hard_swish(inputs: tf.Tensor) -> tf.Tensor:
    return inputs * hard_sigmoid(inputs)


def inverted_residual_unit(
    net: tf.Tensor, unit: Unit, stride: int, activation_fn: Activation
) -> tf.Tensor:
    residual = conv(net, unit.expanded_width, 1, "expand", activation_fn=activation_fn)
    residual = depthwise_conv(
        residual, unit.kernel_size, "depthwise", stride, activation_fn=activation_fn
    )
    if unit.squeezed_width:
        gate = conv(pool_globally(residual), unit.squeezed_width, 1, "squeeze", normalize=False)
        residual *= conv(
            gate, unit.expanded_width, 1, "excite", normalize=False, activation_fn=hard_sigmoid
        )
    residual = conv(residual, unit.width, 1, "project", activation_fn=None)
    return net + residual if net.shape[-1] == unit.width else residual


def build_mobilenet(images: tf.Tensor, architecture: Architecture, _: Backbone) -> list[FeatureMap]:
    net, feature_maps = conv(images, 16, 3, "stem/conv", 2, activation_fn=hard_swish), []
    net += conv(depthwise_conv(net, 3, "stem/depthwise"), 16, 1, "stem/project", activation_fn=None)
    for stage, units in enumerate(STAGES[: architecture.stages], 1):
        activation_fn = tf.nn.relu if stage < 3 else hard_swish
        for index, unit in enumerate(units):
            scope = f"block{stage}/unit_{index + 1}"
            with tf.compat.v1.variable_scope(scope), declare_role(stage=stage):
                net = inverted_residual_unit(net, unit, 1 if index else 2, activation_fn)
        feature_maps.append(FeatureMap(net, 2 << stage))
    return feature_maps


def find_scope(module: str) -> str | None:
    """Return the variable scope of a timm module."""
    if not (match := re.fullmatch(r"blocks\.([1-5])\.(\d)\.(.+)", module)):
        return TORCH_STEM_NAMES.get(module)
    stage, first_unit = TORCH_BLOCKS[int(match[1])]
    return f"block{stage}/unit_{first_unit + int(match[2])}/{TORCH_LAYER_NAMES.get(match[3])}"


BACKBONES = [
    Backbone(
        name="mobilenet_v3_large",
        build=build_mobilenet,
        stage_depths=tuple(map(len, STAGES)),
        relative_costs=(0.12, 0.18),
        pretrained_file=HubFile(
            "timm/mobilenetv3_large_100.ra_in1k", "96f46a1c52932f27492dff66c72378eb99b443a7"
        ),
        license="Apache-2.0",
        convention="timm",
        normalization=IMAGENET_NORMALIZATION,
        readers=create_torch_readers(find_scope),
        float_layer_count=3,
        supports_dilation=False,
    )
]
