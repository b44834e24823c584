"""The layers that tf-slim lacks, or has in a form that is slow or no longer runs."""

from collections.abc import Callable

from deeplab.model.context import (
    Kind,
    current_context,
    declare_role,
    declare_variable,
    get_variable,
)
from deeplab.tf_compat import slim, tf

type Activation = Callable[[tf.Tensor], tf.Tensor] | None

LAYER_NORM_EPSILON = 1e-6
BATCH_NORM_VARIABLES: dict[str, Kind] = {
    "gamma": "scale",
    "beta": "offset",
    "moving_mean": "mean",
    "moving_variance": "variance",
}


def batch_norm(inputs: tf.Tensor, scope: str = "BatchNorm") -> tf.Tensor:
    """Replaces slim.batch_norm, which fails on current TensorFlow."""
    context, shape = current_context.get(), inputs.shape[-1:]
    kinds = {f"{scope}/{name}": kind for name, kind in BATCH_NORM_VARIABLES.items()}
    *_, mean_name, variance_name = (declare_variable(n, shape, kind) for n, kind in kinds.items())
    gamma, beta, mean, variance = (tf.compat.v1.get_variable(n, shape, tf.float32) for n in kinds)
    if not context.uses_batch_statistics(context.role, inputs.shape):
        return context.normalize(inputs, gamma, beta, mean, variance)
    outputs, mean, variance = context.normalize_batch(inputs, gamma, beta)
    context.batch_statistics |= {mean_name: mean, variance_name: variance}
    return outputs


def layer_norm(inputs: tf.Tensor, scope: str) -> tf.Tensor:
    """Normalize each position over its channels. slim.layer_norm would include the other axes."""
    shape, values = inputs.shape[-1:], tf.cast(inputs, tf.float32)
    gamma = get_variable(f"{scope}/gamma", shape, "scale", tf.float32)
    beta = get_variable(f"{scope}/beta", shape, "offset", tf.float32)
    centered = values - tf.reduce_mean(values, -1, keepdims=True)
    variance = tf.reduce_mean(tf.square(centered), -1, keepdims=True)
    outputs = centered * tf.math.rsqrt(variance + LAYER_NORM_EPSILON) * gamma + beta
    return tf.cast(outputs, inputs.dtype)


def finish_layer(net: tf.Tensor, normalize: bool, activation_fn: Activation) -> tf.Tensor:
    if normalize:
        net = batch_norm(net)
    else:
        net = tf.nn.bias_add(net, get_variable("biases", net.shape[-1:], "bias", net.dtype))
    return activation_fn(net) if activation_fn else net


@slim.add_arg_scope
def depthwise_conv(
    inputs: tf.Tensor,
    kernel_size: int,
    scope: str,
    stride: int = 1,
    normalize: bool = True,
    activation_fn: Activation = tf.nn.relu,
) -> tf.Tensor:
    """The kernel is stored as [height, width, 1, channels], so it folds like any other."""
    context, shape = current_context.get(), (kernel_size, kernel_size, 1, inputs.shape[-1])
    with tf.compat.v1.variable_scope(scope):
        with declare_role(is_depthwise=True):
            kernel = get_variable("weights", shape, "kernel", inputs.dtype)
        inputs, padding = pad_symmetrically(inputs, kernel_size, stride)
        kernel = tf.reshape(kernel, (*shape[:2], shape[3], 1))
        net = tf.nn.depthwise_conv2d(inputs, kernel, [1, stride, stride, 1], padding)
        return finish_layer(net, normalize and not context.is_folded, activation_fn)


@slim.add_arg_scope
def conv(
    inputs: tf.Tensor,
    channel_count: int,
    kernel_size: int,
    scope: str,
    stride: int = 1,
    dilation_rate: int = 1,
    normalize: bool = True,
    activation_fn: Activation = tf.nn.relu,
) -> tf.Tensor:
    """Convolution, then batch norm or a bias. pad_symmetrically sets the alignment."""
    context = current_context.get()
    normalize = normalize and not context.is_folded
    shape = (kernel_size, kernel_size, inputs.shape[-1], channel_count)
    with tf.compat.v1.variable_scope(scope):
        declare_variable("weights", shape, "kernel")
        if not normalize:
            declare_variable("biases", shape[3:], "bias")
        width = max(shape[2:]) if kernel_size == 1 else min(shape[2:])
        is_wide = stride == 1 and width >= context.min_convolve_channels
        if dilation_rate > 1 or is_wide or context.convolve_plain:
            kernel = tf.compat.v1.get_variable("weights", shape, inputs.dtype)
            # prune_zero_taps may have reduced the kernel to 1x1.
            if (dilation_rate > 1 or is_wide) and kernel.shape[0] == kernel_size:
                net = context.convolve(inputs, kernel, dilation_rate)
            elif context.convolve_plain:
                inputs, padding = pad_symmetrically(inputs, kernel_size, stride)
                net = context.convolve_plain(inputs, kernel, stride=stride, padding=padding)
            else:
                net = tf.nn.conv2d(inputs, kernel, 1, "VALID")
            return finish_layer(net, normalize, activation_fn)
    inputs, padding = pad_symmetrically(inputs, kernel_size, stride)
    return slim.conv2d(
        inputs,
        channel_count,
        kernel_size,
        stride,
        padding,
        activation_fn=activation_fn,
        normalizer_fn=batch_norm if normalize else None,
        scope=scope,
    )


def pad_symmetrically(inputs: tf.Tensor, kernel_size: int, stride: int) -> tuple[tf.Tensor, str]:
    """Return inputs and a padding mode that center output i on input i x stride.

    A kernel of even size reads disjoint patches, of which the i-th starts at that input.
    """
    if kernel_size % 2 == 0:
        if not all(size and size % stride == 0 for size in inputs.shape[1:3]):
            inputs = tf.pad(inputs, [[0, 0], [0, stride - 1], [0, stride - 1], [0, 0]])
        return inputs, "VALID"
    # A strided "SAME" is symmetric only on odd sizes.
    if stride == 1 or kernel_size == 1 or all(size and size % 2 for size in inputs.shape[1:3]):
        return inputs, "SAME"
    return pad_with_zeros(inputs, kernel_size // 2), "VALID"


def pad_with_zeros(inputs: tf.Tensor, margin: int) -> tf.Tensor:
    return tf.pad(inputs, [[0, 0], [margin, margin], [margin, margin], [0, 0]])
