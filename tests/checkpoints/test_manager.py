import numpy as np
import pytest

from deeplab.checkpoints.checkpoint_file import Checkpoint, read_checkpoint
from deeplab.checkpoints.manager import CheckpointManager
from deeplab.errors import InputError
from deeplab.schemas import TrainingState


def save_step(manager, step, best_miou, best_step):
    arrays = {"w": np.float32([step]), "w/Adam": np.float32([0])}
    state = TrainingState(step=step, best_miou=best_miou, best_step=best_step)
    manager.save(Checkpoint(arrays, state), ["w"])


@pytest.fixture
def manager(tmp_path):
    save_step(manager := CheckpointManager(tmp_path), 1, 0.5, 1)
    return manager


def test_restore_writes_the_best_that_a_kill_prevented(manager, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(manager, "save_best", lambda *_: None)
        save_step(manager, 2, 0.7, 2)
    assert manager.restore(["w"], is_chief=True).state.best_miou == 0.7
    assert read_checkpoint(manager.best).arrays == {"w": [2]}


def test_fallback_to_previous_keeps_the_score_of_a_newer_best(manager):
    save_step(manager, 2, 0.7, 2)
    manager.latest.write_bytes(b"corrupt")
    state = manager.restore(["w"], is_chief=True).state
    assert (state.step, state.best_miou) == (1, 0.7)
    save_step(manager, 3, 0.7, None)
    steps = [
        read_checkpoint(p).state.step for p in (manager.previous, manager.best, manager.latest)
    ]
    assert steps == [1, 2, 3]


def test_deleted_best_is_replaced_at_the_next_validation(manager):
    save_step(manager, 2, 0.5, 1)
    manager.best.unlink()
    assert manager.restore(["w"], is_chief=True).state.best_miou is None


def test_best_alone_cannot_resume(manager):
    manager.latest.unlink()
    with pytest.raises(InputError, match="--weights"):
        manager.restore(["w"], is_chief=True)
