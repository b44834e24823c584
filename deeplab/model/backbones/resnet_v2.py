"""Pre-activation ResNet, as in tf-slim and Keras: the stride is on the last unit of a stage."""

import re
from pathlib import Path

import numpy as np

from deeplab.errors import InputError
from deeplab.model.backbones.record import (
    CLASSIC_NORMALIZATION,
    UNIT_RANGE_NORMALIZATION,
    Backbone,
    FeatureMap,
)
from deeplab.model.backbones.resnet import Unit, build_stages
from deeplab.model.context import Weights, declare_role
from deeplab.model.downloads import UrlFile
from deeplab.model.layers import batch_norm, conv, pad_with_zeros
from deeplab.model.normalization import EPSILON
from deeplab.schemas import Architecture
from deeplab.tf_compat import slim, tf

UNIT_SCOPE = "bottleneck_v2"
KERAS_URL = (
    "https://storage.googleapis.com/tensorflow/keras-applications/resnet/"
    "resnet{}v2_weights_tf_dim_ordering_tf_kernels_notop.h5"
)
KERAS_WEIGHT_NAMES = {"kernel": "weights", "bias": "biases"}
KERAS_LAYER_NAMES = {
    "conv1_conv": "conv1",
    "post_bn": "postnorm",
    "preact_bn": "preact",
    "0_conv": "shortcut",
    **{f"{n}_conv": f"conv{n}" for n in (1, 2, 3)},
    **{f"{n}_bn": f"conv{n}/BatchNorm" for n in (1, 2)},
}


def bottleneck_unit(net: tf.Tensor, unit: Unit) -> tf.Tensor:
    preact, width = tf.nn.relu(batch_norm(net, "preact")), unit.width
    if net.shape[-1] != 4 * width:
        net = conv(
            preact, 4 * width, 1, "shortcut", unit.stride, normalize=False, activation_fn=None
        )
    elif unit.stride > 1:
        net = slim.max_pool2d(net, 1, unit.stride)
    residual = conv(preact, width, 1, "conv1")
    residual = conv(residual, width, 3, "conv2", unit.stride, unit.dilation_rate)
    return net + conv(residual, 4 * width, 1, "conv3", normalize=False, activation_fn=None)


def build_resnet_v2(
    images: tf.Tensor, architecture: Architecture, backbone: Backbone
) -> list[FeatureMap]:
    depths = backbone.stage_depths
    with declare_role(trains_biases=False):  # a batch norm follows each bias, and cancels it
        net, padding = conv(images, 64, 7, "conv1", 2, normalize=False, activation_fn=None), "SAME"
        # With no ReLU before the pool, it matters that Keras pads with zeros and slim does not.
        if architecture.convention == "keras":
            net, padding = pad_with_zeros(net, 1), "VALID"
        *skips, (net, stride) = build_stages(
            slim.max_pool2d(net, 3, 2, padding),
            architecture,
            depths,
            bottleneck_unit,
            UNIT_SCOPE,
            is_strided=lambda stage, index: stage < 4 and index == depths[stage - 1] - 1,
        )
    if architecture.variant != "classic" and architecture.stages == 4:
        with declare_role(stage=4):
            net = tf.nn.relu(batch_norm(net, "postnorm"))
    return [*skips, FeatureMap(net, stride)]


def read_keras_weights(path: Path, backbone: Backbone) -> Weights:
    """Let Keras load the file, with or without its classifier, and rename the variables."""
    create_model = getattr(tf.keras.applications, f"ResNet{3 * sum(backbone.stage_depths) + 2}V2")
    for include_top in (False, True):
        try:
            with tf.device("CPU"):
                model = create_model(weights=str(path), include_top=include_top)
            break
        except ValueError, OSError, KeyError:
            continue
    else:
        raise InputError(f"{path}: has no Keras weights for {backbone.name}. Check --backbone.")
    weights = {}
    for layer in model.layers:
        scope, layer_name = backbone.name, layer.name
        if match := re.fullmatch(r"conv(\d)_block(\d+)_(.+)", layer.name):
            scope += f"/block{int(match[1]) - 1}/unit_{match[2]}/{UNIT_SCOPE}"
            layer_name = match[3]
        for weight in layer.weights if layer_name in KERAS_LAYER_NAMES else ():
            leaf = KERAS_WEIGHT_NAMES.get(weight.name, weight.name)
            weights[f"{scope}/{KERAS_LAYER_NAMES[layer_name]}/{leaf}"] = weight.numpy()
    return weights


def convert_to_classic(weights: Weights, backbone: Backbone) -> Weights:
    """Adapt statistics from inputs in [-1, 1] to the classic variant's inputs in about ±128.

    Only the first unit's `preact` sees conv1's output, which changes by an affine map.
    """
    (center,), (scale,) = UNIT_RANGE_NORMALIZATION
    kernel, bias = (weights[f"{backbone.name}/conv1/{leaf}"] for leaf in ("weights", "biases"))
    mean = np.resize(np.array(CLASSIC_NORMALIZATION[0], np.float32), kernel.shape[2])
    shift = (center - mean) @ kernel.sum((0, 1))
    prefix = f"{backbone.name}/block1/unit_1/{UNIT_SCOPE}/preact/moving"
    return weights | {
        f"{prefix}_mean": scale * (weights[f"{prefix}_mean"] - bias) + shift + bias,
        f"{prefix}_variance": scale**2 * (weights[f"{prefix}_variance"] + EPSILON) - EPSILON,
    }


BACKBONES = [
    Backbone(
        name=f"resnet_v2_{depth}",
        build=build_resnet_v2,
        stage_depths=stage_depths,
        relative_costs=costs,
        pretrained_file=UrlFile(KERAS_URL.format(depth), md5),
        license="Apache-2.0",
        convention="keras",
        normalization=UNIT_RANGE_NORMALIZATION,
        readers=dict.fromkeys((".h5", ".hdf5", ".keras"), read_keras_weights),
        convert_to_classic=convert_to_classic,
    )
    for depth, stage_depths, costs, md5 in (
        (50, (3, 4, 6, 3), (0.42, 0.56), "fac2f116257151a9d068a22e544a4917"),
        (101, (3, 4, 23, 3), (0.92, 1.06), "c0ed64b8031c3730f411d2eb4eea35b5"),
        (152, (3, 8, 36, 3), (1.42, 1.56), "ed17cf2e0169df9d443503ef94b23b33"),
    )
]
