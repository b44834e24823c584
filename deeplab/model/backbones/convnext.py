"""ConvNeXt (arXiv 2201.03545), as in timm."""

import re
from functools import partial

from deeplab.model.backbones.record import IMAGENET_NORMALIZATION, Backbone, FeatureMap
from deeplab.model.context import declare_role, get_variable
from deeplab.model.downloads import HubFile
from deeplab.model.layers import conv, depthwise_conv, layer_norm
from deeplab.model.weight_files import create_torch_readers
from deeplab.schemas import Architecture
from deeplab.tf_compat import slim, tf

TORCH_LAYER_NAMES = {
    **{"stem.0": "stem/conv", "stem.1": "stem/norm"},
    **{"downsample.0": "downsample/norm", "downsample.1": "downsample/conv"},
    **{".conv_dw": "/depthwise", ".norm": "/norm", ".mlp.fc1": "/expand", ".mlp.fc2": "/project"},
}


def gelu(inputs: tf.Tensor) -> tf.Tensor:
    """tf.nn.gelu uses erfc, which ONNX lacks. On a CPU, erf is very slow in bfloat16."""
    values = tf.cast(inputs, tf.float32)
    return tf.cast(values * 0.5 * (1 + tf.math.erf(values * 0.5**0.5)), inputs.dtype)


def convnext_unit(net: tf.Tensor) -> tf.Tensor:
    width = net.shape[-1]
    residual = layer_norm(depthwise_conv(net, 7, "depthwise"), "norm")
    residual = conv(conv(residual, 4 * width, 1, "expand", activation_fn=gelu), width, 1, "project")
    return net + residual * get_variable("gamma", [width], "scale", net.dtype)


def build_convnext(
    net: tf.Tensor, architecture: Architecture, backbone: Backbone, width: int
) -> list[FeatureMap]:
    feature_maps = []
    with slim.arg_scope([conv, depthwise_conv], normalize=False, activation_fn=None):
        net = layer_norm(conv(net, width, 4, "stem/conv", 4), "stem/norm")
        for stage, depth in enumerate(backbone.stage_depths[: architecture.stages], 1):
            with tf.compat.v1.variable_scope(f"block{stage}"), declare_role(stage=stage):
                if stage > 1:
                    net = layer_norm(net, "downsample/norm")
                    net = conv(net, 2 * net.shape[-1], 2, "downsample/conv", 2)
                for index in range(depth):
                    with tf.compat.v1.variable_scope(f"unit_{index + 1}"):
                        net = convnext_unit(net)
            feature_maps.append(FeatureMap(net, 2 << stage))
    return feature_maps


def find_scope(module: str) -> str | None:
    """Return the variable scope of a timm module."""
    if not (match := re.fullmatch(r"stages\.(\d)\.(?:blocks\.(\d+))?(.*)", module)):
        return TORCH_LAYER_NAMES.get(module)
    unit = f"unit_{int(match[2]) + 1}" if match[2] else ""
    return f"block{int(match[1]) + 1}/{unit}{TORCH_LAYER_NAMES.get(match[3], match[3])}"


BACKBONES = [
    Backbone(
        name=f"convnext_{size}",
        build=partial(build_convnext, width=width),
        stage_depths=(3, 3, depth, 3),
        relative_costs=costs,
        pretrained_file=HubFile(f"timm/convnext_{size}.fb_in22k", revision),
        license="Apache-2.0",
        convention="timm",
        normalization=IMAGENET_NORMALIZATION,
        readers=create_torch_readers(find_scope),
        tuned_kernel_rms=0.067,
        last_frozen_stage=2,
        backbone_rate=0.06,
        min_crop_size=160,
        min_fine_tuning_steps=500,
        supports_dilation=False,
        is_patch_grid=True,
    )
    for size, width, depth, costs, revision in (
        ("tiny", 96, 9, (0.53, 0.75), "342f2588bb2ea79d793d0712c9be16ec6ae0149a"),
    )
]
