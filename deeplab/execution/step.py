"""The step. String handles select the data, and tf.cond selects training or evaluation."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from deeplab.execution.distributed import Cluster
from deeplab.model.network import create_images_spec
from deeplab.schemas import Architecture
from deeplab.tf_compat import tf


class EvalBatch(NamedTuple):
    images: Any
    labels: Any
    masks: Any
    confusion_matrices: Any  # one for each image


# Both take one replica's images and labels.
type TrainFunction = Callable[[tf.Tensor, tf.Tensor], None]
type EvalFunction = Callable[[tf.Tensor, tf.Tensor], EvalBatch]


class IteratorHandle:
    """An iterator on a device, and its string handle, which is valid while this object lives."""

    def __init__(self, batches: tf.data.Dataset, device: str) -> None:
        if not device.endswith("CPU:0"):  # overlap the copy of the next batch with the step
            batches = batches.apply(tf.data.experimental.prefetch_to_device(device, 2))
        with tf.device(device):
            self.iterator = iter(batches)
            (resource,) = tf.nest.flatten(self.iterator, expand_composites=True)
            handle = tf.raw_ops.IteratorToStringHandle(resource_handle=resource)
        with tf.device("CPU:0"):
            self.handle = tf.constant(handle.numpy())


class Step:
    def __init__(
        self,
        cluster: Cluster,
        architecture: Architecture,
        train_function: TrainFunction,
        eval_function: EvalFunction,
    ) -> None:
        self.cluster, self.images_spec = cluster, create_images_spec(architecture)
        self.train_function, self.eval_function = train_function, eval_function
        # On the host: tf.cond would have to wait for a predicate that is on a GPU.
        with tf.device("CPU:0"):
            self.true, self.false = tf.constant(True), tf.constant(False)
            self.input_wait_seconds = tf.Variable(0.0, dtype=tf.float64, trainable=False)
        handles = [tf.TensorSpec([], tf.string)] * len(cluster.local_devices)
        signature = [handles, tf.TensorSpec([], tf.bool)]
        self.run = tf.function(self.build_graph, input_signature=signature, autograph=False)

    def create_iterators(self, datasets: Iterable[tf.data.Dataset]) -> list[IteratorHandle]:
        """`datasets` has one entry for each replica of this worker."""
        return [*map(IteratorHandle, datasets, self.cluster.local_devices, strict=True)]

    def read_batches(self, handles: list[tf.Tensor]) -> list[tuple[tf.Tensor, tf.Tensor]]:
        batches, dtypes = [], (self.images_spec.dtype, tf.uint8)
        shapes = self.images_spec.shape, self.images_spec.shape[:3]
        with tf.device("CPU:0"):
            start = tf.timestamp()
        for handle, device in zip(handles, self.cluster.local_devices, strict=True):
            with tf.device(device), tf.control_dependencies([start]):
                iterators = tf.compat.v1.data.Iterator
                iterator = iterators.from_string_handle(handle, dtypes, shapes)
                batches.append(iterator.get_next())
        with tf.device("CPU:0"), tf.control_dependencies(tf.nest.flatten(batches)):
            self.input_wait_seconds.assign_add(tf.timestamp() - start)
        return batches

    def build_graph(self, handles: list[tf.Tensor], is_training: tf.Tensor) -> list[EvalBatch]:
        strategy, batches = self.cluster.strategy, self.read_batches(handles)

        def run_replicas(function: Callable[..., Any]) -> list[Any]:
            arguments = strategy.experimental_distribute_values_from_function(
                lambda context: batches[context.replica_id_in_sync_group % len(batches)]
            )
            return [*strategy.experimental_local_results(strategy.run(function, arguments))]

        def run_training_branch() -> list[EvalBatch]:
            run_replicas(self.train_function)
            # Both branches must return the same structure.
            dtypes = self.images_spec.dtype, tf.uint8, tf.uint8, tf.float64
            return [EvalBatch(*(tf.zeros(0, dtype) for dtype in dtypes)) for _ in batches]

        return tf.cond(is_training, run_training_branch, lambda: run_replicas(self.eval_function))

    def train(self, iterators: Sequence[IteratorHandle]) -> None:
        self.run([iterator.handle for iterator in iterators], self.true)

    def evaluate(self, iterators: Sequence[IteratorHandle]) -> list[EvalBatch]:
        return self.run([iterator.handle for iterator in iterators], self.false)
