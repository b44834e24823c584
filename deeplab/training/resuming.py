"""The rules for which settings may change when a run resumes."""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from deeplab.config import Config, DatasetConfig, apply_overrides
from deeplab.errors import InputError
from deeplab.schemas import TrainingState

logger = logging.getLogger(__name__)

# The dataset is compared by content, so its path and flags may change too.
MUTABLE_SETTINGS = {
    *("steps", "minutes", "validations", "patience", "log_every", "checkpoint_steps"),
    *("checkpoint_minutes", "devices", "precision", "accumulate", "data", "out"),
    *("gflops", "validation_seconds"),
    *DatasetConfig.model_fields,
}


def get_requested_values(request: Config) -> dict[str, Any]:
    return request.model_dump(exclude_unset=True, exclude_none=True)


def merge_resumed_config(stored: Config, request: Config, run_path: Path) -> Config:
    """Apply the requested settings that do not change the result, and reject any other."""
    stored_values, requested = stored.model_dump(), get_requested_values(request)
    conflicts = [
        f"{key} is {stored_values[key]}, not {value}"
        for key, value in requested.items()
        if key not in MUTABLE_SETTINGS and value != stored_values[key]
    ]
    if conflicts:
        raise InputError(
            f"{run_path}: contains a run with other settings ({'; '.join(conflicts)}). "
            "Give --out a new directory, or omit those settings to resume."
        )
    if request.patience not in (None, stored.patience):
        stored_values["validations"] = None  # planned again, so that patience can be reached
    return apply_overrides(stored_values, requested)


def check_longer_run(
    stored: Config, request: Config, resolve: Callable[[Config], Config], run_path: Path
) -> None:
    """Reject a new length for which the planner would use larger crops or freeze less."""
    if not (request.steps or request.minutes):
        return
    open_values = stored.model_dump() | {"crop_size": request.crop_size, "freeze": request.freeze}
    old = resolve(apply_overrides(open_values, {}))
    new = resolve(apply_overrides(open_values, request.model_dump(include={"steps", "minutes"})))
    old_rank, new_rank = (
        ["none", "stem", "backbone"].index(c.freeze or "none") for c in (old, new)
    )
    is_frozen = stored.freeze == old.freeze and new_rank < old_rank
    if is_frozen or (new.crop_size or 0) > 1.2 * max(old.crop_size or 0, stored.crop_size or 0):
        raise InputError(
            f"{run_path}: was planned as a short run (crop_size={stored.crop_size}, "
            f"freeze={stored.freeze}), and this length needs crop_size={new.crop_size}, "
            f"freeze={new.freeze}. To continue from its model with that plan, pass --weights "
            f"{run_path}, --data and a new --out directory. To extend it with the old plan, add "
            f"--crop-size {stored.crop_size} --set freeze={stored.freeze}."
        )


def apply_new_length(stored: Config, config: Config, state: TrainingState, run_path: Path) -> None:
    """Update `state` if `config` has another length than `stored`."""
    if (stored.steps, stored.minutes) == (config.steps, config.minutes):
        return
    key, position = ("steps", state.step) if config.steps else ("minutes", state.seconds / 60)
    if (length := getattr(config, key)) < position:
        raise InputError(
            f"{run_path}: {key}={length} is less than the checkpoint's {position:.10g}. "
            f"Set --{key} to at least {math.ceil(position)}."
        )
    logger.info("The length has changed, so the learning-rate schedule is refitted to it.")
    state.validation_due |= (state.step if config.steps else state.seconds) >= config.length
    state.validations_since_best = 0
