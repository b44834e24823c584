"""The forward and backward pass over one micro-batch, as a pure function that XLA can compile."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from deeplab.execution.distributed import sum_over_replicas
from deeplab.model import convolution, normalization
from deeplab.model.backbones import get_backbone
from deeplab.model.context import ForwardContext, Role
from deeplab.model.network import compute_logits, upsample_logits
from deeplab.model.weights import Specs, get_input_kernel_name
from deeplab.schemas import Architecture
from deeplab.tf_compat import has_slow_single_image_kernel, tf
from deeplab.training.loss import add_l2_regularization, compute_pixel_losses
from deeplab.training.plan import LossConfig, UpdateConfig
from deeplab.training.planning import MIN_BATCH_NORM_IMAGES


class Gradients(NamedTuple):
    """The sum of these over all micro-batches of all replicas is that of the whole batch."""

    loss: tf.Tensor
    gradients: dict[str, tf.Tensor]
    batch_statistics: dict[str, tf.Tensor]


@dataclass
class Objective:
    architecture: Architecture
    specs: Specs
    loss_config: LossConfig
    config: UpdateConfig
    label_weights: np.ndarray
    dtype: tf.DType
    uses_cpu_kernels: bool
    replica_count: int = 1

    @property
    def is_synchronized(self) -> bool:
        return self.config.batch_norm == "sync" and self.replica_count > 1

    @property
    def micro_batch_count(self) -> int:
        return self.replica_count * self.config.accumulate

    @property
    def trained_names(self) -> list[str]:
        # An added band starts with zero weights, so freezing them would discard that band.
        adapted = get_input_kernel_name(self.specs) if self.architecture.band_mean else None
        return [
            name
            for name, spec in self.specs.items()
            if name == adapted or (spec.is_trainable and not self.is_frozen(spec.role))
        ]

    def is_frozen(self, role: Role) -> bool:
        last_stage = get_backbone(self.architecture.backbone).last_frozen_stage
        is_stem = role.stage <= last_stage or role.is_depthwise  # whose gradient is slow on a CPU
        freeze = self.config.freeze
        return role.part == "backbone" and (freeze == "backbone" or (freeze == "stem" and is_stem))

    def uses_batch_statistics(self, role: Role, shape: tf.TensorShape) -> bool:
        # After global pooling each image has one value, and a few values have no usable variance.
        if shape[1:3] == (1, 1):
            image_count = shape[0] * (self.replica_count if self.is_synchronized else 1)
            return bool(image_count >= MIN_BATCH_NORM_IMAGES)
        is_fixed = self.config.batch_norm == "frozen" and role.part == "backbone"
        return not is_fixed and not self.is_frozen(role)

    def subsample_labels(self, labels: tf.Tensor) -> tf.Tensor:
        return labels[..., :: self.loss_config.loss_stride, :: self.loss_config.loss_stride]

    def create_context(self, weights: Mapping[str, tf.Tensor]) -> ForwardContext:
        context = ForwardContext(
            weights, self.dtype, uses_batch_statistics=self.uses_batch_statistics
        )
        if self.uses_cpu_kernels:
            context.convolve = convolution.convolve_with_cpu_gradients
            context.min_convolve_channels = convolution.MIN_CUSTOM_GRADIENT_CHANNELS
            is_single_image = self.config.batch_size == self.micro_batch_count
            if is_single_image and has_slow_single_image_kernel(self.dtype):
                context.convolve_plain = convolution.convolve_as_volume
        if self.is_synchronized:
            context.normalize_batch = normalization.normalize_batch_across_replicas
        return context

    def compute_gradients(
        self,
        weights: Mapping[str, tf.Tensor],
        images: tf.Tensor,
        labels: tf.Tensor,
        total_label_weight: tf.Tensor,
        loss_scale: tf.Tensor,
    ) -> Gradients:
        """`total_label_weight` is that of the whole batch, over all micro-batches and replicas."""
        context, config = self.create_context(weights), self.loss_config
        trained = {name: weights[name] for name in self.trained_names}
        with tf.GradientTape() as tape:
            tape.watch(trained)
            logits = compute_logits(images, self.architecture, context)
            cross_entropy, dice = compute_pixel_losses(
                upsample_logits(logits, images, self.architecture, config.loss_stride),
                self.subsample_labels(labels),
                self.label_weights,
                sum_over_replicas if self.is_synchronized else tf.identity,
            )
            loss = cross_entropy / tf.maximum(total_label_weight, 1e-6)
            if config.dice:
                loss += config.dice * dice / self.micro_batch_count
        l2_loss, gradients = add_l2_regularization(
            {name: value for name, value in trained.items() if self.specs[name].kind == "kernel"},
            tape.gradient(loss, trained, loss_scale),
            config.l2 / self.micro_batch_count,
            loss_scale,
        )
        return Gradients(loss + l2_loss, gradients, context.batch_statistics)
