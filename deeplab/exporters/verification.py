"""Samples images for calibration, and compares an export with the unfolded network."""

import statistics
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from deeplab.datasets.record_dataset import DecodedSample, RecordDataset
from deeplab.datasets.synthetic import create_scene
from deeplab.evaluation.metrics import compute_confusion_matrix, compute_labeled_miou
from deeplab.images import IGNORE_INDEX
from deeplab.inference.backends import wrap_batch_function
from deeplab.inference.network import InferenceNetwork, create_inference_context
from deeplab.inference.predictor import ForwardFunction, Predictor
from deeplab.progress import track_progress
from deeplab.schemas import BandEncoding

MAX_VERIFICATION_IMAGES, MAX_CALIBRATION_IMAGES, CALIBRATION_CROP_SIZE = 200, 24, 385


@dataclass(frozen=True)
class Tolerance:
    min_agreement: float
    max_miou_loss: float

    def accepts(self, figures: dict[str, float]) -> bool:
        miou_loss = figures.get("checkpoint_miou", 0) - figures.get("export_miou", 0)
        return figures["agreement"] >= self.min_agreement and miou_loss <= self.max_miou_loss


FLOAT_TOLERANCE, INT8_TOLERANCE = Tolerance(0.999, 0.003), Tolerance(0.95, 0.01)


def sample_evenly(
    dataset: RecordDataset, preferred_split: str, max_count: int
) -> Iterator[DecodedSample]:
    split = preferred_split if preferred_split in dataset.indexes else next(iter(dataset.indexes))
    dataset.verify_split(split, "")
    size = len(dataset.indexes[split])
    count = min(size, max_count)
    for n in track_progress(range(count), count, f"reading {split}"):
        yield dataset.read_sample(split, size * n // count)


def sample_calibration_images(dataset: RecordDataset) -> list[np.ndarray]:
    random, crops, size = np.random.default_rng(0), [], CALIBRATION_CROP_SIZE
    dtype = np.float32 if dataset.encoding.bands else np.uint8
    for _, image, _ in sample_evenly(dataset, "train", MAX_CALIBRATION_IMAGES):
        top, left = (random.integers(max(length - size, 0) + 1) for length in image.shape[:2])
        crops.append(image[top : top + size, left : left + size].astype(dtype))
    return crops


def sample_verification_images(
    dataset: RecordDataset | None, bands: BandEncoding | None
) -> Iterable[DecodedSample]:
    if dataset:
        return sample_evenly(dataset, "val", MAX_VERIFICATION_IMAGES)
    images = [np.asarray(create_scene(np.random.default_rng(n), 320, 241)[0]) for n in range(3)]
    if bands:  # 0..255 becomes 2 standard deviations on each side of the mean
        channels = np.arange(bands.count) % 3
        images = [(image[..., channels] / 64 - 2) * bands.std + bands.mean for image in images]
    labels = np.full(images[0].shape[:2], IGNORE_INDEX, np.uint8)
    return [DecodedSample("", image, labels) for image in images]


def create_reference(network: InferenceNetwork) -> ForwardFunction:
    """The float32 network without folding or pruning, so that a fault in either is detected."""
    function = network.create_function(
        network.unfolded_weights,
        lambda variables: create_inference_context(variables, "float32", False, is_folded=False),
    )
    return wrap_batch_function(function)


def compare_models(
    checkpoint: Predictor, export: Predictor, samples: Iterable[DecodedSample]
) -> dict[str, float]:
    """Return the pixel agreement, and each model's median latency and mIoU."""
    models, num_classes = {"checkpoint": checkpoint, "export": export}, len(export.classes)
    matrices = {name: np.zeros((num_classes, num_classes), np.int64) for name in models}
    latencies: dict[str, list[float]] = {name: [] for name in models}
    equal_count = pixel_count = 0
    for _, image, labels in samples:
        masks = {}
        for name, model in models.items():
            start = time.perf_counter()
            masks[name] = model.segment_pixels(image)
            latencies[name].append(time.perf_counter() - start)
            matrices[name] += compute_confusion_matrix(labels, masks[name], num_classes)
        equal_count += int(np.equal(*masks.values()).sum())
        pixel_count += labels.size
    figures = {"agreement": equal_count / pixel_count}
    for name in models:
        figures[f"{name}_ms"] = 1000 * statistics.median(latencies[name])
        if matrices[name].any():
            figures[f"{name}_miou"] = compute_labeled_miou(matrices[name])
    return figures
