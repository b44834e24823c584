"""A checkpoint is a safetensors file, which contains no code, with a checksum and the state."""

import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from deeplab.errors import InputError, RunError
from deeplab.filesystem import read_bytes, write_atomically
from deeplab.schemas import TrainingState


class Checkpoint(NamedTuple):
    arrays: dict[str, np.ndarray]
    state: TrainingState


def compute_checksum(arrays: dict[str, np.ndarray], state_json: str) -> str:
    crc = zlib.crc32(state_json.encode())
    for name in sorted(arrays):
        crc = zlib.crc32(np.ascontiguousarray(arrays[name]).data, zlib.crc32(name.encode(), crc))
    return str(crc)


def write_checkpoint(path: Path, checkpoint: Checkpoint, backup_path: Path | None = None) -> None:
    """Write the complete file first. Then move any old one to `backup_path`, and rename."""
    arrays, state = checkpoint
    for name, value in arrays.items():
        if not np.isfinite(value).all():
            raise RunError(
                f"{name} is not finite at step {state.step}. No checkpoint was modified. "
                "Start a new run with a lower --set learning_rate."
            )
    state_json = state.model_dump_json()
    metadata = {"state": state_json, "checksum": compute_checksum(arrays, state_json)}
    with write_atomically(path) as partial_path:
        try:
            save_file(arrays, partial_path, metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from None
        partial_path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private
        if backup_path and path.exists():
            path.replace(backup_path)


def read_checkpoint(path: Path) -> Checkpoint:
    read_bytes(path, 0)  # raises unless it is a readable regular file
    try:
        with safe_open(path, "numpy") as file:
            names, metadata = file.keys(), file.metadata()
            arrays = {name: file.get_tensor(name) for name in names}
        if compute_checksum(arrays, metadata["state"]) != metadata["checksum"]:
            raise ValueError("its checksum does not match")
        return Checkpoint(arrays, TrainingState.model_validate_json(metadata["state"]))
    except (SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: is corrupt ({error}).") from None
