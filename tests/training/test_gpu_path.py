"""The graph that a GPU runs, checked on the CPU with XLA's CPU backend and logical devices."""

import collections

import numpy as np
import pytest
from tensorflow.python.framework import kernels

from deeplab.execution import devices, distributed
from deeplab.execution.step import Step
from deeplab.tf_compat import tf
from deeplab.training import setup
from tests.support import read_metrics, start_process, wait_for_exit
from tests.training.support import TINY_RUN, StepHarness

# Training from random weights amplifies rounding errors, and so does Adam. Low rates limit that.
CASES = {
    "adam": {"optimizer": "adam", "learning_rate": 1e-6},
    "sgd": {"learning_rate": 1e-4},
    "accumulation": {"learning_rate": 1e-4, "accumulate": 2},
    "float16": {"learning_rate": 1e-4, "precision": "float16", "freeze": "backbone"},
}


def check_compiled_update(**settings):
    results = []
    for as_gpu in (False, True):
        harness = StepHarness(as_gpu, **settings)
        harness.branch.schedule.assign([0, 0.1])
        initial = harness.copy_arrays()
        if "precision" in settings:
            harness.branch.variables["loss_scale"].assign(2.0**40)
            harness.train()
            harness.branch.variables["loss_scale"].assign(256.0)
        results.append(harness.train(10))
        assert harness.branch.is_compiled == as_gpu
    names = harness.branch.objective.trained_names
    start, expected, actual = (
        np.concatenate([arrays[name].ravel() for name in names]) for arrays in (initial, *results)
    )
    error = np.linalg.norm(actual - expected)
    # The second bound is on the change of the weights, which a missing update would fail.
    assert error < 1e-4 * np.linalg.norm(expected)
    assert error < 0.1 * np.linalg.norm(expected - start)
    for name in (name for name in results[0] if "moving_variance" in name):
        np.testing.assert_allclose(results[1][name], results[0][name], rtol=0.05)


@pytest.mark.parametrize("case", CASES)
def test_compiled_update_matches_the_plain_one(case):
    check_compiled_update(**CASES[case])


@pytest.mark.slow
@pytest.mark.parametrize("backbone", ["convnext_tiny", "mobilenet_v3_large"])
def test_compiled_update_of_the_other_backbones(backbone):
    check_compiled_update(backbone=backbone, stages=3, head="light", decoder=True, **CASES["sgd"])


def check_two_replicas():
    strategy = distributed.create_cluster("cpu,cpu", None, is_training=True).strategy
    check_compiled_update(strategy=strategy, **CASES["sgd"])
    operations = list_branch_operations(StepHarness(True, strategy=strategy))[0]
    assert sum(map(is_compiled_call, operations)) == 2 * 2


def test_two_replicas_compile_two_clusters_each_and_match_the_plain_update():
    wait_for_exit(start_process("-c", f"import {__name__} as test; test.check_two_replicas()"))


def list_branch_operations(harness):
    """Return the ops of the training branch, of the evaluation branch, and outside both."""
    graph = harness.step.run.get_concrete_function().graph
    (conditional,) = [op for op in graph.get_operations() if op.type == "If"]
    branches = conditional._true_graph, conditional._false_graph
    return [graph.get_operations() for graph in (*branches, graph)]


def is_compiled_call(operation):
    attributes = operation.node_def.attr
    return "_XlaMustCompile" in attributes and attributes["_XlaMustCompile"].b


def test_training_branch_has_few_ops_outside_its_one_xla_cluster():
    operations = list_branch_operations(StepHarness(True, "bfloat16", optimizer="adam"))[0]
    assert sum(map(is_compiled_call, operations)) == 1
    assert sum(op.type != "Placeholder" for op in operations) < 30  # placeholders are arguments


def has_gpu_kernel(operation):
    def matches(constraint):
        dtypes = operation.get_attr(constraint.name)
        dtypes = dtypes if isinstance(dtypes, list) else [dtypes]
        return all(t.as_datatype_enum in constraint.allowed_values.list.type for t in dtypes)

    return any(
        kernel.device_type in ("GPU", "DEFAULT") and all(map(matches, kernel.constraint))
        for kernel in kernels.get_registered_kernels_for_op(operation.type).kernel
    )


@pytest.mark.parametrize(
    ("precision", "settings"),
    [
        ("bfloat16", {"backbone": "resnet_v2_50"}),
        ("float16", {"decoder": True}),
        ("bfloat16", {"backbone": "convnext_tiny", "stages": 3, "head": "light", "resize": 0.5}),
        ("float16", {"backbone": "mobilenet_v3_large", "stages": 3, "pool_size": 33}),
        ("float32", {"optimizer": "adam"}),
    ],
)
def test_every_op_has_a_gpu_kernel(precision, settings):
    harness = StepHarness(True, precision, **settings)
    harness.branch.is_compiled = False  # as with synchronized batch norm, so every op is visible
    training, evaluation, outer = list_branch_operations(harness)
    missing = collections.Counter(
        (op.type, *(t.dtype.name for t in op.inputs))
        for op in training + evaluation + [op for op in outer if op.type.startswith("Iterator")]
        if not has_gpu_kernel(op)
    )
    assert not missing
    (timestamp, _) = [op for op in outer if op.type == "Timestamp"]
    assert not has_gpu_kernel(timestamp)  # so the check can fail


def test_host_reads_tensors_only_at_log_points(cli, shapes, tmp_path, monkeypatch):
    step_count, read_steps, train = 0, set(), Step.train

    def count_step(self, iterators):
        nonlocal step_count
        step_count += 1
        train(self, iterators)

    # Every conversion of a tensor to NumPy or to a Python number goes through this method.
    tensor_type = type(tf.constant(0))
    read = tensor_type._numpy
    monkeypatch.setattr(tensor_type, "_numpy", lambda t: read_steps.add(step_count) or read(t))
    monkeypatch.setattr(Step, "train", count_step)
    flags = ("--steps", 100, "--set", "validations=1", "--set", "freeze=backbone")
    cli("train", "--data", shapes, "--out", tmp_path, *TINY_RUN, *flags)
    logged_steps = {row["step"] for row in read_metrics(tmp_path)}
    assert read_steps - {0} == logged_steps == {1, 20, 40, 60, 80, 100}


def train_as_gpu(gpu_name, *arguments):
    from deeplab.cli import main

    create_cluster = distributed.create_cluster

    def create_gpu_cluster(*arguments, **options):
        cluster = create_cluster(*arguments, **options)
        cluster.gpu_names = [gpu_name]
        return cluster

    distributed.create_cluster, setup.query_gpu_memory = create_gpu_cluster, lambda: 2**34
    main(["train", *arguments])


def test_compiled_step_is_cached_for_each_gpu_model(shapes, tmp_path):
    def list_entries(gpu_name, steps):
        script = f"import sys, {__name__} as test; test.train_as_gpu(*sys.argv[1:])"
        flags = ("--data", shapes, "--out", tmp_path / "run", *TINY_RUN, "--steps", steps)
        flags += ("--set", "freeze=backbone", "--set", "precision=float32")
        environment = {"XDG_CACHE_HOME": str(tmp_path / "a cache"), "TF_XLA_FLAGS": ""}
        output = wait_for_exit(start_process("-c", script, gpu_name, *flags, **environment))
        assert "Compiling" in output
        return {p.name: p.stat().st_mtime_ns for p in tmp_path.glob("a cache/deeplab/xla/*")}

    entries = list_entries("A", 1)
    assert len(entries) == 1 and list_entries("A", 2) == entries
    assert len(list_entries("B", 3)) == 2


def test_unusable_gpu_stops_training_but_not_prediction(cli, run, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "has_visible_nvidia_gpu", lambda: True)
    assert ".[gpu]" in cli("train", "--data", ".", status=2).err
    assert "Finished" in cli("train", "--out", run, "--devices", "cpu").out
    assert ".[gpu]" in cli("predict", run, shapes / "images/val/0000.jpg", "--out", tmp_path).out


@pytest.mark.parametrize(
    ("majors", "expected"), [([9], "bfloat16"), ([9, 7], "float16"), ([6], "float32")]
)
def test_precision_follows_the_oldest_gpu(monkeypatch, majors, expected):
    monkeypatch.setattr(
        tf.config.experimental, "get_device_details", lambda m: {"compute_capability": (m, 0)}
    )
    assert devices.select_precision(majors) == expected
