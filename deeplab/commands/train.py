"""`deeplab train`. TensorFlow is imported only after the settings are validated."""

import logging
import math
import re
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from deeplab.checkpoints.run_directory import RunDirectory, find_parent_run
from deeplab.commands.validation import validate_arguments
from deeplab.config import (
    Config,
    apply_overrides,
    find_config_file,
    read_config_values,
)
from deeplab.errors import InputError, RunError, Stopped
from deeplab.filesystem import resolve_path
from deeplab.training.resuming import merge_resumed_config

logger = logging.getLogger(__name__)


def load_request(config_name: str | Path | None, settings: dict[str, Any]) -> Config:
    values: dict[str, Any] = {}
    if config_name:
        path = find_config_file(config_name)
        run = RunDirectory(path.parent)
        is_stored = path == run.config_file and run.metadata_file.exists()  # may need migration
        values = (
            run.read_config().model_dump(exclude_unset=True)
            if is_stored
            else read_config_values(path)
        )
    request = apply_overrides(values, settings)
    if parent := find_parent_run(request.weights):  # its network is the default
        network = parent.read_metadata().architecture.model_dump(include={"backbone", "variant"})
        return apply_overrides(network | values, settings)
    return request


def format_memory_advice(batch_size: int, crop_size: int, accumulate: int) -> str:
    """`batch_size` is that of one replica."""
    divisors = [n for n in range(accumulate + 1, batch_size + 1) if batch_size % n == 0]
    keep_batch = f"--set accumulate={divisors[0]} to keep the batch, or " if divisors else ""
    smaller_crop = max(16 * (crop_size * 3 // 4 // 16) + 1, 17)
    return f"Out of memory. Pass {keep_batch}--crop-size {smaller_crop} in a new run."


def run_training(request: Config, config: Config, source: str, run: RunDirectory) -> None:
    from deeplab.execution.distributed import create_cluster
    from deeplab.model.backbones import get_backbone
    from deeplab.tf_compat import tf
    from deeplab.training.setup import create_trainer

    supports_classic = get_backbone(config.backbone).convert_to_classic and not config.decoder
    supports_classic = supports_classic and config.head != "light"
    if config.variant == "classic" and not supports_classic:
        raise InputError(
            "variant: 'classic' needs a resnet_v2 backbone, and no decoder or light head."
        )
    cluster = create_cluster(config.devices, config.precision, is_training=True)
    logger.info(str(cluster))
    with run.lock() if cluster.rank == 0 else nullcontext():
        memory_advice = "Out of memory."
        try:
            trainer = create_trainer(request, config, source, run, cluster)
            update = trainer.branch.objective.config
            memory_advice = format_memory_advice(
                update.batch_size // cluster.replica_count, update.crop_size, update.accumulate
            )
            if trainer.branch.is_compiled and trainer.has_work():
                logger.info("Compiling the step with XLA, unless it is cached.")
            trainer.run()
        except tf.errors.ResourceExhaustedError, MemoryError:
            raise RunError(memory_advice) from None
        except tf.errors.OpError as error:
            # The message is a Python stack, then the cause, then a list of graph nodes.
            words = re.sub(r"(?s)Graph execution error.*\n\n|\[\[.*", "", error.message).split()
            cause = " ".join(words[-45:])
            if isinstance(error, tf.errors.NotFoundError | tf.errors.DataLossError):
                raise RunError(
                    f"A file cannot be read or written ({cause}). The same command resumes."
                ) from None
            if cluster.world_size == 1:
                raise
            raise RunError(
                f"A collective operation failed on worker {cluster.rank + 1} ({cause}). "
                "Restart all workers to resume from the latest checkpoint."
            ) from None
    state = trainer.state
    if trainer.has_work():
        raise Stopped(f"Saved at step {state.step}. The same command resumes.", trainer.stop_signal)
    reason = ", as validation had stopped improving" if trainer.progress < 1 else ""
    score = "" if state.best_miou is None else f" Best val mIoU {state.best_miou:.4f}:"
    logger.info(f"Finished at step {state.step}{reason}.{score} {run.path}")


@validate_arguments
def train(config: str | Path | None = None, **settings: Any) -> Path:
    """Train or resume, and return the run directory. `settings` override those of `config`."""
    request = load_request(config, settings)
    default_name = re.sub(r".*[/\\:]", "", request.data or "run")
    run = RunDirectory(request.out or resolve_path(Path("runs", default_name)))
    stored = run.read_config() if run.exists() else None
    merged = merge_resumed_config(stored, request, run.path) if stored else request
    if not merged.data:
        raise InputError("Name the labelled images with --data DIRECTORY.")
    is_unchanged = stored and (stored.patience, stored.validations) == (
        merged.patience,
        merged.validations,
    )
    if (merged.patience or 0) >= (merged.validations or math.inf) and not is_unchanged:
        raise InputError(
            f"patience: {merged.patience} is never reached with validations={merged.validations}. "
            "Lower it, or omit validations."
        )
    run_training(request, merged, merged.data, run)
    return run.path
