"""ASPP and the decoders, from a backbone's feature maps to the features that the logits read."""

import math

from deeplab.model.backbones import get_backbone
from deeplab.model.backbones.record import FeatureMap
from deeplab.model.context import declare_role
from deeplab.model.layers import conv, depthwise_conv
from deeplab.model.resampling import pool_windows, upsample
from deeplab.schemas import Architecture
from deeplab.tf_compat import slim, tf

STANDARD_CHANNELS, LIGHT_INPUT_CHANNELS, LIGHT_CHANNELS = 256, 128, 64


def aspp(features: tf.Tensor, architecture: Architecture, channel_count: int) -> tf.Tensor:
    activation_fn = None if architecture.variant == "classic" else tf.nn.relu
    with (
        tf.compat.v1.variable_scope("ASPP_layer"),
        slim.arg_scope([conv], activation_fn=activation_fn),
    ):
        window_size = math.ceil(architecture.pool_size / architecture.output_stride)
        pooled = conv(pool_windows(features, window_size), channel_count, 1, "image_level_conv_1x1")
        branches = [conv(features, channel_count, 1, "conv_1x1_0")]
        # If the rate is wider than the crop, the outer taps see only padding and never learn.
        # Zeros keep them harmless on whole images, where they do see features.
        with declare_role(zero_outer_taps=True):
            for index, rate in enumerate(architecture.aspp_rates, 1):
                rate = math.ceil(rate * 16 / architecture.output_stride)
                branches.append(conv(features, channel_count, 3, f"conv_3x3_{index}", 1, rate))
        if pooled.shape[1:3] == (1, 1):
            pooled = tf.broadcast_to(pooled, tf.shape(branches[0]))
        return conv(tf.concat([pooled, *branches], 3), channel_count, 1, "conv_1x1_output")


def upsample_to_skip(
    net: tf.Tensor, stride: int, skip: FeatureMap, architecture: Architecture
) -> tf.Tensor:
    is_patch_grid = get_backbone(architecture.backbone).is_patch_grid
    return upsample(net, skip.tensor, stride // skip.stride, is_patch_grid)


def standard_head(feature_maps: list[FeatureMap], architecture: Architecture) -> tf.Tensor:
    """DeepLab v3 (arXiv 1706.05587), or with the decoder v3+ (arXiv 1802.02611)."""
    (net, stride), skip = feature_maps[-1], feature_maps[0]
    net = aspp(net, architecture, STANDARD_CHANNELS)
    if not architecture.decoder:
        return net
    with tf.compat.v1.variable_scope("decoder"):
        projected = conv(skip.tensor, 48, 1, "feature_projection")
        net = tf.concat([upsample_to_skip(net, stride, skip, architecture), projected], 3)
        return conv(conv(net, STANDARD_CHANNELS, 3, "conv1"), STANDARD_CHANNELS, 3, "conv2")


def light_head(feature_maps: list[FeatureMap], architecture: Architecture) -> tf.Tensor:
    """A narrow ASPP, to which each earlier stage adds its 1x1 projection."""
    *skips, (net, stride) = feature_maps
    net = aspp(conv(net, LIGHT_INPUT_CHANNELS, 1, "reduction"), architecture, LIGHT_CHANNELS)
    for index in reversed(range(0 if architecture.decoder else 1, len(skips))):
        with tf.compat.v1.variable_scope(f"decoder/stage{index + 1}"):
            skip = skips[index]
            projected = conv(skip.tensor, LIGHT_CHANNELS, 1, "skip", activation_fn=None)
            net = tf.nn.relu(upsample_to_skip(net, stride, skip, architecture) + projected)
            stride = skip.stride
    if architecture.decoder:
        with declare_role(trains_biases=False):  # the next batch norm cancels the bias
            detail = depthwise_conv(
                net, 3, "decoder/depthwise", normalize=False, activation_fn=None
            )
        net += conv(detail, LIGHT_CHANNELS, 1, "decoder/pointwise")
    return net


HEADS = {"standard": standard_head, "light": light_head}
