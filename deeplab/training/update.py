"""The step's training branch: gradients, all-reduce and optimizer, with all state on the device."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from deeplab.execution.distributed import Cluster, sum_over_replicas
from deeplab.model.context import Weights
from deeplab.tf_compat import compile_function, tf
from deeplab.training.gradients import Gradients, Objective
from deeplab.training.loss import sum_label_weights
from deeplab.training.optimizer import SLOT_NAMES, Optimizer, compute_learning_rate
from deeplab.training.plan import OptimizerConfig

LOSS_SCALE = "loss_scale"


class Counters(NamedTuple):
    step: float
    loss_sum: float = 0  # since the process started, so it stays non-finite once any loss was
    learning_rate: float = 0


class TrainingBranch:
    def __init__(
        self,
        objective: Objective,
        config: OptimizerConfig,
        cluster: Cluster,
        arrays: Weights,
        step: int,
        is_compiled: bool,
    ) -> None:
        """`arrays` has the network's weights, and the optimizer's state when resuming."""
        self.objective, self.cluster, self.is_compiled = objective, cluster, is_compiled
        slots = {
            f"{name}/{slot}": np.zeros(arrays[name].shape, np.float32)
            for name in objective.trained_names
            for slot in SLOT_NAMES[config.optimizer]
        }
        self.variables = cluster.create_variables({LOSS_SCALE: np.float32(2**15)} | slots | arrays)
        self.optimizer = Optimizer(config, objective.specs, self.variables)
        # A run's progress is schedule[0] + schedule[1] * step.
        controls = {"counters": np.array(Counters(step), np.float64), "schedule": np.zeros(2)}
        self.counters, self.schedule = cluster.create_variables(controls).values()

    def compile_if_enabled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if not self.is_compiled:
            return function
        return compile_function(function, " ".join(self.cluster.gpu_names))

    def split_batch(self, images: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Fix the shapes. tf.ensure_shape would leak the crop size into the evaluation branch."""
        config = self.objective.config
        image_count = config.batch_size // self.objective.micro_batch_count
        shape = [config.accumulate, image_count, config.crop_size, config.crop_size]
        return tf.reshape(images, [*shape, images.shape[3]]), tf.reshape(labels, shape)

    def __call__(self, images: tf.Tensor, labels: tf.Tensor) -> None:
        objective, (images, labels) = self.objective, self.split_batch(images, labels)
        if objective.replica_count == 1:
            self.compile_if_enabled(self.update_weights)(images, labels)
            return
        # XLA cannot contain TensorFlow's all-reduce, and so no synchronized batch norm either.
        accumulate = self.accumulate_gradients
        accumulate = (
            accumulate if objective.is_synchronized else self.compile_if_enabled(accumulate)
        )
        total_label_weight = sum_over_replicas(self.sum_label_weights(labels))
        totals = sum_over_replicas(accumulate(images, labels, total_label_weight))
        # If a worker is lost during the all-reduce, no variable has changed yet.
        with tf.control_dependencies(tf.nest.flatten(totals)):
            self.compile_if_enabled(self.apply_gradients)(totals)

    def update_weights(self, images: tf.Tensor, labels: tf.Tensor) -> None:
        self.apply_gradients(
            self.accumulate_gradients(images, labels, self.sum_label_weights(labels))
        )

    def sum_label_weights(self, labels: tf.Tensor) -> tf.Tensor:
        return sum_label_weights(
            self.objective.subsample_labels(labels), self.objective.label_weights
        )

    def read_weights(self) -> dict[str, tf.Tensor]:
        return {name: tf.convert_to_tensor(self.variables[name]) for name in self.objective.specs}

    def read_loss_scale(self) -> tf.Tensor:
        is_scaled = self.objective.dtype == tf.float16
        return tf.convert_to_tensor(self.variables[LOSS_SCALE] if is_scaled else 1.0)

    def accumulate_gradients(
        self, images: tf.Tensor, labels: tf.Tensor, total_label_weight: tf.Tensor
    ) -> Gradients:
        weights, loss_scale = self.read_weights(), self.read_loss_scale()

        def compute_micro_batch(index: int | tf.Tensor) -> Gradients:
            return self.objective.compute_gradients(
                weights, images[index], labels[index], total_label_weight, loss_scale
            )

        def add_micro_batch(totals: Gradients, index: int | tf.Tensor) -> Gradients:
            # Without this order, all micro-batches would be in memory at once.
            with tf.control_dependencies(tf.nest.flatten(totals)):
                index = tf.identity(index)
            return tf.nest.map_structure(tf.add, totals, compute_micro_batch(index))

        totals, indices = compute_micro_batch(0), range(1, images.shape[0])
        if indices and self.is_compiled and not self.objective.is_synchronized:
            # XLA ignores control dependencies, but runs a loop's iterations in order.
            return tf.foldl(add_micro_batch, tf.constant([*indices]), totals)
        return functools.reduce(add_micro_batch, indices, totals)

    def apply_gradients(self, totals: Gradients) -> None:
        (loss, gradients, statistics), is_finite = totals, tf.constant(True)
        if (count := self.objective.micro_batch_count) > 1:
            statistics = {name: value / count for name, value in statistics.items()}
        if self.objective.dtype == tf.float16:
            # An overflow skips the update and halves the loss scale, which otherwise grows.
            scale, tensors = self.read_loss_scale(), tf.nest.flatten([gradients, statistics])
            is_finite = tf.math.is_finite(tf.add_n([*map(tf.reduce_sum, tensors)]))
            gradients = {n: tf.where(is_finite, g / scale, 0.0) for n, g in gradients.items()}
            statistics = {n: tf.where(is_finite, s, 0.0) for n, s in statistics.items()}
            larger_scale = tf.minimum(scale * 2 ** (1 / 2000), 2.0**24)
            self.variables[LOSS_SCALE].assign(tf.where(is_finite, larger_scale, scale / 2))
        step, loss_sum, _ = tf.unstack(self.counters)
        offset, slope = tf.unstack(self.schedule)
        rate = compute_learning_rate(self.optimizer.config, offset + slope * step)
        step_number = tf.cast(step + 1, tf.float32)
        self.optimizer.apply_gradients(gradients, tf.cast(rate, tf.float32), step_number, is_finite)
        self.optimizer.update_statistics(statistics, step_number, is_finite)
        self.counters.assign(tf.stack([step + 1, loss_sum + tf.cast(loss, tf.float64), rate]))

    def read_counters(self) -> Counters:
        """Waits for the device to finish every queued step."""
        return Counters(*self.counters.numpy().tolist())

    def read_arrays(self) -> Weights:
        """On a CPU these are views of the variables. Drop them before the next step."""
        return {n: np.asarray(memoryview(v.read_value())) for n, v in self.variables.items()}
