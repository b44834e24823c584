"""The whole network: working size, normalization, backbone, head and logits."""

import numpy as np

from deeplab.model.backbones import get_backbone
from deeplab.model.backbones.record import (
    CLASSIC_NORMALIZATION,
    IMAGENET_NORMALIZATION,
    UNIT_RANGE_NORMALIZATION,
)
from deeplab.model.context import ForwardContext, Weights, bind_variables, declare_role
from deeplab.model.heads import HEADS
from deeplab.model.layers import conv
from deeplab.model.resampling import (
    get_spatial_shape,
    interpolate,
    resize_to_working_size,
    upsample,
)
from deeplab.schemas import Architecture
from deeplab.tf_compat import tf

HEAD_SCOPE = "DeepLab_v3"
LOGITS_BIASES = f"{HEAD_SCOPE}/logits/biases"
# Weights from these sources do not follow their backbone's own normalization.
NORMALIZATION_OVERRIDES = {"slim": UNIT_RANGE_NORMALIZATION, "classic": CLASSIC_NORMALIZATION}


def create_images_spec(architecture: Architecture) -> tf.TensorSpec:
    """A network takes uint8 RGB, or the source's band values as float32."""
    band_count = len(architecture.band_mean)
    dtype = tf.float32 if band_count else tf.uint8
    return tf.TensorSpec([None, None, None, band_count or 3], dtype, "pixels")


def compute_logits(
    images: tf.Tensor, architecture: Architecture, context: ForwardContext
) -> tf.Tensor:
    """Map RGB in 0..255, or bands, to float32 logits at `architecture.logits_stride`."""
    backbone = get_backbone(architecture.backbone)
    normalization = NORMALIZATION_OVERRIDES.get(architecture.convention, backbone.normalization)
    mean, deviation = (np.array(values, np.float32) for values in normalization)
    if architecture.band_mean:  # each band gets the contrast of the photos that the weights saw
        gain = np.mean(deviation) / np.mean(IMAGENET_NORMALIZATION[1])
        mean = np.array(architecture.band_mean, np.float32)
        deviation = np.array(architecture.band_std, np.float32) * np.float32(gain)
    net = (tf.cast(images, tf.float32) - mean) * (1 / deviation)
    with bind_variables(context):
        with tf.compat.v1.variable_scope(backbone.name), declare_role(part="backbone"):
            feature_maps = backbone.build(tf.cast(net, context.dtype), architecture, backbone)
        with tf.compat.v1.variable_scope(HEAD_SCOPE):
            net = HEADS[architecture.head](feature_maps, architecture)
            with declare_role(part="logits"):
                num_classes = architecture.num_classes
                net = conv(net, num_classes, 1, "logits", normalize=False, activation_fn=None)
    return tf.cast(net, tf.float32)


def upsample_logits(
    logits: tf.Tensor, images: tf.Tensor, architecture: Architecture, stride: int = 1
) -> tf.Tensor:
    """Return the logits at every `stride`-th row and column of the images."""
    if architecture.variant == "classic":  # TensorFlow 1's resize, with unaligned corners
        sizes = zip(get_spatial_shape(logits), get_spatial_shape(images), strict=True)
        return interpolate(logits, *((tf.range(0, n, stride) * count, n) for count, n in sizes))
    is_patch_grid = get_backbone(architecture.backbone).is_patch_grid
    return upsample(logits, images, architecture.logits_stride, is_patch_grid, stride)


def segment_images(
    images: tf.Tensor, architecture: Architecture, context: ForwardContext
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return each pixel's class and logits. Validation, eval, predict and export all call this."""
    is_resized = architecture.resize != 1
    working = resize_to_working_size(images, architecture.resize) if is_resized else images
    logits = upsample_logits(compute_logits(working, architecture, context), working, architecture)
    if is_resized:
        logits = tf.image.resize(logits, get_spatial_shape(images))
    return tf.argmax(logits, 3, tf.int32), logits


def count_classes(weights: Weights) -> int:
    """Return the class count of a weight file, or 0 if it has only a backbone."""
    return np.size(weights.get(LOGITS_BIASES, ()))
