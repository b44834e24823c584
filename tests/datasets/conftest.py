import pytest

from deeplab.datasets.record_dataset import RecordDataset


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


@pytest.fixture
def prepare(cli, source, tmp_path):
    """Prepare `source`. The result has each sample's image and labels by name."""

    def run_prepare(*flags, status=0):
        result = cli("prepare", source, "--out", tmp_path / "out", *flags, status=status)
        if status:
            assert not (tmp_path / "out" / "dataset.json").exists()
            return result.err
        dataset = RecordDataset(tmp_path / "out")
        splits = {
            split: [dataset.read_sample(split, index) for index in range(len(rows))]
            for split, rows in dataset.indexes.items()
        }
        samples = [sample for members in splits.values() for sample in members]
        result.splits = {split: [sample.name for sample in splits[split]] for split in splits}
        result.images = {sample.name: sample.image for sample in samples}
        result.labels = {sample.name: sample.labels for sample in samples}
        result.classes, result.dataset = dataset.metadata.class_names, dataset
        return result

    return run_prepare
