import gc
import json
import shutil
import time

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import deeplab
from deeplab.checkpoints.run_directory import RunDirectory
from deeplab.datasets.synthetic import write_shapes
from deeplab.evaluation.evaluator import Evaluator
from deeplab.evaluation.scoring import ScoredBatch
from deeplab.execution.step import Step
from deeplab.tf_compat import disable_autograph, tf
from deeplab.training import setup
from tests.support import SMALL_MODEL, read_metrics, start_process, wait_for_exit
from tests.training.support import TINY_RUN


def mock_validations(monkeypatch, matrices):
    """Make successive validations return these confusion matrices."""
    batches = (ScoredBatch([], [], [], [], np.float64([matrix])) for matrix in matrices)
    monkeypatch.setattr(Evaluator, "score_batches", lambda _: [next(batches)])


def test_model_learns_and_eval_agrees_with_the_log(run, tmp_path):
    rows = read_metrics(run)
    assert rows[-1]["step"] == 150 and {"loss", "images_per_s", "val_miou"} <= rows[-1].keys()
    output = wait_for_exit(start_process("eval.py", run, "--json", tmp_path / "s.json"))
    result = json.loads((tmp_path / "s.json").read_text())
    assert result["miou"] == pytest.approx(max(row.get("val_miou", 0) for row in rows), abs=1e-4)
    assert result["miou"] > 0.55 and result["images"] == 7
    assert "triangle" in output and "WARNING" not in output and "oneDNN" not in output
    tags = EventAccumulator(str(run / "tensorboard")).Reload().Tags()["tensors"]
    assert {"loss", "val_miou", "image, label, prediction/0"} <= {*tags}


def test_stored_config_repeats_the_run(cli, shapes, tmp_path):
    cli("train", "--data", shapes, "--out", tmp_path / "a", *TINY_RUN, "--steps", 3)
    deeplab.train(tmp_path / "a/config.yaml", out=tmp_path / "b")
    expected, actual = (RunDirectory(tmp_path / n).checkpoints.load("latest").arrays for n in "ab")
    assert all((actual[name] == value).all() for name, value in expected.items())


def test_mirrored_classes_are_never_flipped(cli, shapes, tmp_path):
    (tmp_path / "classes.txt").write_text("background\nleft_lung\nright_lung\nheart\n")
    flags = ("--classes", tmp_path / "classes.txt", "--minutes", 0.01, "--resize", "auto")
    output = cli("train", "--data", shapes, "--out", tmp_path / "run", *TINY_RUN, *flags).out
    assert "flip=False: the side matters for left_lung and right_lung" in output
    config = RunDirectory(tmp_path / "run").read_config()
    assert config.gflops > 1 and config.length == pytest.approx(0.45)
    assert not deeplab.load(tmp_path / "run", flip=True).options.flip


def test_early_stopping_and_the_one_class_warning(cli, shapes, tmp_path, monkeypatch):
    mock_validations(monkeypatch, [[[9, 0, 0, 0]] * 4] * 3)
    flags = ("--steps", 20, "--set", "validations=20", "--set", "patience=2")
    output = cli("train", "--data", shapes, "--out", tmp_path, *TINY_RUN, *flags).out
    assert "predicts one class, 'background'" in output and read_metrics(tmp_path)[-1]["step"] == 3


def test_best_checkpoint_is_chosen_over_a_fixed_set_of_classes(cli, shapes, tmp_path, monkeypatch):
    # The second model is far better, but predicts one pixel of a class that val lacks.
    first = np.pad([[90, 10], [10, 90]], (0, 2))
    second = np.pad([[100, 0, 0], [0, 99, 1], [0, 0, 0]], (0, 1))
    mock_validations(monkeypatch, [first, second])
    flags = ("--steps", 2, "--set", "validations=2")
    cli("train", "--data", shapes, "--out", tmp_path, *TINY_RUN, *flags)
    rows = read_metrics(tmp_path)
    assert rows[0]["val_miou"] > rows[1]["val_miou"] and rows[1]["val_labeled_miou"] == 0.995
    assert RunDirectory(tmp_path).checkpoints.load("best").state.step == 2


def test_batch_of_one_keeps_usable_statistics(cli, shapes, tmp_path):
    flags = ("--steps", 6, "--batch-size", 1, "--crop-size", 65)
    cli("train", "--data", shapes, "--out", tmp_path, *SMALL_MODEL, *flags)
    arrays = RunDirectory(tmp_path).checkpoints.load("latest").arrays
    assert min(np.median(v) for name, v in arrays.items() if "moving_variance" in name) > 1e-3


def test_training_works_without_onednn(shapes, tmp_path):
    command = ("train.py", "--data", shapes, "--out", tmp_path, *TINY_RUN, "--steps", 2)
    assert "float32" in wait_for_exit(start_process(*command, TF_ENABLE_ONEDNN_OPTS="0"))


def test_batch_of_one_never_uses_onednns_reference_convolution(tmp_path):
    source = write_shapes(tmp_path / "data", {"train": 4, "val": 1}, (64, 48))
    flags = (*SMALL_MODEL, "--crop-size", 33, "--batch-size", 1, "--steps", 1)
    flags += ("--data", source, "--out", tmp_path / "run", "--set", "precision=float32")
    environment = {"ONEDNN_VERBOSE": "1", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    script = f"""import os, deeplab.cli
os.environ.pop("TF_ENABLE_ONEDNN_OPTS", None)
deeplab.cli.main({["train", *map(str, flags)]})
deeplab.evaluate("{tmp_path}/run")
deeplab.export("{tmp_path}/run", "savedmodel", "{tmp_path}/model")"""
    lines = wait_for_exit(start_process("-c", script, **environment)).splitlines()
    kernels = {line.split(",")[6] for line in lines if ",exec,cpu,convolution," in line}
    assert kernels and "ref:any" not in kernels


def test_out_of_memory_advice_works(cli, shapes, tmp_path, monkeypatch):
    def exhaust_memory(*_):
        raise tf.errors.ResourceExhaustedError(None, None, "OOM")

    command = ("train", "--data", shapes, "--out", tmp_path, *TINY_RUN, "--steps", 1)
    with monkeypatch.context() as patch:
        patch.setattr(Step, "train", exhaust_memory)
        assert "--set accumulate=2" in cli(*command, status=1).err
    cli(*command, "--set", "accumulate=2")


def test_slow_input_is_reported_once(cli, shapes, tmp_path, monkeypatch):
    create_dataset = setup.create_train_dataset

    @disable_autograph
    def delay_batch(*batch):
        with tf.control_dependencies(
            tf.numpy_function(lambda: time.sleep(0.4) or 0, [], [tf.int64])
        ):
            return tuple(map(tf.identity, batch))

    monkeypatch.setattr(
        setup, "create_train_dataset", lambda *a: create_dataset(*a).map(delay_batch)
    )
    flags = ("--steps", 10, "--set", "log_every=1", "--set", "freeze=backbone")
    flags += ("--set", "validations=1")
    output = cli("train", "--data", shapes, "--out", tmp_path, *TINY_RUN, *flags).out
    assert output.count("waits for input") == 1


def test_fine_tuned_run_inherits_its_parents_training_images(cli, run, shapes, tmp_path):
    source = write_shapes(tmp_path / "data", {"train": 4, "val": 1}, (64, 48), seed=5)
    flags = ("--weights", run, "--steps", 1, "--crop-size", 33)
    cli("train", "--data", source, "--out", tmp_path / "run", *flags)
    output = cli("eval", tmp_path / "run", "--data", shapes, "--split", "train").out
    assert "trained on 60 of these 60 images" in output


def test_train_and_evaluate_release_their_graphs_and_variables(run, tmp_path):
    def count_objects():
        gc.collect()
        return sum(isinstance(item, tf.Variable | tf.Operation) for item in gc.get_objects())

    baseline = count_objects()
    deeplab.train(out=shutil.copytree(run, tmp_path / "copy"), steps=151)
    deeplab.evaluate(run)
    assert count_objects() - baseline < 100  # the step's graph has thousands
