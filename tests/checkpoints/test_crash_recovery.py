"""Interrupts a run, and compares it with an uninterrupted one. KILLS=20 gives the long form."""

import contextlib
import os
import random
import signal
import time

from deeplab.checkpoints.run_directory import RunDirectory
from tests.support import SMALL_MODEL, start_process, wait_for_exit

KILL_COUNT = int(os.environ.get("KILLS", 2))


def is_modified_since(timestamp, pattern):
    with contextlib.suppress(FileNotFoundError):  # a temporary file can vanish at any time
        return any(path.stat().st_mtime > timestamp for path in pattern.parent.glob(pattern.name))


def test_interrupted_run_ends_with_the_same_weights_and_log(cli, shapes, tmp_path):
    flags = ["--data", shapes, *SMALL_MODEL, "--crop-size", 33, "--steps", 40 + 6 * KILL_COUNT]
    flags += ["--set", "checkpoint_steps=4", "--set", "log_every=1", "--set", "validations=3"]
    reference, run = RunDirectory(tmp_path / "reference"), RunDirectory(tmp_path / "run")
    cli("train", *flags, "--out", reference.path)

    delays = random.Random(0)
    for attempt, signal_number in enumerate([signal.SIGINT] + [signal.SIGKILL] * KILL_COUNT):
        start, process = time.time(), start_process("train.py", *flags, "--out", run.path)
        # Every other kill happens during a save.
        pattern = run.checkpoints.directory / ".*" if attempt % 2 else run.metrics_file
        while not is_modified_since(start, pattern):
            assert process.poll() is None, wait_for_exit(process)
            time.sleep(0.002)
        time.sleep(0 if attempt % 2 else delays.uniform(0.05, 0.9))
        process.send_signal(signal_number)
        wait_for_exit(process, 130 if signal_number == signal.SIGINT else -signal_number)

    assert "Resuming" in cli("train", *flags, "--out", run.path).out
    for name in ("latest", "best"):
        expected, actual = (r.checkpoints.load(name).arrays for r in (reference, run))
        assert all((actual[key] == value).all() for key, value in expected.items())
    expected, actual = (
        [(row["step"], row.get("loss")) for row in r.read_metrics()] for r in (reference, run)
    )
    assert actual == expected
    assert len([*run.checkpoints.directory.iterdir()]) == 3
