"""Cross-entropy over the pixels that are not labelled 255, Dice, and L2 regularization."""

from collections.abc import Callable, Mapping

import numpy as np

from deeplab.config import ClassWeights
from deeplab.errors import InputError
from deeplab.images import IGNORE_INDEX
from deeplab.tf_compat import tf


def compute_label_weights(class_weights: ClassWeights, pixel_counts: list[int]) -> np.ndarray:
    """Return a weight for each of the 256 label values. That of IGNORE_INDEX is zero."""
    weights = np.ones(len(pixel_counts))
    if class_weights == "damped":
        fractions = np.array(pixel_counts) / sum(pixel_counts)
        weights = (np.median(fractions[fractions > 0]) / fractions.clip(1e-4)) ** 0.5
    elif class_weights != "none":
        weights = np.array(class_weights)
        if len(weights) != len(pixel_counts) or not weights.any():
            raise InputError(f"class_weights: needs {len(pixel_counts)} values, not all zero.")
    return np.pad(weights, (0, 256 - len(weights))).astype(np.float32)


def sum_label_weights(labels: tf.Tensor, label_weights: np.ndarray) -> tf.Tensor:
    """Return the cross-entropy's denominator. Without class weights it counts valid pixels."""
    return tf.reduce_sum(tf.gather(label_weights, tf.cast(labels, tf.int32)))


def compute_pixel_losses(
    logits: tf.Tensor,
    labels: tf.Tensor,
    label_weights: np.ndarray,
    sum_over_replicas: Callable[[tf.Tensor], tf.Tensor] = tf.identity,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the summed cross-entropy, and the Dice loss of the classes that are present."""
    num_classes, labels = logits.shape[-1], tf.reshape(labels, [-1])
    log_probabilities = tf.nn.log_softmax(tf.reshape(logits, [-1, num_classes]))
    targets = tf.one_hot(tf.cast(labels, tf.int32), num_classes)  # all zero at IGNORE_INDEX
    class_entropies = -tf.reduce_sum(targets * log_probabilities, 0)
    cross_entropy = tf.reduce_sum(class_entropies * label_weights[:num_classes])

    is_valid = tf.cast(labels != IGNORE_INDEX, tf.float32)
    probabilities = tf.exp(log_probabilities) * is_valid[:, None]
    sums = [tf.reduce_sum(x, 0) for x in (targets * probabilities, targets, probabilities)]
    intersection, target_area, predicted_area = tf.unstack(sum_over_replicas(tf.stack(sums)))
    is_present = tf.sign(target_area)
    dice = is_present * (1 - (2 * intersection + 1) / (target_area + predicted_area + 1))
    return cross_entropy, tf.reduce_sum(dice) / tf.maximum(tf.reduce_sum(is_present), 1)


def add_l2_regularization(
    kernels: Mapping[str, tf.Tensor],
    gradients: Mapping[str, tf.Tensor],
    strength: float,
    loss_scale: tf.Tensor,
) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
    """Return the L2 term of `kernels`, and `gradients` with that term's gradient added."""
    totals = dict(gradients)
    for name, kernel in kernels.items():
        # The tape would compute all of these first, and hold them through the backward pass.
        with tf.control_dependencies([gradients[name]]):
            totals[name] += strength * loss_scale * kernel
    return strength * tf.add_n([tf.nn.l2_loss(kernel) for kernel in kernels.values()]), totals
