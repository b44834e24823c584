"""Implementations of batch norm, for different targets."""

from collections.abc import Callable

from deeplab.tf_compat import tf

EPSILON = 1e-5
# (inputs, gamma, beta, mean, variance) -> outputs
type Normalize = Callable[[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor]
# The outputs, with the batch's mean and unbiased variance.
type BatchResult = tuple[tf.Tensor, tf.Tensor, tf.Tensor]
type NormalizeBatch = Callable[[tf.Tensor, tf.Tensor, tf.Tensor], BatchResult]


def normalize_fused(inputs: tf.Tensor, *parameters: tf.Tensor) -> tf.Tensor:
    return tf.compat.v1.nn.fused_batch_norm(inputs, *parameters, EPSILON, is_training=False)[0]


def normalize_by_convolution(
    inputs: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor
) -> tf.Tensor:
    """int8 converters quantize a depthwise convolution, but leave a batch norm in float32."""
    scale = gamma * tf.math.rsqrt(variance + EPSILON)
    scaled = tf.nn.depthwise_conv2d(inputs, scale[None, None, :, None], [1] * 4, "VALID")
    return tf.nn.bias_add(scaled, beta - mean * scale)


def normalize_batch_fused(inputs: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> BatchResult:
    return tf.compat.v1.nn.fused_batch_norm(inputs, gamma, beta, epsilon=EPSILON)


def normalize_batch_across_replicas(
    inputs: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor
) -> BatchResult:
    replicas, values = tf.distribute.get_replica_context(), tf.cast(inputs, tf.float32)
    count = replicas.num_replicas_in_sync * inputs.shape[:3].num_elements()
    mean = replicas.all_reduce("sum", tf.reduce_sum(values, (0, 1, 2))) / count
    variance = (
        replicas.all_reduce("sum", tf.reduce_sum(tf.square(values - mean), (0, 1, 2))) / count
    )
    outputs = tf.nn.batch_normalization(values, mean, variance, beta, gamma, EPSILON)
    return tf.cast(outputs, inputs.dtype), mean, variance * (count / (count - 1))
