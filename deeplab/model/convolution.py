"""Implementations of a stride-1 dilated convolution with "SAME" padding, for different targets.

slim would lower dilation to SpaceToBatch, which is up to 4 times slower.
"""

from collections.abc import Callable
from functools import partial

from deeplab.tf_compat import call_with_gradient, has_onednn, has_slow_single_image_kernel, tf

type Convolve = Callable[[tf.Tensor, tf.Tensor, int], tf.Tensor]  # inputs, kernel, dilation_rate

MIN_CUSTOM_GRADIENT_CHANNELS = 256  # with fewer channels, TensorFlow's gradients are faster


def convolve_natively(inputs: tf.Tensor, kernel: tf.Tensor, dilation_rate: int) -> tf.Tensor:
    return tf.nn.conv2d(inputs, kernel, 1, "SAME", dilations=dilation_rate)


def convolve_with_explicit_padding(
    inputs: tf.Tensor, kernel: tf.Tensor, dilation_rate: int
) -> tf.Tensor:
    """ONNX Runtime rejects "SAME" padding together with dilation."""
    padding = [[0, 0], [dilation_rate] * 2, [dilation_rate] * 2, [0, 0]]
    return tf.nn.conv2d(inputs, kernel, 1, padding, dilations=dilation_rate)


def convolve_as_volume(
    inputs: tf.Tensor,
    kernel: tf.Tensor,
    dilation_rate: int = 1,
    stride: int = 1,
    padding: str = "SAME",
) -> tf.Tensor:
    """A 3D convolution of depth 1, which avoids tf_compat.has_slow_single_image_kernel."""
    strides, dilations = ([1, 1, n, n, 1] for n in (stride, dilation_rate))
    volume, kernel = tf.expand_dims(inputs, 1), tf.expand_dims(kernel, 0)
    return tf.squeeze(tf.nn.conv3d(volume, kernel, strides, padding, dilations=dilations), 1)


def convolve_by_kernel_rows(inputs: tf.Tensor, kernel: tf.Tensor, dilation_rate: int) -> tf.Tensor:
    """Apply each row of a 3x3 kernel only where it sees no padding, which int8 cannot skip."""
    # Only ASPP reduces the channel count. Elsewhere, rounding three int8 sums costs accuracy.
    if kernel.shape[2] <= kernel.shape[3]:
        return convolve_with_explicit_padding(inputs, kernel, dilation_rate)

    def convolve_row(features: tf.Tensor, index: int) -> tf.Tensor:
        padding = [[0, 0], [0, 0], [dilation_rate] * 2, [0, 0]]
        return tf.nn.conv2d(
            features, kernel[index : index + 1], 1, padding, dilations=dilation_rate
        )

    height = tf.shape(inputs)[1]
    row_count = tf.maximum(height - dilation_rate, 1)  # runtimes reject an empty tensor
    top = convolve_row(inputs[:, :row_count], 0)
    bottom = convolve_row(inputs[:, height - row_count :], 2)
    top = tf.pad(top, [[0, 0], [dilation_rate, 0], [0, 0], [0, 0]])[:, :height]
    bottom = tf.pad(bottom, [[0, 0], [0, dilation_rate], [0, 0], [0, 0]])
    return top + bottom[:, row_count + dilation_rate - height :] + convolve_row(inputs, 1)


def compute_kernel_gradient(
    inputs: tf.Tensor, upstream: tf.Tensor, kernel_size: int, dilation_rate: int
) -> tf.Tensor:
    """One matrix product for each tap, over only the positions where it sees no padding."""
    _, height, width, channel_count = inputs.shape
    shape = (channel_count, upstream.shape[-1])

    def flatten_window(features: tf.Tensor, row: int, column: int) -> tf.Tensor:
        if row or column:
            rows = slice(max(row, 0), height + min(row, 0))
            features = features[:, rows, max(column, 0) : width + min(column, 0)]
        return tf.reshape(features, [-1, features.shape[-1]])

    offsets = [dilation_rate * (tap - kernel_size // 2) for tap in range(kernel_size)]
    gradients = [
        tf.matmul(
            flatten_window(inputs, row, column),
            flatten_window(upstream, -row, -column),
            transpose_a=True,
        )
        if abs(row) < height and abs(column) < width
        else tf.zeros(shape, inputs.dtype)
        for row in offsets
        for column in offsets
    ]
    return tf.reshape(tf.concat(gradients, 0), (kernel_size, kernel_size, *shape))


def compute_input_gradient(kernel: tf.Tensor, upstream: tf.Tensor, dilation_rate: int) -> tf.Tensor:
    if has_onednn():
        return tf.raw_ops.Conv2DBackpropInput(
            input_sizes=(*upstream.shape[:3], kernel.shape[2]),
            filter=kernel,
            out_backprop=upstream,
            strides=[1] * 4,
            padding="SAME",
            dilations=[1, dilation_rate, dilation_rate, 1],
        )
    mirrored = tf.transpose(tf.reverse(kernel, (0, 1)), (0, 1, 3, 2))
    return convolve_natively(upstream, mirrored, dilation_rate)


def convolve_with_cpu_gradients(
    inputs: tf.Tensor, kernel: tf.Tensor, dilation_rate: int
) -> tf.Tensor:
    """TensorFlow's kernel gradient runs at half the speed of a matrix product on a CPU.

    It is 30 times slower still once the dilated kernel is wider than the feature map, and does not
    support dilation without oneDNN.
    """
    is_slow = inputs.shape[0] == 1 and has_slow_single_image_kernel(inputs.dtype)
    convolve: Convolve = convolve_as_volume if is_slow else convolve_natively

    def compute_gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        upstream = tf.reshape(upstream, outputs.shape)
        return (
            compute_input_gradient(kernel, upstream, dilation_rate),
            compute_kernel_gradient(inputs, upstream, kernel.shape[0], dilation_rate),
        )

    outputs = call_with_gradient(
        partial(convolve, inputs, kernel, dilation_rate), [inputs, kernel], compute_gradients
    )
    return outputs
