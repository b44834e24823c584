"""Scores images one at a time on the host, with any Predictor."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from deeplab.datasets.bands import create_preview
from deeplab.datasets.record_dataset import RecordDataset
from deeplab.evaluation.metrics import compute_confusion_matrix
from deeplab.html_rendering import create_thumbnail
from deeplab.images import overlay_mask
from deeplab.inference.predictor import Predictor
from deeplab.schemas import LabelEncoding
from deeplab.system import map_in_threads


class ScoredBatch(NamedTuple):
    """The arrays may be tensors on a device. Converting one waits for that device."""

    indices: Sequence[int]
    images: Any
    labels: Any
    masks: Any
    confusion_matrices: Any

    def render_example(self, position: int, encoding: LabelEncoding) -> list[np.ndarray]:
        """Return thumbnails of one image: plain, with its labels, and with its predicted mask."""
        image, *masks = (create_thumbnail(np.asarray(array[position])) for array in self[1:4])
        image = create_preview(image, encoding.bands)
        return [image, *(np.asarray(overlay_mask(image, mask, encoding.colors)) for mask in masks)]


def score_images(
    predictor: Predictor, dataset: RecordDataset, split: str, indices: Sequence[int]
) -> Iterator[ScoredBatch]:
    samples = map_in_threads(partial(dataset.read_sample, split), indices, thread_count=1)
    for index, (_, image, labels) in zip(indices, samples, strict=True):
        mask = predictor.segment_pixels(image)
        matrix = compute_confusion_matrix(labels, mask, len(predictor.classes))
        yield ScoredBatch([index], [image], [labels], [mask], matrix[None])
