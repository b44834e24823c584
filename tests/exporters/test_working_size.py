"""The newer backbones and a working size, through training, evaluation and export."""

import numpy as np
import onnxruntime
import pytest

import deeplab
from deeplab.datasets.synthetic import write_shapes
from tests.support import compute_relative_error, create_random_image, read_metrics


@pytest.mark.parametrize(
    ("backbone", "resize"), [("convnext_tiny", "0.4"), ("mobilenet_v3_large", "128px")]
)
def test_export_applies_the_working_size_itself(cli, tmp_path, backbone, resize):
    source = write_shapes(tmp_path / "data", {"train": 4, "val": 1}, (200, 150))
    flags = ("--backbone", backbone, "--weights", "none", "--resize", resize, "--crop-size", 48)
    flags += (
        "--steps",
        2,
        "--batch-size",
        4,
        "--set",
        "validations=1",
        "--set",
        "precision=float32",
    )
    cli("train", "--data", source, "--out", run := tmp_path / "run", *flags)
    figures = deeplab.export(run, "onnx", tmp_path / "model.onnx")
    assert figures["export_miou"] == pytest.approx(
        read_metrics(run)[-1]["val_labeled_miou"], abs=0.02
    )
    model, session = deeplab.load(run), onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for size in ((1, 1), (37, 411), (301, 203)):
        image = create_random_image(0, *size)
        masks, logits = session.run(None, {"pixels": image[None]})
        assert masks.shape == (1, *size) and (masks == np.argmax(logits, 3)).all()
        assert compute_relative_error(logits[0], model.forward(image)[1]) < 1e-3
