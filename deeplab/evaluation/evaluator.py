"""The step's evaluation branch, and the loop that runs a split through it on every replica."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from deeplab.datasets.record_dataset import RecordDataset
from deeplab.evaluation.scoring import ScoredBatch, score_images
from deeplab.execution.input_pipeline import bucket_by_size, create_eval_dataset
from deeplab.execution.step import EvalBatch, Step
from deeplab.inference.backends import wrap_batch_function
from deeplab.inference.predictor import InferenceOptions, Predictor
from deeplab.model.context import ForwardContext
from deeplab.model.network import segment_images
from deeplab.schemas import Architecture
from deeplab.tf_compat import tf


@dataclass
class EvaluationBranch:
    """Never compiled, because XLA would compile again for every image size."""

    architecture: Architecture
    create_context: Callable[[], ForwardContext]

    def forward(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        masks, logits = segment_images(images, self.architecture, self.create_context())
        return {"classes": masks, "scores": logits}

    def __call__(self, images: tf.Tensor, labels: tf.Tensor) -> EvalBatch:
        masks, num_classes = self.forward(images)["classes"], self.architecture.num_classes
        # In int64, because TensorFlow runs int32 arithmetic on the host.
        batch_size = tf.shape(images, tf.int64)[0]
        rows = 256 * tf.range(batch_size)[:, None, None] + tf.cast(labels, tf.int64)
        cells = rows * num_classes + tf.cast(masks, tf.int64)
        ones = tf.ones_like(cells, tf.float64)
        counts = tf.math.unsorted_segment_sum(ones, cells, batch_size * 256 * num_classes)
        matrices = tf.reshape(counts, [-1, 256, num_classes])[:, :num_classes]
        return EvalBatch(images, labels, tf.cast(masks, tf.uint8), matrices)


class Evaluator:
    """Scores this worker's shard of a split, each image once."""

    def __init__(
        self,
        step: Step,
        branch: EvaluationBranch,
        dataset: RecordDataset,
        split: str,
        options: InferenceOptions,
    ) -> None:
        self.step, self.dataset, self.split = step, dataset, split
        # Tiles and scaled views exist only in memory, so they need no input pipeline.
        spec = step.images_spec
        forward = tf.function(branch.forward, input_signature=[spec], autograph=False)
        self.predictor = Predictor(
            dataset.encoding, wrap_batch_function(forward), options, branch.architecture.resize
        )
        sizes, cluster = dataset.indexes[split][["height", "width"]].tolist(), step.cluster
        shard = range(cluster.rank, len(sizes), cluster.world_size)
        whole = [index for index in shard if self.predictor.is_single_pass(*sizes[index])]
        self.tiled_indices = sorted({*shard} - {*whole})
        buckets, count = bucket_by_size(dataset, split, whole), len(cluster.local_devices)
        self.replica_buckets = [buckets[replica::count] for replica in range(count)]
        # A replica that has one batch fewer than the others gets a dummy batch.
        dummy = np.zeros((1, 1, 1, spec.shape[3]), spec.dtype.name), np.zeros((1, 1, 1), np.uint8)
        self.replica_datasets = [
            create_eval_dataset(dataset, split, buckets).concatenate(
                tf.data.Dataset.from_tensors(dummy)
            )
            for buckets in self.replica_buckets
        ]

    def score_batches(self) -> Iterator[ScoredBatch]:
        iterators = self.step.create_iterators(self.replica_datasets)
        for buckets in zip_longest(*self.replica_buckets):
            for indices, batch in zip(buckets, self.step.evaluate(iterators), strict=True):
                if indices:
                    yield ScoredBatch(indices, *batch)
        yield from score_images(self.predictor, self.dataset, self.split, self.tiled_indices)
