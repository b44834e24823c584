import contextlib
import importlib
import io
import os
from types import SimpleNamespace

import pytest

from deeplab.cli import main
from tests.support import SMALL_MODEL

# The tests run on the CPU, also on a machine with a GPU. TensorFlow reads this on import.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["TF_XLA_FLAGS"] = "--tf_xla_persistent_cache_directory="  # not the user's cache
importlib.import_module("deeplab.tf_compat")  # before a test module imports TensorFlow directly


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("KERAS_HOME", str(tmp_path_factory.mktemp("keras")))
        patch.setenv("HF_HUB_OFFLINE", "1")
        yield


@pytest.fixture(scope="session")
def cli():
    """Run the real command in this process, and check its exit status."""

    def run_command(*arguments, status=0):
        stdout, stderr, actual_status = io.StringIO(), io.StringIO(), 0
        with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
            try:
                main([str(argument) for argument in arguments])
            except SystemExit as stop:
                actual_status = stop.code
        assert actual_status == status, stdout.getvalue() + stderr.getvalue()
        return SimpleNamespace(out=stdout.getvalue(), err=stderr.getvalue())

    return run_command


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    from deeplab.datasets.synthetic import write_shapes

    return write_shapes(tmp_path_factory.mktemp("shapes"), {"train": 60, "val": 7}, (112, 97))


@pytest.fixture(scope="session")
def records(cli, shapes, tmp_path_factory):
    from deeplab.datasets.record_dataset import RecordDataset

    directory = tmp_path_factory.mktemp("records")
    cli("prepare", shapes, "--out", directory)
    return RecordDataset(directory)


@pytest.fixture(scope="session")
def run(cli, shapes, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    flags = ("--steps", 150, "--crop-size", 81, "--batch-size", 4, "--set", "validations=2")
    cli("train", "--data", shapes, "--out", directory, *SMALL_MODEL, *flags)
    return directory
