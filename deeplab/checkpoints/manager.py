"""Saves, rotates and restores a run's checkpoints."""

import logging
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from deeplab.checkpoints.checkpoint_file import Checkpoint, read_checkpoint, write_checkpoint
from deeplab.errors import InputError
from deeplab.filesystem import PARTIAL_PREFIX

logger = logging.getLogger(__name__)

type CheckpointName = Literal["best", "latest"]


class CheckpointManager:
    def __init__(self, run_directory: Path) -> None:
        self.run_directory, self.directory = run_directory, run_directory / "checkpoints"
        self.best, self.latest, self.previous = (
            self.directory / f"{name}.safetensors" for name in ("best", "latest", "previous")
        )
        self.is_latest_corrupt = False

    def exists(self) -> bool:
        return any(path.exists() for path in (self.best, self.latest, self.previous))

    def load_first_valid(self, *paths: Path) -> Checkpoint:
        errors = []
        for path in filter(Path.exists, paths):
            try:
                checkpoint = read_checkpoint(path)
            except InputError as error:
                errors.append(str(error))
                continue
            if errors:
                step, self.is_latest_corrupt = checkpoint.state.step, True
                logger.warning(f"{errors[0]} Falling back to {path.name}, from step {step}.")
            return checkpoint
        if errors:
            raise InputError(
                f"{' '.join(errors)} Restore a backup, or use another checkpoint in that directory "
                "(--checkpoint for eval, --weights FILE for a new run)."
            )
        raise InputError(f"{self.run_directory}: has no checkpoint yet. Train it first.")

    def load(self, name: CheckpointName) -> Checkpoint:
        """Until the first validation, the latest checkpoint is also the best."""
        if name == "best" and self.best.exists():
            return self.load_first_valid(self.best)
        return self.load_first_valid(self.latest, self.previous, self.best)

    def save(self, checkpoint: Checkpoint, weight_names: Collection[str]) -> None:
        """Write `latest`, then `best` if this step is the best. `restore` completes that pair."""
        # A kill leaves our temporary file, or safetensors' own.
        for pattern in (f"{PARTIAL_PREFIX}*", ".tmp*"):
            for path in self.directory.glob(pattern):
                path.unlink()
        # If `latest` is corrupt, do not rotate it over the valid `previous`.
        write_checkpoint(self.latest, checkpoint, None if self.is_latest_corrupt else self.previous)
        self.is_latest_corrupt = False
        if checkpoint.state.best_step == checkpoint.state.step:
            self.save_best(checkpoint, weight_names)

    def save_best(self, checkpoint: Checkpoint, weight_names: Collection[str]) -> None:
        weights = {name: checkpoint.arrays[name] for name in weight_names}
        write_checkpoint(self.best, Checkpoint(weights, checkpoint.state))

    def restore(self, weight_names: Collection[str], is_chief: bool) -> Checkpoint:
        """Return the checkpoint to resume from, with a state that agrees with the `best` file."""
        if not self.latest.exists() and not self.previous.exists():
            raise InputError(
                f"{self.latest}: is missing, so the run cannot resume. To continue from its best "
                f"model, pass --weights {self.run_directory} and a new --out directory."
            )
        checkpoint = self.load_first_valid(self.latest, self.previous)
        state = checkpoint.state
        try:
            best_miou = read_checkpoint(self.best).state.best_miou
        except InputError:
            best_miou = None
        if state.best_step != state.step or (best_miou or -1) >= (state.best_miou or 0):
            state.best_miou, state.best_step = best_miou, None
        elif is_chief:  # the run was killed between the two writes
            self.save_best(checkpoint, weight_names)
        return checkpoint
