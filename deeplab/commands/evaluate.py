"""`deeplab eval`: every image once, whole, against its labels at their own size."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from deeplab.checkpoints.manager import CheckpointName
from deeplab.checkpoints.run_directory import RunDirectory
from deeplab.commands.validation import validate_arguments
from deeplab.config import Config, DatasetConfig, OutputStride, extract_config, validate_settings
from deeplab.datasets.dataset_report import format_dataset_summary
from deeplab.datasets.loading import load_eval_dataset, load_run_dataset
from deeplab.datasets.record_dataset import RecordDataset
from deeplab.errors import InputError, RunError
from deeplab.evaluation import report as reports
from deeplab.evaluation.metrics import ConfusionMatrix, EvaluationResult
from deeplab.evaluation.scoring import ScoredBatch, score_images
from deeplab.filesystem import check_replaceable, resolve_path, write_text
from deeplab.inference.backends import ModelSource, open_export
from deeplab.inference.predictor import InferenceOptions, Predictor
from deeplab.progress import create_progress_bar
from deeplab.schemas import ModelMetadata

logger = logging.getLogger(__name__)


def load_dataset(
    source: ModelSource, metadata: ModelMetadata, data: str | Path | None, settings: dict[str, Any]
) -> RecordDataset:
    """Read `data` into the model's classes. Without `data`, open the run's own dataset."""
    config = validate_settings(settings, DatasetConfig)
    if data := validate_settings({"data": data}, Config).data:
        dataset = load_eval_dataset(data, config, metadata)
        logger.info(format_dataset_summary(dataset))
        return dataset
    if not (run := source.run) or not (run_config := run.read_config()).data:
        raise InputError(f"{source.path}: has no dataset of its own. Name one with --data.")
    if config != DatasetConfig():
        raise InputError("--masks, --classes, --ignore and --map describe --data. Pass that too.")
    config = extract_config(run_config, DatasetConfig)
    return load_run_dataset(run_config.data, config, metadata, run.read_records_path())


def score_run(
    source: ModelSource, dataset: RecordDataset, split: str, options: InferenceOptions
) -> Iterator[ScoredBatch]:
    """Score through the step, as validation does. Its training branch is empty."""
    from deeplab.evaluation.evaluator import EvaluationBranch, Evaluator
    from deeplab.execution.distributed import create_cluster
    from deeplab.execution.step import Step
    from deeplab.inference.network import create_inference_context

    precision = RunDirectory(source.path).read_config().precision
    cluster = create_cluster(source.devices, precision, is_training=False)
    network = source.load_network()
    variables = cluster.create_variables(network.weights)
    branch = EvaluationBranch(
        network.architecture,
        lambda: create_inference_context(variables, cluster.precision, bool(cluster.gpu_names)),
    )
    step = Step(cluster, network.architecture, lambda images, labels: None, branch)
    return Evaluator(step, branch, dataset, split, options).score_batches()


def select_split(dataset: RecordDataset, split: str | None, metadata: ModelMetadata) -> str:
    split = split or next((name for name in ("val", "test") if name in dataset.indexes), "val")
    dataset.verify_split(split, "so choose one that it has with --split.")
    if not any(dataset.metadata.splits[split].class_pixel_counts):
        raise InputError(f"{dataset.directory}: every {split} pixel is ignored. Check --ignore.")
    digests = dataset.indexes[split]["digest"]
    if seen_count := np.isin(digests, [*metadata.seen_digests]).sum():
        logger.warning(f"the model was trained on {seen_count} of these {len(digests)} images.")
    return split


@validate_arguments
def evaluate(
    model: str | Path,
    data: str | Path | None = None,
    *,
    split: str | None = None,
    checkpoint: CheckpointName = "best",
    scales: Sequence[float] = (1.0,),
    flip: bool = False,
    tile: int | None = None,
    output_stride: OutputStride | None = None,
    devices: str | None = None,
    report: str | Path | bool | None = None,
    json_file: str | Path | None = None,
    **dataset_settings: Any,
) -> EvaluationResult:
    """Score a run or an export. `report` is a path for the HTML report, or True for the default."""
    options = InferenceOptions(scales, flip, tile)
    source = ModelSource(resolve_path(model), checkpoint, output_stride, devices)
    path, run = source.path, source.run
    metadata, forward = (source.read_run_metadata(), None) if run else open_export(source)
    dataset = load_dataset(source, metadata, data, dataset_settings)
    split = select_split(dataset, split, metadata)
    default_path = path / f"report-{split}.html" if run else Path(f"{path}-{split}.html")
    report_path = resolve_path(default_path if report is True else report) if report else None
    json_path = resolve_path(json_file) if json_file else None
    check_replaceable(filter(None, [report_path]), reports.is_own_report)
    check_replaceable(filter(None, [json_path]), reports.is_own_json)

    indices = range(len(dataset.indexes[split]))
    if forward:
        batches = score_images(
            Predictor.from_metadata(metadata, forward, options), dataset, split, indices
        )
    else:
        batches = score_run(source, dataset, split, options.restrict_to(metadata))
    confusion = ConfusionMatrix(metadata.encoding.class_names)
    collector = reports.ExampleCollector(dataset, split)
    with create_progress_bar(total=len(indices), desc="scoring", leave=False) as progress_bar:
        for batch in batches:
            for position, matrix in enumerate(np.asarray(batch.confusion_matrices)):
                confusion.update(matrix)
                collector.update(batch, position, matrix)
                progress_bar.update()
    result = confusion.compute_metrics(split)

    if json_path:
        reports.write_json(json_path, result)
    if report_path:
        rows = run.read_metrics() if run else []
        page = reports.render_report(path.name, result, confusion.matrix, collector, rows)
        try:
            write_text(report_path, page)
            logger.info(f"Report: {report_path}")
        except (InputError, RunError) as error:
            if report is not True:
                raise
            logger.warning(f"{error} --report sets the report's path.")  # a read-only model
    return result
