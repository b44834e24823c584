import os
import signal
import time

import numpy as np
import pytest

from deeplab.checkpoints.run_directory import RunDirectory
from tests.support import (
    SMALL_MODEL,
    create_cluster_configs,
    read_metrics,
    start_process,
    wait_for_exit,
)

SETTINGS = ("batch_norm=sync", "precision=float32", "optimizer=sgd", "warmup=0", "validations=1")


def create_command(shapes, output_directory, steps=1):
    flags = [flag for setting in SETTINGS for flag in ("--set", setting)]
    flags += ["--crop-size", 49, "--batch-size", 8, "--steps", steps, "--set", "log_every=5"]
    return ("train.py", "--data", shapes, "--out", output_directory, *SMALL_MODEL, *flags)


def start_workers(command):
    return [start_process(*command, TF_CONFIG=config) for config in create_cluster_configs(2)]


def wait_for_step(run_path, workers, step):
    while not any(row["step"] >= step for row in RunDirectory(run_path).read_metrics()):
        assert all(worker.poll() is None for worker in workers), wait_for_exit(workers[0])
        time.sleep(0.1)


@pytest.fixture(scope="module")
def single_replica_run(cli, shapes, tmp_path_factory):
    cli("train", *create_command(shapes, path := tmp_path_factory.mktemp("single"))[1:])
    return path


def assert_same_update(run_path, expected_path):
    actual, expected = (
        RunDirectory(path).checkpoints.load("latest").arrays for path in (run_path, expected_path)
    )
    slots = [name for name in expected if "Momentum" in name]
    assert max(np.abs(actual[k] - expected[k]).max() for k in expected.keys() - slots) < 1e-4
    # After one step the momentum is the gradient, which is the more sensitive test.
    a, b = (np.concatenate([arrays[k].ravel() for k in slots]) for arrays in (actual, expected))
    assert np.linalg.norm(a - b) < 1e-2 * np.linalg.norm(b)
    (row,), (expected_row,) = read_metrics(run_path), read_metrics(expected_path)
    assert row["loss"] == pytest.approx(expected_row["loss"], 1e-4)
    assert row["val_miou"] == pytest.approx(expected_row["val_miou"], abs=1e-3)


def test_two_devices_match_one(shapes, single_replica_run, tmp_path):
    output = wait_for_exit(start_process(*create_command(shapes, tmp_path), "--devices", "cpu,cpu"))
    assert "2 replicas" in output
    assert_same_update(tmp_path, single_replica_run)


def test_two_workers_follow_the_chiefs_plan_and_match_one(shapes, single_replica_run, tmp_path):
    configs, command = create_cluster_configs(2), create_command(shapes, tmp_path)
    # On its own, the second worker would plan another crop size and length.
    other_command = [{49: 33, 1: 3}.get(argument, argument) for argument in command]
    workers = [
        start_process(*c, TF_CONFIG=t)
        for c, t in zip((command, other_command), configs, strict=True)
    ]
    for worker in workers:
        wait_for_exit(worker)
    assert_same_update(tmp_path, single_replica_run)


def test_thread_count_is_level_and_sigterm_to_one_worker_stops_all(shapes, tmp_path):
    workers, thread_counts = start_workers(create_command(shapes, tmp_path, 5000)), []
    try:
        for step in (5, 15):
            wait_for_step(tmp_path, workers, step)
            thread_counts.append(len(os.listdir(f"/proc/{workers[0].pid}/task")))
    finally:
        workers[1].terminate()
    for worker in workers:
        assert "Saved at step" in wait_for_exit(worker, 128 + signal.SIGTERM)
    assert thread_counts[1] - thread_counts[0] < 100  # a thread for each collective adds 1,500


def test_chief_saves_and_exits_with_status_1_when_a_worker_is_killed(shapes, tmp_path):
    chief, other = workers = start_workers(create_command(shapes, tmp_path, 5000))
    try:
        wait_for_step(tmp_path, workers, 1)
    finally:
        other.kill()
    wait_for_exit(other, -signal.SIGKILL)
    assert "Restart all workers" in wait_for_exit(chief, 1)
    assert RunDirectory(tmp_path).checkpoints.load("latest").state.step >= 1
