"""A trained network with fixed weights, for evaluation, prediction and export."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from deeplab.config import Precision
from deeplab.model.context import ForwardContext, Weights
from deeplab.model.convolution import convolve_as_volume
from deeplab.model.network import create_images_spec, segment_images
from deeplab.model.weights import (
    collect_variable_specs,
    fold_batch_norm,
    prune_zero_taps,
    select_matching_weights,
)
from deeplab.schemas import Architecture
from deeplab.system import get_cpu_count
from deeplab.tf_compat import has_slow_single_image_kernel, tf

type Outputs = dict[str, tf.Tensor]


def create_inference_context(
    weights: Mapping[str, Any], precision: Precision, on_gpu: bool, is_folded: bool = True
) -> ForwardContext:
    """For weights that are variables, and batches of any size."""
    context = ForwardContext(weights, tf.as_dtype(precision), is_folded)
    if not on_gpu and has_slow_single_image_kernel(context.dtype):
        context.convolve = context.convolve_plain = convolve_as_volume
    return context


class InferenceNetwork:
    """Batch norm is folded into the convolutions, and one trace serves every image size."""

    def __init__(self, architecture: Architecture, arrays: Weights, origin: object) -> None:
        self.architecture, specs = architecture, collect_variable_specs(architecture)
        self.images_spec = create_images_spec(architecture)
        self.unfolded_weights = select_matching_weights(arrays, specs, origin)
        self.weights = prune_zero_taps(fold_batch_norm(self.unfolded_weights, specs), specs)

    def build(self, images: tf.Tensor, context: ForwardContext) -> Outputs:
        masks, logits = segment_images(images, self.architecture, context)
        return {"classes": masks, "scores": logits}

    def create_function(
        self, weights: Weights, create_context: Callable[[dict[str, tf.Variable]], ForwardContext]
    ) -> Any:
        """Hold `weights` in variables. Converters would copy constants dozens of times."""
        variables = {name: tf.Variable(value, trainable=False) for name, value in weights.items()}
        return tf.function(
            lambda pixels: self.build(pixels, create_context(variables)),
            input_signature=[self.images_spec],
            autograph=False,
        )

    def create_cpu_session(self, precision: Precision) -> Callable[[np.ndarray], Any]:
        """Hold the weights in constants, which oneDNN reorders once instead of on every call.

        Every graph optimizer copies the constants. A session can run only the one that fuses ops.
        """
        with tf.Graph().as_default() as graph:
            images = tf.compat.v1.placeholder(self.images_spec.dtype, self.images_spec.shape)
            context = ForwardContext(self.weights, tf.as_dtype(precision), is_folded=True)
            outputs = self.build(images, context)
        rewrites = {"optimizers": ["remap"], "meta_optimizer_iterations": "ONE"}
        config = tf.compat.v1.ConfigProto(
            device_count={"GPU": 0},
            graph_options={"rewrite_options": rewrites},
            intra_op_parallelism_threads=get_cpu_count(),
            inter_op_parallelism_threads=-1,  # none, as each would cache its own oneDNN kernels
        )
        session = tf.compat.v1.Session(graph=graph, config=config)
        return lambda batch: session.run(outputs, {images: batch})
