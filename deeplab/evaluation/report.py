"""eval's HTML report and JSON file."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from deeplab.checkpoints.run_directory import MetricsRow
from deeplab.datasets.record_dataset import RecordDataset
from deeplab.evaluation.metrics import EvaluationResult
from deeplab.evaluation.scoring import ScoredBatch
from deeplab.filesystem import read_bytes, write_text
from deeplab.html_rendering import render_template

MAX_MATRIX_CLASSES, MAX_CURVE_POINTS, MAX_EXAMPLES = 40, 400, 10
SIGNATURE_BYTES = 8192


class Example(NamedTuple):
    name: str
    error_rate: float
    thumbnails: list[Image.Image]


class ExampleCollector:
    """Keeps the images with the highest error rates."""

    def __init__(self, dataset: RecordDataset, split: str) -> None:
        self.dataset, self.split = dataset, split
        self.examples: list[Example] = []

    def update(self, batch: ScoredBatch, position: int, matrix: np.ndarray) -> None:
        error_rate = float((matrix.sum() - matrix.trace()) / max(matrix.sum(), 1))
        if len(self.examples) < MAX_EXAMPLES or error_rate > self.examples[-1].error_rate:
            name = self.dataset.read_name(self.split, batch.indices[position])
            thumbnails = batch.render_example(position, self.dataset.encoding)
            self.examples.append(Example(name, error_rate, [*map(Image.fromarray, thumbnails)]))
            self.examples = sorted(self.examples, key=lambda e: -e.error_rate)[:MAX_EXAMPLES]


def sample_curve(rows: list[MetricsRow], key: str) -> list[tuple[float, float]]:
    points = [(row["step"], row[key]) for row in rows if key in row]
    return points[:: -(1 + len(points) // MAX_CURVE_POINTS)][::-1]


def render_report(
    title: str,
    result: EvaluationResult,
    matrix: np.ndarray,
    collector: ExampleCollector,
    rows: list[MetricsRow],
) -> str:
    class_names = [*result.per_class_iou]
    common_classes = np.sort(np.argsort(-(matrix.sum(0) + matrix.sum(1)))[:MAX_MATRIX_CLASSES])
    fractions = matrix / matrix.sum(1, keepdims=True).clip(1)
    return render_template(
        "report.html",
        title=title,
        result=result,
        colors=collector.dataset.encoding.colors,
        pixel_fractions=matrix.sum(1) / matrix.sum(),
        matrix={
            class_names[row]: fractions[row, common_classes].tolist() for row in common_classes
        },
        curves={"Loss": sample_curve(rows, "loss"), "Val mIoU": sample_curve(rows, "val_miou")},
        examples=collector.examples,
    )


def is_own_report(path: Path) -> bool:
    start = read_bytes(path, SIGNATURE_BYTES)
    return start.startswith(b"<!doctype html>") and b" images. 95% bootstrap interval " in start


def write_json(path: Path, result: EvaluationResult) -> None:
    write_text(path, json.dumps(asdict(result), indent=1) + "\n")


def is_own_json(path: Path) -> bool:
    start = read_bytes(path, SIGNATURE_BYTES)
    return start.startswith(b'{\n "split": ') and b'\n "miou_interval": ' in start
