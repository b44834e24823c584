"""Files from every released format version must keep opening. Never regenerate these samples."""

import json
import random
import shutil

import numpy as np
import pytest

import deeplab
from deeplab.checkpoints.run_directory import RunDirectory
from deeplab.commands.train import load_request
from deeplab.datasets.record_dataset import RecordDataset
from deeplab.model.weights import collect_variable_specs
from deeplab.schemas import FORMAT_VERSION
from tests.mutation import mutate_file
from tests.support import ROOT, create_block_mask

SAMPLES = ROOT / "tests/formats"
VERSIONS = range(1, FORMAT_VERSION + 1)


@pytest.mark.parametrize("version", VERSIONS)
def test_records_open(version):
    dataset = RecordDataset(SAMPLES / f"v{version}/records")
    dataset.verify_split("train", "")
    metadata = RunDirectory(SAMPLES / f"v{version}/run").read_metadata()
    assert dataset.metadata.class_names == ["a", "b", "c"]
    assert metadata.train_digests == {*dataset.indexes["train"]["digest"].tolist()}
    assert metadata.data_digest == (dataset.digest if version > 1 else None)
    assert (dataset.read_sample("val", 0).labels == create_block_mask(1, 3, 32, 32)).all()


@pytest.mark.parametrize("version", VERSIONS)
def test_run_opens(version):
    """The sample's checkpoint has only one variable. shapes.json lists them all."""
    run = RunDirectory(SAMPLES / f"v{version}/run")
    specs = collect_variable_specs(run.read_metadata().architecture)
    expected_shapes = json.loads((SAMPLES / f"v{1 if version < 3 else 3}/shapes.json").read_text())
    assert {name: list(spec.shape) for name, spec in specs.items()} == expected_shapes
    assert run.read_config().steps == run.read_metrics()[-1]["step"] == 2
    arrays, state = run.checkpoints.load("latest")
    assert (state.step, state.seconds, state.best_miou) == (2, 1.5, 0.25)
    assert (arrays["DeepLab_v3/logits/biases"] == np.arange(3)).all()


@pytest.mark.parametrize("version", [1, 2])
def test_earlier_runs_keep_the_papers_network(version):
    config = RunDirectory(SAMPLES / f"v{version}/run").read_config()
    assert (config.stages, config.head, config.pool_size, config.resize) == (4, "standard", 0, 1)


def test_version_1_run_without_crops_per_image_used_one():
    run = RunDirectory(SAMPLES / "v1/run")
    assert "crops_per_image" not in run.config_file.read_text()
    assert run.read_config().crops_per_image == 1
    assert load_request(run.config_file, {}).crops_per_image == 1


def test_version_1_run_resumes(cli, run, tmp_path):
    copy = RunDirectory(shutil.copytree(run, tmp_path / "run"))
    content = json.loads(copy.metadata_file.read_text())
    del content["inherited"]
    content |= {"format_version": 1, "data_digest": "a hash of encoded bytes"}
    copy.metadata_file.write_text(json.dumps(content))
    assert "other data" in cli("train", "--out", copy.path, "--ignore", 3, status=2).err
    assert "Resuming" in cli("train", "--out", copy.path, "--steps", 151).out
    assert copy.read_metadata() == RunDirectory(run).read_metadata()


def test_later_version_asks_for_an_upgrade(tmp_path):
    path = shutil.copytree(SAMPLES / "v1/run", tmp_path / "run") / "run.json"
    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 99'))
    with pytest.raises(deeplab.InputError, match="Upgrade"):
        deeplab.load(path.parent)


@pytest.mark.parametrize(
    "name", ["run.json", "metrics.jsonl", "records.txt", "checkpoints/latest.safetensors"]
)
def test_mutated_run_file_opens_or_raises_input_error(tmp_path, name):
    run, success_count = RunDirectory(shutil.copytree(SAMPLES / "v2/run", tmp_path / "run")), 0
    for seed in range(150):
        shutil.copy(SAMPLES / "v2/run" / name, run.path / name)
        mutate_file(run.path / name, random.Random(seed))
        try:
            run.read_config(), run.read_metrics(), run.read_records_path().exists()
            run.read_metadata().model_dump_json(), run.checkpoints.load("latest")
            success_count += 1
        except deeplab.InputError as error:
            assert name in str(error)
    # A corrupt log or records path must never block a run.
    assert (success_count == 150) == (name in ("metrics.jsonl", "records.txt"))
