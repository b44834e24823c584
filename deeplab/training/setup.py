"""Builds a Trainer. It starts from the run's own checkpoint, else given weights, else scratch."""

import json
import logging
import textwrap
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from deeplab.checkpoints.checkpoint_file import Checkpoint
from deeplab.checkpoints.run_directory import RunDirectory, find_parent_run
from deeplab.config import Config, DatasetConfig, extract_config
from deeplab.datasets.dataset_report import format_dataset_summary
from deeplab.datasets.loading import load_resumed_dataset, load_training_dataset
from deeplab.datasets.record_dataset import RecordDataset
from deeplab.errors import InputError
from deeplab.evaluation.evaluator import EvaluationBranch, Evaluator
from deeplab.execution.devices import measure_gflops, query_gpu_memory
from deeplab.execution.distributed import Cluster
from deeplab.execution.input_pipeline import create_decode_cache, create_train_dataset
from deeplab.execution.step import Step
from deeplab.inference.network import create_inference_context
from deeplab.inference.predictor import InferenceOptions
from deeplab.model.weights import collect_variable_specs, fold_batch_norm, select_matching_weights
from deeplab.schemas import Architecture, ModelMetadata, TrainingState, pack_digests, unpack_digests
from deeplab.system import get_cpu_count
from deeplab.tf_compat import tf
from deeplab.training.budget import Hardware
from deeplab.training.fingerprint import Fingerprint
from deeplab.training.gradients import Objective
from deeplab.training.initialization import complete_weights, inherit_network, read_weights
from deeplab.training.loss import compute_label_weights
from deeplab.training.plan import Plan
from deeplab.training.planning import Planner, resolve_backbone_rate
from deeplab.training.resuming import apply_new_length, check_longer_run
from deeplab.training.run_writer import RunWriter
from deeplab.training.trainer import Trainer
from deeplab.training.update import TrainingBranch

logger = logging.getLogger(__name__)
MAX_TRAINING_IMAGE_PIXELS = 170_000_000  # TensorFlow decodes at most 2**29 bytes
LOCAL_SETTINGS = ("data", "out", "weights", "devices", "precision")  # may differ between workers


class StartingPoint(NamedTuple):
    config: Config
    dataset: RecordDataset
    architecture: Architecture
    checkpoint: Checkpoint
    inherited_digests: set[int]


def check_dataset(dataset: RecordDataset, source: str) -> None:
    logger.info(f"{format_dataset_summary(dataset)}\nRecords and report.html: {dataset.directory}")
    dataset.verify_split("train", "so there is nothing to train on. eval can still use it.")
    dataset.verify_split("val", "and too few distinct images to hold any out. Add more images.")
    for split in ("train", "val"):
        if not any(dataset.metadata.splits[split].class_pixel_counts):
            raise InputError(f"{source}: every {split} pixel is ignored. Check --ignore.")
    areas = dataset.indexes["train"]["height"] * dataset.indexes["train"]["width"]
    if areas.max() > MAX_TRAINING_IMAGE_PIXELS:
        raise InputError(
            f"{dataset.read_name('train', int(areas.argmax()))}: is over "
            f"{MAX_TRAINING_IMAGE_PIXELS // 10**6} megapixels, the limit for training. Split it."
        )


def describe_hardware(cluster: Cluster) -> Hardware:
    gpu_count = len(cluster.gpu_names)
    gpus = gpu_count, query_gpu_memory() if gpu_count else 0
    return Hardware(
        get_cpu_count(), cluster.precision, *gpus, cluster.replica_count, cluster.world_size
    )


def format_setting(key: str, value: object) -> str:
    return f"{key}={value}".replace(", ", ",")


def log_choices(config: Config, reasons: dict[str, str]) -> None:
    groups = defaultdict(list)
    for key, reason in reasons.items():
        groups[reason].append(format_setting(key, getattr(config, key)))
    if lines := [f"  {' '.join(settings)}: {reason}" for reason, settings in groups.items()]:
        logger.info("\n".join(["Chosen automatically:", *lines]))


def log_settings(config: Config) -> None:
    values = config.model_dump(
        exclude={*DatasetConfig.model_fields, "data", "out"}, exclude_none=True
    )
    text = " ".join(format_setting(*item) for item in values.items())
    logger.info(
        textwrap.fill(f"Settings: {text}", 100, subsequent_indent="  ", break_long_words=False)
    )


def create_step(
    architecture: Architecture,
    plan: Plan,
    cluster: Cluster,
    checkpoint: Checkpoint,
    class_pixel_counts: list[int],
) -> tuple[Step, TrainingBranch, EvaluationBranch]:
    """Both branches read the same variables. XLA is for GPUs: on a CPU, oneDNN is faster."""
    specs, on_gpu = collect_variable_specs(architecture), bool(cluster.gpu_names)
    objective = Objective(
        architecture,
        specs,
        plan.loss,
        plan.update,
        compute_label_weights(plan.loss.class_weights, class_pixel_counts),
        tf.as_dtype(cluster.precision),
        uses_cpu_kernels=not on_gpu,
        replica_count=cluster.replica_count,
    )
    arrays, state = checkpoint
    training = TrainingBranch(objective, plan.optimizer, cluster, arrays, state.step, on_gpu)
    evaluation = EvaluationBranch(
        architecture,
        lambda: create_inference_context(
            fold_batch_norm(training.read_weights(), specs), cluster.precision, on_gpu
        ),
    )
    return Step(cluster, architecture, training, evaluation), training, evaluation


def plan_run(config: Config, fingerprint: Fingerprint, cluster: Cluster) -> Config:
    """Workers may differ in cores and memory, so all follow the chief's plan."""
    planner = Planner(config, fingerprint, describe_hardware(cluster))
    if config.minutes and not cluster.gpu_names and not config.gflops:
        planner.choose("gflops", measure_gflops(cluster.precision), "measured")
    # Every worker plans, so that every worker reports a fault in the settings.
    local_keys = {*DatasetConfig.model_fields, *LOCAL_SETTINGS}
    text = cluster.broadcast_text(planner.resolve().model_dump_json(exclude=local_keys))
    if cluster.rank == 0:
        log_choices(planner.config, planner.reasons)
    return Config(**json.loads(text) | config.model_dump(include=local_keys))


def resume_run(
    request: Config, config: Config, source: str, run: RunDirectory, cluster: Cluster
) -> StartingPoint:
    stored, dataset_config = run.read_metadata(), extract_config(config, DatasetConfig)
    dataset = load_resumed_dataset(
        source, dataset_config, stored, run.path, run.read_records_path()
    )
    check_dataset(dataset, source)
    config = plan_run(config, fingerprint := Fingerprint(dataset), cluster)
    specs = collect_variable_specs(stored.architecture)
    weights, state = run.checkpoints.restore(specs, cluster.rank == 0)
    weights |= select_matching_weights(weights, specs, run.path)

    def resolve(candidate: Config) -> Config:
        candidate = candidate.model_copy(update={"gflops": config.gflops})
        return Planner(candidate, fingerprint, describe_hardware(cluster)).resolve()

    check_longer_run(run.read_config(), request, resolve, run.path)
    apply_new_length(run.read_config(), config, state, run.path)
    logger.info(f"Resuming {run.path} after step {state.step}.")
    inherited_digests = unpack_digests(stored.packed_inherited_digests)
    checkpoint = Checkpoint(weights, state)
    return StartingPoint(config, dataset, stored.architecture, checkpoint, inherited_digests)


def start_run(config: Config, source: str, run: RunDirectory, cluster: Cluster) -> StartingPoint:
    parent = find_parent_run(config.weights)
    seen_digests = parent.read_metadata().seen_digests if parent else set()
    dataset_config = extract_config(config, DatasetConfig)
    dataset = load_training_dataset(source, dataset_config, frozenset(seen_digests))
    check_dataset(dataset, source)
    if seen_count := np.isin(dataset.indexes["val"]["digest"], [*seen_digests]).sum():
        logger.warning(f"{config.weights} was trained on {seen_count} of the val images.")
    if run.exists():
        logger.warning(f"{run.path} has no checkpoint, so the run starts again from step 0.")
    initial = read_weights(config, parent)
    has_same_images = np.isin(dataset.indexes["train"]["digest"], [*seen_digests]).any()
    config = inherit_network(config, initial.weights, parent, bool(has_same_images))
    config = plan_run(config, Fingerprint(dataset), cluster)
    encoding, counts = dataset.encoding, dataset.metadata.splits["train"].class_pixel_counts
    architecture, weights = complete_weights(
        config, encoding.class_names, initial, parent, encoding.bands, counts
    )
    checkpoint = Checkpoint(weights, TrainingState())
    return StartingPoint(config, dataset, architecture, checkpoint, seen_digests)


def create_trainer(
    request: Config, config: Config, source: str, run: RunDirectory, cluster: Cluster
) -> Trainer:
    """`config` is `request`, merged with the stored settings if the run exists."""
    config, dataset, architecture, (weights, state), inherited_digests = (
        resume_run(request, config, source, run, cluster)
        if run.exists() and run.checkpoints.exists()
        else start_run(config, source, run, cluster)
    )
    config = resolve_backbone_rate(config, weights, collect_variable_specs(architecture))
    text = cluster.broadcast_text(Plan.from_config(config).model_dump_json())  # for backbone_rate
    plan, is_chief = Plan.model_validate_json(text), cluster.rank == 0
    identity = f"{dataset.digest} {state.step}"
    if cluster.sum_over_workers(cluster.broadcast_text(identity) != identity):
        raise InputError(
            f"{run.path}: the checkpoint or the dataset differs between the workers. Put both on a "
            "shared disk."
        )
    state = TrainingState.model_validate_json(cluster.broadcast_text(state.model_dump_json()))
    if is_chief:
        log_settings(config)

    metadata = ModelMetadata(
        architecture=architecture,
        encoding=dataset.encoding,
        is_flip_invariant=plan.input.flip,
        data_digest=dataset.digest,
        packed_train_digests=pack_digests(dataset.indexes["train"]["digest"]),
        packed_inherited_digests=pack_digests(inherited_digests),
    )
    pixel_counts = dataset.metadata.splits["train"].class_pixel_counts
    step, training, evaluation = create_step(
        architecture, plan, cluster, Checkpoint(weights, state), pixel_counts
    )
    cache, start_step = create_decode_cache(dataset), state.step
    datasets = (
        create_train_dataset(
            dataset, plan.input, start_step, replica_id, cluster.replica_count, cache
        )
        for replica_id in cluster.replica_ids
    )
    return Trainer(
        plan.schedule,
        step,
        training,
        step.create_iterators(datasets),
        Evaluator(step, evaluation, dataset, "val", InferenceOptions()),
        state,
        lambda progress: (
            RunWriter(run, config, metadata, dataset, start_step, progress) if is_chief else None
        ),
    )
