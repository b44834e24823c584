import json
import shutil
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

import deeplab
from deeplab.checkpoints.run_directory import RunDirectory
from deeplab.exporters import FORMATS, verification
from deeplab.inference import network
from deeplab.inference.backends import select_onnx_providers
from deeplab.tf_compat import tf
from tests.support import create_random_image, read_metrics, start_process, wait_for_exit


@pytest.fixture(scope="module")
def export(cli, run, tmp_path_factory):
    paths = {}

    def export_once(flags):
        if flags not in paths:
            path = tmp_path_factory.mktemp("export") / "model"
            assert "agreement" in cli("export", run, "--out", path, "--format", *flags.split()).out
            paths[flags] = path
        return paths[flags]

    return export_once


@pytest.mark.parametrize("flags", ["savedmodel", "tflite", "onnx --int8", "tflite --int8"])
def test_export_scores_like_the_run(export, run, shapes, flags):
    path, expected = export(flags), max(row.get("val_miou", 0) for row in read_metrics(run))
    assert deeplab.evaluate(path, shapes).miou == pytest.approx(expected, abs=0.015)
    model = deeplab.load(path)
    assert model.classes == ["background", "disc", "square", "triangle"]
    for size in ((1, 1), (37, 91)):
        assert model.segment(create_random_image(0, *size)).shape == size
    # Wider than any calibration image.
    wide = np.hstack([model.read_image(path) for path in sorted(shapes.glob("images/val/*"))])
    assert (model.segment(wide) == deeplab.load(run).segment(wide)).mean() > 0.95


def test_savedmodel_serves_encoded_images(export, shapes):
    path, module = shapes / "images/val/0000.jpg", tf.saved_model.load(export("savedmodel"))
    outputs = module.signatures["serving_bytes"](image_bytes=tf.constant([path.read_bytes()]))
    assert (outputs["classes"][0].numpy() == deeplab.load(export("savedmodel")).segment(path)).all()


def test_onnx_contract(export):
    session = onnxruntime.InferenceSession(export("onnx"))
    images = np.stack([create_random_image(seed, 37, 50) for seed in (0, 1)])
    masks, logits = session.run(None, {"pixels": images})
    assert [node.shape for node in session.get_inputs()] == [["batch", "height", "width", 3]]
    assert logits.shape == (2, 37, 50, 4)
    assert (masks[1] == deeplab.load(export("onnx")).segment(images[1])).all()
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"])[1] == "disc"


def get_quantized_kernels(path):
    arrays = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    return [array for array in arrays if array.ndim == 4 and array.itemsize == 1]


def test_int8_onnx_cannot_saturate(export):
    """Without VNNI, two uint8 x int8 products must fit in int16."""
    kernels = get_quantized_kernels(export("onnx --int8"))
    assert len(kernels) > 20
    assert all(k.dtype == np.uint8 or 2 * 255 * abs(k.astype(int)).max() < 2**15 for k in kernels)


@pytest.mark.parametrize(("failure_count", "dtype"), [(1, "uint8"), (2, "int8")])
def test_int8_onnx_falls_back(run, tmp_path, monkeypatch, failure_count, dtype):
    accepts, results = verification.Tolerance.accepts, iter([False] * failure_count + [True])
    monkeypatch.setattr(verification.Tolerance, "accepts", lambda *a: next(results) and accepts(*a))
    deeplab.export(run, "onnx", tmp_path / "m.onnx", int8=True)
    assert {k.dtype.name for k in get_quantized_kernels(tmp_path / "m.onnx")} == {dtype}


def test_onnx_uses_cuda_where_it_is_installed():
    available = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    (name, options), _ = select_onnx_providers(available, "gpu:1,2")
    assert (name, options["device_id"]) == (available[0], "1")
    assert select_onnx_providers(available, "cpu") == available[1:]
    assert select_onnx_providers(available[1:], None) == available[1:]


def test_onnx_prediction_does_not_import_tensorflow(export, shapes, tmp_path):
    arguments = ("predict", export("onnx"), shapes / "images/val/0000.jpg", "--out", tmp_path)
    output = wait_for_exit(start_process("-X", "importtime", "-m", "deeplab", *arguments))
    assert "tensorflow" not in output and Image.open(tmp_path / "0000.png").size == (112, 97)


def test_verification_detects_a_wrong_fold(cli, run, tmp_path, monkeypatch):
    fold = network.fold_batch_norm

    def fold_without_means(weights, specs):
        return fold({k: v * (specs[k].kind != "mean") for k, v in weights.items()}, specs)

    monkeypatch.setattr(network, "fold_batch_norm", fold_without_means)
    result = cli("export", run, "--format", "savedmodel", "--out", tmp_path / "m", status=1)
    assert "disagrees" in result.err and not [*tmp_path.iterdir()]


def test_float_export_works_without_the_data_and_replaces_its_own_file(cli, export, run, tmp_path):
    copy = RunDirectory(shutil.copytree(run, tmp_path / "run"))
    copy.write_settings(
        copy.read_config().model_copy(update={"data": "/gone"}), copy.read_metadata()
    )
    copy.records_file.write_text("/gone")
    command = (
        "export",
        copy.path,
        "--format",
        "onnx",
        "--out",
        shutil.copy(export("onnx"), tmp_path),
    )
    assert "--data" in cli(*command, "--int8", status=2).err
    assert "generated images" in cli(*command).out


def test_missing_extra_error_has_the_install_command(cli, run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    result = cli("export", run, "--format", "tflite", "--out", tmp_path / "m", status=2)
    assert 'pip install ".[tflite]"' in result.err


@pytest.mark.parametrize("name", FORMATS)
def test_export_replaces_no_other_file(cli, run, name):
    for path in (run, run / "checkpoints/best.safetensors"):
        assert str(path) in cli("export", run, "--format", name, "--out", path, status=2).err
    assert RunDirectory(run).checkpoints.load("best").state.best_miou > 0.5


def test_savedmodel_with_a_users_file_is_not_replaced(cli, export, run, tmp_path):
    path = shutil.copytree(export("savedmodel"), tmp_path / "model")
    (path / "assets.extra/notes.txt").write_text("mine")
    command = ("export", run, "--format", "savedmodel", "--out", path)
    assert "notes.txt" in cli(*command, status=2).err
    (path / "assets.extra/notes.txt").unlink()
    cli(*command)


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        *(("onnx", "model"), ("tflite", "model"), ("savedmodel", "model/saved_model.pb")),
        ("savedmodel", "model/assets.extra/deeplab.json"),
    ],
)
def test_truncated_export_is_an_input_error(export, tmp_path, flags, name):
    export(flags).copy_into(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:200])
    with pytest.raises(deeplab.InputError, match=str(tmp_path)):
        deeplab.load(tmp_path / "model")
