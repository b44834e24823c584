"""Metrics, all from one confusion matrix over the whole split."""

from dataclasses import dataclass

import numpy as np

from deeplab.datasets.masks import count_values

BOOTSTRAP_SAMPLES = 1000


def compute_confusion_matrix(labels: np.ndarray, mask: np.ndarray, num_classes: int) -> np.ndarray:
    """Rows are labels and columns are predictions. The row of IGNORE_INDEX is dropped."""
    pairs = labels.astype(np.uint16) * num_classes + mask.astype(np.uint16)
    return count_values(pairs, 256 * num_classes).reshape(256, num_classes)[:num_classes]


def divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """NaN marks a class that is in neither labels nor predictions. Means skip it."""
    return np.asarray(numerator / np.where(denominator > 0, denominator, np.nan))


def compute_intersection_and_union(matrix: np.ndarray) -> np.ndarray:
    return np.stack([matrix.diagonal(), matrix.sum(0) + matrix.sum(1) - matrix.diagonal()])


def compute_iou(matrix: np.ndarray) -> np.ndarray:
    return divide_or_nan(*compute_intersection_and_union(matrix))


def compute_miou(matrix: np.ndarray) -> float:
    return float(np.nanmean(compute_iou(matrix)))


def compute_labeled_miou(matrix: np.ndarray) -> float:
    """Average over the classes that have labels. That set is the same for every checkpoint."""
    return float(compute_iou(matrix)[matrix.sum(1) > 0].mean())


def format_collapse_warning(matrix: np.ndarray, class_names: list[str]) -> str | None:
    predicted_counts, top_class = matrix.sum(0), int(matrix.sum(0).argmax())
    other_label_count = matrix.sum() - matrix[top_class].sum()
    if predicted_counts.sum() - predicted_counts[top_class] >= 0.01 * other_label_count:
        return None
    return (
        f"the model predicts one class, '{class_names[top_class]}', everywhere. If that persists, "
        "check the labels in the dataset's report.html, then try --set class_weights=damped in a "
        "new run."
    )


@dataclass
class EvaluationResult:
    """Every metric is in [0, 1]. A class in neither labels nor predictions has None."""

    split: str
    images: int
    miou: float
    miou_interval: tuple[float, float]
    pixel_accuracy: float
    mean_accuracy: float
    frequency_weighted_iou: float
    per_class_iou: dict[str, float | None]
    per_class_accuracy: dict[str, float | None]

    def format_table(self) -> str:
        width = min(max(5, *map(len, self.per_class_iou)), 30)
        lines = [f"{'class':{width}}     IoU  accuracy"]
        for name, iou in self.per_class_iou.items():
            cells = ["-" if v is None else f"{v:.4f}" for v in (iou, self.per_class_accuracy[name])]
            lines.append(f"{name:{width}}  {cells[0]:>6}  {cells[1]:>8}")
        low, high = self.miou_interval
        lines.append(
            f"mIoU {self.miou:.4f} (95% interval {low:.4f} to {high:.4f}), pixel accuracy "
            f"{self.pixel_accuracy:.4f}, on {self.images} {self.split} images"
        )
        return "\n".join(lines)


class ConfusionMatrix:
    """Sums per-image matrices, and keeps each image's intersection and union for the bootstrap."""

    def __init__(self, class_names: list[str]) -> None:
        self.class_names = class_names
        self.matrix = np.zeros((len(class_names),) * 2, np.int64)
        self.image_counts: list[np.ndarray] = []

    def update(self, image_matrix: np.ndarray) -> None:
        self.matrix += image_matrix.astype(np.int64)
        self.image_counts.append(compute_intersection_and_union(image_matrix))

    def bootstrap_miou(self) -> tuple[float, float]:
        """Return the central 95% interval of mIoU over images resampled with replacement."""
        counts = np.array([counts for counts in self.image_counts if counts.any()], np.float64)
        random, size = np.random.default_rng(0), len(counts)
        multiplicities = (
            np.bincount(random.integers(0, size, size), minlength=size)
            for _ in range(BOOTSTRAP_SAMPLES)
        )
        mious = [np.nanmean(divide_or_nan(*np.tensordot(m, counts, 1))) for m in multiplicities]
        low, high = np.percentile(mious, (2.5, 97.5))
        return float(low), float(high)

    def compute_metrics(self, split: str) -> EvaluationResult:
        def key_by_class(values: np.ndarray) -> dict[str, float | None]:
            pairs = zip(self.class_names, values, strict=True)
            return {name: None if np.isnan(value) else float(value) for name, value in pairs}

        matrix = self.matrix
        iou, accuracy = compute_iou(matrix), divide_or_nan(matrix.diagonal(), matrix.sum(1))
        return EvaluationResult(
            split=split,
            images=len(self.image_counts),
            miou=compute_miou(matrix),
            miou_interval=self.bootstrap_miou(),
            pixel_accuracy=float(matrix.trace() / matrix.sum()),
            mean_accuracy=float(np.nanmean(accuracy)),
            frequency_weighted_iou=float(np.nansum(iou * matrix.sum(1)) / matrix.sum()),
            per_class_iou=key_by_class(iou),
            per_class_accuracy=key_by_class(accuracy),
        )
