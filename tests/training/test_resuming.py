import itertools
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from deeplab.checkpoints.checkpoint_file import read_checkpoint
from deeplab.checkpoints.run_directory import RunDirectory
from deeplab.execution.step import Step
from deeplab.tf_compat import tf
from tests.support import ROOT, read_metrics
from tests.training.support import TINY_RUN


@pytest.fixture
def copy(run, tmp_path):
    return RunDirectory(shutil.copytree(run, tmp_path / "copy"))


def read_files(directory):
    return {
        path: path.stat().st_mtime_ns for path in directory.rglob("*.*") if path.name != ".lock"
    }


def call_after_step(monkeypatch, step_number, action):
    train, calls = Step.train, iter(range(1, 10**6))

    def train_and_call(self, iterators):
        train(self, iterators)
        if next(calls) == step_number:
            action()

    monkeypatch.setattr(Step, "train", train_and_call)


def test_finished_run_is_not_modified_and_other_settings_are_rejected(cli, copy):
    expected, command = read_files(copy.path), ("train", "--out", copy.path)
    assert "Finished at step 150" in cli(*command).out
    assert "seed is 0, not 5" in cli(*command, "--seed", 5, status=2).err
    assert "other data" in cli(*command, "--ignore", 3, status=2).err
    assert "at least 150" in cli(*command, "--steps", 100, status=2).err
    with copy.lock():
        assert "another job" in cli(*command, status=2).err
    assert read_files(copy.path) == expected


@pytest.mark.parametrize("name", ["config.yaml", "run.json", "metrics.jsonl", "records.txt"])
def test_new_run_overwrites_no_file(cli, shapes, tmp_path, name):
    (tmp_path / name).write_text("mine")
    assert name in cli("train", "--data", shapes, "--out", tmp_path, status=2).err
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize("pattern", ["checkpoints/[lp]*", "config.yaml"])
def test_run_with_deleted_files_does_not_restart(cli, copy, shapes, pattern):
    for path in copy.path.glob(pattern):
        path.unlink()
    expected = read_files(copy.path)
    cli("train", "--data", shapes, "--out", copy.path, status=2)
    assert read_files(copy.path) == expected


def test_corrupt_latest_falls_back_to_previous_without_rotating(cli, copy):
    checkpoints = copy.checkpoints
    with checkpoints.latest.open("r+b") as file:
        file.seek(-100, os.SEEK_END)
        file.write(b"corrupt")
    output = cli("train", "--out", copy.path, "--steps", 77, "--set", "validations=1").out
    assert "Falling back to previous" in output and "after step 75" in output
    steps = [read_checkpoint(p).state.step for p in (checkpoints.previous, checkpoints.latest)]
    assert steps == [75, 77]
    assert checkpoints.load("best").state.step == 150  # step 77 is worse


def test_corrupt_metrics_line_blocks_nothing(cli, copy):
    row_count = len(read_metrics(copy.path))
    copy.metrics_file.write_bytes(b"\xff" + copy.metrics_file.read_bytes())
    cli("eval", copy.path)
    assert "refitted" in cli("train", "--out", copy.path, "--steps", 151).out
    assert len(read_metrics(copy.path)) == row_count


def test_full_disk_or_non_finite_loss_modifies_no_checkpoint(cli, copy, monkeypatch):
    def fill_disk(_, path, __):
        path.write_bytes(b"partial")
        raise OSError(28, "No space left on device")

    expected = read_files(copy.checkpoints.directory)
    with monkeypatch.context() as patch:
        patch.setattr("deeplab.checkpoints.checkpoint_file.save_file", fill_disk)
        message = cli("train", "--out", copy.path, "--steps", 152, status=1).err
    assert "latest.safetensors" in message and "No space" in message
    huge_rate = lambda *_: tf.constant(1e38, tf.float64)  # noqa: E731
    monkeypatch.setattr("deeplab.training.update.compute_learning_rate", huge_rate)
    assert "The loss is" in cli("train", "--out", copy.path, "--steps", 160, status=1).err
    assert read_files(copy.checkpoints.directory) == expected


def test_timed_run_resumes_its_clock_and_schedule(cli, shapes, tmp_path, monkeypatch):
    command = ("train", "--data", shapes, "--out", tmp_path, *TINY_RUN, "--minutes", 0.1)
    command += ("--set", "log_every=1", "--set", "validations=1", "--set", "validation_seconds=1.2")
    with monkeypatch.context() as patch:
        call_after_step(patch, 4, lambda: signal.raise_signal(signal.SIGTERM))
        cli(*command, status=143)
    cli(*command)
    rows = read_metrics(tmp_path)
    assert [row["step"] for row in rows] == [*range(1, len(rows) + 1)]
    assert rows[4]["seconds"] == pytest.approx(rows[3]["seconds"], abs=0.01)
    assert rows[-2]["seconds"] < 4.8 <= rows[-1]["seconds"] and "val_miou" in rows[-1]
    for previous, row in itertools.pairwise(rows[3:]):
        progress = previous["seconds"] / 4.8
        expected = rows[0]["learning_rate"] * 100 * min(progress / 0.03, 1) * (1 - progress) ** 0.9
        assert row["learning_rate"] == pytest.approx(expected, 1e-6)


@pytest.mark.parametrize("signal_number", [signal.SIGHUP, signal.SIGUSR1])
def test_signal_saves_a_checkpoint(cli, copy, monkeypatch, signal_number):
    previous_handler = signal.signal(signal_number, signal.SIG_DFL)
    call_after_step(monkeypatch, 1, lambda: signal.raise_signal(signal_number))
    cli("train", "--out", copy.path, "--steps", 200, status=128 + signal_number)
    signal.signal(signal_number, previous_handler)
    assert copy.checkpoints.load("latest").state.step == 151


def test_run_under_nohup_survives_sighup_and_a_closed_stdout(copy):
    command = ["nohup", sys.executable, "train.py", "--out", copy.path, "--steps", "156"]
    process = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE)
    process.stdout.readline()
    process.stdout.close()
    while process.poll() is None:
        process.send_signal(signal.SIGHUP)
        time.sleep(0.05)
    assert process.returncode == 0 and copy.checkpoints.load("latest").state.step == 156


def test_deleted_records_save_a_checkpoint(cli, records, tmp_path, monkeypatch):
    source, run = shutil.copytree(records.directory, tmp_path / "records"), tmp_path / "run"
    call_after_step(monkeypatch, 2, lambda: shutil.rmtree(source))
    flags = ("--steps", 500, "--set", "validations=1", "--set", "freeze=backbone")
    message = cli("train", "--data", source, "--out", run, *TINY_RUN, *flags, status=1).err
    assert str(source) in message and RunDirectory(run).checkpoints.load("latest").state.step >= 2
