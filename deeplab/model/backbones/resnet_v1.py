"""ResNet v1.5, as in timm and torchvision: the stride is on the first unit of a stage."""

import re
from functools import partial

from deeplab.model.backbones.record import IMAGENET_NORMALIZATION, Backbone, FeatureMap
from deeplab.model.backbones.resnet import Unit, build_stages
from deeplab.model.downloads import HubFile
from deeplab.model.layers import conv, pad_symmetrically
from deeplab.model.weight_files import create_torch_readers
from deeplab.schemas import Architecture
from deeplab.tf_compat import slim, tf


def add_shortcut(net: tf.Tensor, residual: tf.Tensor, stride: int) -> tf.Tensor:
    if net.shape[-1] != residual.shape[-1]:
        net = conv(net, residual.shape[-1], 1, "shortcut", stride, activation_fn=None)
    return tf.nn.relu(net + residual)


def basic_unit(net: tf.Tensor, unit: Unit) -> tf.Tensor:
    residual = conv(net, unit.width, 3, "conv1", unit.stride, unit.dilation_rate)
    residual = conv(
        residual, unit.width, 3, "conv2", 1, unit.next_dilation_rate, activation_fn=None
    )
    return add_shortcut(net, residual, unit.stride)


def bottleneck_unit(net: tf.Tensor, unit: Unit) -> tf.Tensor:
    residual = conv(net, unit.width, 1, "conv1")
    residual = conv(residual, unit.width, 3, "conv2", unit.stride, unit.dilation_rate)
    residual = conv(residual, 4 * unit.width, 1, "conv3", activation_fn=None)
    return add_shortcut(net, residual, unit.stride)


UNITS = {"basic_v1": basic_unit, "bottleneck_v1": bottleneck_unit}  # by stored variable scope


def build_resnet_v1(
    images: tf.Tensor, architecture: Architecture, backbone: Backbone, unit_scope: str
) -> list[FeatureMap]:
    net, padding = pad_symmetrically(conv(images, 64, 7, "conv1", 2), 3, 2)
    return build_stages(
        slim.max_pool2d(net, 3, 2, padding),
        architecture,
        backbone.stage_depths,
        UNITS[unit_scope],
        unit_scope,
        is_strided=lambda stage, index: stage > 1 and index == 0,
    )


def find_scope(module: str, unit_scope: str) -> str | None:
    """Return the variable scope of a timm or torchvision module."""
    match = re.fullmatch(r"(?:layer(\d)\.(\d+)\.)?(?:(?:conv|bn)(\d)|downsample\.\d)", module)
    if not match:
        return None
    stage, index, layer = match.groups()
    unit = f"block{stage}/unit_{int(index) + 1}/{unit_scope}/" if stage else ""
    return unit + (f"conv{layer}" if layer else "shortcut")


BACKBONES = [
    Backbone(
        name=f"resnet_v1_{depth}",
        build=partial(build_resnet_v1, unit_scope=unit_scope),
        stage_depths=stage_depths,
        relative_costs=costs,
        pretrained_file=HubFile(f"timm/resnet{depth}.a1_in1k", revision),
        license="Apache-2.0",
        convention="timm",
        normalization=IMAGENET_NORMALIZATION,
        readers=create_torch_readers(partial(find_scope, unit_scope=unit_scope)),
    )
    for depth, unit_scope, stage_depths, costs, revision in (
        (18, "basic_v1", (2, 2, 2, 2), (0.22, 0.33), "491b427b45c94c7fb0e78b5474cc919aff584bbf"),
        (
            50,
            "bottleneck_v1",
            (3, 4, 6, 3),
            (0.55, 0.72),
            "767268603ca0cb0bfe326fa87277f19c419566ef",
        ),
    )
]
