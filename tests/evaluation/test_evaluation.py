import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import deeplab
from deeplab.checkpoints.run_directory import RunDirectory
from deeplab.datasets.synthetic import write_shapes
from deeplab.evaluation.metrics import ConfusionMatrix, compute_confusion_matrix
from deeplab.evaluation.report import ExampleCollector, render_report
from deeplab.evaluation.scoring import ScoredBatch
from tests.support import start_process, wait_for_exit


def accumulate_confusion(labels, masks, class_names="abcd"):
    confusion = ConfusionMatrix([*class_names])
    for image_labels, mask in zip(labels, masks, strict=True):
        confusion.update(compute_confusion_matrix(image_labels, mask, 4))
    return confusion


def test_metrics_match_their_definitions_on_pixel_sets():
    random = np.random.default_rng(0)
    labels = random.choice(np.uint8([0, 0, 1, 255]), (9, 5, 6))
    is_correct = random.random(labels.shape) < 0.5
    masks = np.where(is_correct, labels % 255, random.integers(0, 3, labels.shape))
    result = accumulate_confusion(labels, masks).compute_metrics("val")
    labels, masks = labels[labels != 255], masks[labels != 255]
    iou = [
        ((labels == c) & (masks == c)).sum() / ((labels == c) | (masks == c)).sum()
        for c in range(3)
    ]
    assert [*result.per_class_iou.values()] == [*iou, None]
    assert result.miou == pytest.approx(np.mean(iou))
    assert result.pixel_accuracy == pytest.approx((labels == masks).mean())
    accuracies = [(masks[labels == c] == c).mean() for c in (0, 1)]
    assert result.mean_accuracy == pytest.approx(np.mean(accuracies))
    assert result.frequency_weighted_iou == pytest.approx(np.array(iou)[labels].mean())


def test_bootstrap_interval_matches_the_binomial_one():
    labels = np.tile(np.uint8([[[0, 1]]]), (400, 1, 1))
    masks = np.concatenate([labels[:200], 1 - labels[200:]])
    expected = [p / (2 - p) for p in (0.5 - 1.96 * 0.025, 0.5 + 1.96 * 0.025)]
    assert accumulate_confusion(labels, masks).bootstrap_miou() == pytest.approx(
        expected, abs=0.006
    )


def test_report_escapes_names_and_lists_the_worst_images_first(records):
    labels = np.zeros((12, 4, 12), np.uint8)
    masks = np.tril(np.ones((12, 12), np.uint8))[:, None].repeat(4, 1)
    dataset = SimpleNamespace(encoding=records.encoding, read_name=lambda *_: "<b>x")
    collector = ExampleCollector(dataset, "val")
    batch = ScoredBatch(range(12), np.stack([labels] * 3, 3), labels, masks, None)
    for position in range(12):
        collector.update(batch, position, compute_confusion_matrix(labels[0], masks[position], 4))
    confusion = accumulate_confusion(labels, masks, ["<script>", *"bcd"])
    page = render_report("<i>", confusion.compute_metrics("val"), confusion.matrix, collector, [])
    assert not any(raw in page for raw in ("<script>", "<b>", "<i>", 'src="http'))
    assert page.index("100.0% of") < page.index("25.0% of") and "16.7% of" not in page


def test_eval_with_tiles_and_tta_matches_predict(run, tmp_path):
    source = write_shapes(tmp_path / "large", {"val": 2}, (200, 150), seed=1)
    options = {"scales": (1, 1.25), "flip": True, "tile": 128, "output_stride": 8}
    result, model = deeplab.evaluate(run, source, **options), deeplab.load(run, **options)
    labels = [np.asarray(Image.open(path)) for path in sorted(source.glob("masks/val/*"))]
    masks = [model.segment(path) for path in sorted(source.glob("images/val/*"))]
    expected = accumulate_confusion(labels, masks).compute_metrics("val").miou
    assert result.miou == pytest.approx(expected, abs=0.01)


def test_two_replicas_score_mixed_sizes_like_one(run, tmp_path):
    for index, size in enumerate([(64, 48), (70, 41), (33, 90)]):
        write_shapes(tmp_path / "data" / str(index), {"val": index + 1}, size, seed=index + 1)
    deeplab.evaluate(run, tmp_path / "data", json_file=tmp_path / "one.json")
    flags = ("--data", tmp_path / "data", "--json", tmp_path / "two.json", "--devices", "cpu,cpu")
    assert "on 6 val images" in wait_for_exit(start_process("eval.py", run, *flags))
    assert (tmp_path / "two.json").read_text() == (tmp_path / "one.json").read_text()


def test_unsplit_data_is_scored_on_unseen_images(cli, run, shapes, tmp_path):
    for kind in ("images", "masks"):
        shutil.copytree(shapes / kind / "train", tmp_path / kind)
        for path in (shapes / kind / "val").iterdir():
            shutil.copy(path, tmp_path / kind / f"new{path.name}")
    output = cli("eval", run, "--data", tmp_path).out
    assert "on 7 val images" in output and "60 train, 7 val images" in output


def test_api_writes_a_report_only_on_request(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("*.html"))
    deeplab.evaluate(copy)
    assert not [*tmp_path.rglob("*.html")]
    deeplab.evaluate(copy, report=True)
    assert [*tmp_path.rglob("*.html")] == [copy / "report-val.html"]


@pytest.mark.parametrize("flag", ["--json", "--report"])
def test_eval_replaces_only_its_own_output_or_an_empty_file(cli, run, tmp_path, flag):
    (tmp_path / "output").touch()
    for _ in range(2):
        cli("eval", run, flag, tmp_path / "output")
    for path in (RunDirectory(run).metadata_file, RunDirectory(run).checkpoints.best):
        expected = path.read_bytes()
        assert str(path) in cli("eval", run, flag, path, status=2).err
        assert path.read_bytes() == expected
