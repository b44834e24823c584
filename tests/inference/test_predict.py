import gc
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax

import deeplab
from deeplab.datasets.encoding import create_index_encoding
from deeplab.inference.predictor import InferenceOptions, Predictor
from deeplab.inference.sliding_window import predict_sliding_window
from tests.support import create_random_image, read_metrics, save_image


def forward_pointwise(image):
    return image.argmax(2), image / np.float32(50)


@pytest.mark.parametrize("seed", range(12))
def test_tiles_cover_the_image_once_and_preserve_a_pointwise_model(seed):
    height, width, tile = np.random.default_rng(seed).integers((1, 1, 128), (700, 700, 300))
    image, encoding = (
        create_random_image(seed, height, width),
        create_index_encoding([*"abc"], [(0, 0, 0)] * 3),
    )
    model = Predictor(encoding, forward_pointwise, InferenceOptions(flip=bool(seed % 2), tile=tile))
    assert np.abs(model.probabilities(image) - softmax(image / 50, 2)).max() < 1e-3
    blocks = predict_sliding_window((height, width), lambda w: np.float32(image[w]), tile)
    assert sum(block[..., 0].size for _, block in blocks) == height * width


@pytest.mark.parametrize(
    "options",
    [{"tile": 300}, {"scales": (0.5, 1, 1.5)}, {"scales": (2,), "flip": True, "tile": 400}],
)
def test_views_bypass_a_models_longest_side(options):
    def forward(image):
        assert max(image.shape) == 200 or image.shape[:2] == (500, 800)
        return forward_pointwise(image)

    rows, columns = np.indices((500, 800))
    image = np.uint8(np.dstack([rows / 2, columns / 4, 0 * rows + 100]))
    encoding = create_index_encoding([*"abc"], [(0, 0, 0)] * 3)
    model = Predictor(encoding, forward, InferenceOptions(**options), "200px")
    assert np.abs(model.probabilities(image) - softmax(image / 50, 2)).max() < 0.02


def test_large_photo_is_seen_whole_at_the_longest_side():
    rows, columns = np.indices((500, 800))
    image, shapes = np.uint8(np.dstack([rows / 2, columns / 4, 0 * rows + 100])), []
    model = Predictor(
        create_index_encoding([*"abc"], [(0, 0, 0)] * 3),
        lambda view: shapes.append(view.shape) or forward_pointwise(view),
        InferenceOptions(),
        "200px",
    )
    model.max_pixels = 300**2
    assert np.abs(model.probabilities(image) - softmax(image / 50, 2)).max() < 0.02
    assert shapes == [(125, 200, 3)]


def test_differing_tiles_leave_no_seam():
    levels, actual = iter([0, 1] * 99), np.empty((600, 600, 1))

    def predict_constant(window):
        assert max(actual[window].shape) <= 256
        return np.full(actual[window].shape, next(levels), np.float32)

    for window, block in predict_sliding_window((600, 600), predict_constant, 256):
        actual[window] = block
    assert np.ptp(actual) == 1 and max(np.abs(np.diff(actual, axis=a)).max() for a in (0, 1)) < 0.03


def test_masks_give_the_logged_miou(cli, run, shapes, tmp_path):
    cli("predict", run, shapes / "images/val", "--out", tmp_path, "--overlay", "--probabilities")
    paths = sorted(shapes.glob("masks/val/*"))
    labels, masks = (
        np.array([Image.open(d / p.name) for p in paths]) for d in (paths[0].parent, tmp_path)
    )
    iou = [
        ((labels == c) & (masks == c)).sum() / ((labels == c) | (masks == c)).sum()
        for c in range(4)
    ]
    expected = max(row.get("val_miou", 0) for row in read_metrics(run))
    assert np.mean(iou) == pytest.approx(expected, abs=0.005)
    assert Image.open(tmp_path / "0000.png").mode == "P"
    assert Image.open(tmp_path / "0000_overlay.png").size == (112, 97)
    assert (np.load(tmp_path / "0000.npy").argmax(2) == masks[0]).all()


def test_odd_sizes_colliding_stems_a_long_name_and_bad_files(cli, run, tmp_path):
    sizes = {"a/x.png": (1, 1), "b/x.png": (37, 911), "b/X.jpg": (600, 600), "b/y.png": (5, 4)}
    sizes |= {"b/y_overlay.png": (6, 4), f"b/{'n' * 240}.png": (7, 4)}
    for name, size in sizes.items():
        save_image(tmp_path / "in" / name, create_random_image(0, *size))
    (tmp_path / "in/a/text.jpg").write_text("text")
    os.mkfifo(tmp_path / "in/a/fifo.jpg")
    command = ("predict", run, tmp_path / "in", "--out", tmp_path / "out", "--overlay")
    message = cli(*command, status=2).err
    assert "text.jpg" in message and "fifo.jpg" in message
    actual = [Image.open(path).size[::-1] for path in (tmp_path / "out").iterdir()]
    assert sorted(actual) == sorted([*sizes.values()] * 2)


@pytest.mark.parametrize("name", ["0000.png", "0000_overlay.png", "0000.npy"])
def test_predict_replaces_only_its_own_outputs(cli, run, shapes, tmp_path, name):
    image = shapes / "images/val/0000.jpg"
    command = ("predict", run, image, "--out", tmp_path, "--overlay", "--probabilities")
    cli(*command), cli(*command)
    if name.endswith(".npy"):
        np.save(tmp_path / name, np.load(tmp_path / name))
    else:
        save_image(tmp_path / name, create_random_image(0))
    expected = (tmp_path / name).read_bytes()
    assert name in cli(*command, status=2).err and (tmp_path / name).read_bytes() == expected


def test_api_applies_options_to_the_files_that_it_writes(run, shapes, tmp_path):
    path = shapes / "images/val/0000.jpg"
    deeplab.predict(run, str(path), tmp_path, flip=True, probabilities=True)
    model, image = deeplab.load(run), np.asarray(Image.open(path))
    plain, mirrored = model.probabilities(image), model.probabilities(image[:, ::-1])[:, ::-1]
    assert np.abs(plain - mirrored).max() > 0.05
    np.testing.assert_allclose(np.load(tmp_path / "0000.npy"), (plain + mirrored) / 2, atol=1e-5)


def test_dropped_model_frees_its_memory(run):
    def measure_megabytes(load_count):
        for _ in range(load_count):
            deeplab.load(run).segment(create_random_image(0))
            gc.collect()
        page_count = int(Path("/proc/self/statm").read_text().split()[1])
        return page_count * os.sysconf("SC_PAGESIZE") / 1e6

    baseline = measure_megabytes(2)
    assert measure_megabytes(8) - baseline < 200  # each holds several copies of its weights


def test_segment_takes_paths_images_and_arrays(run, shapes, tmp_path):
    model = deeplab.load(shutil.copytree(run, tmp_path / "moved"))
    path = shapes / "images/val/0000.jpg"
    expected, array, exif = model.segment(path), np.array(Image.open(path)), Image.Exif()
    exif[274] = 6
    rotated = save_image(tmp_path / "rotated.png", np.rot90(array), exif=exif)
    for image in (str(path), Image.open(path), array, rotated, Image.open(rotated)):
        assert (model.segment(image) == expected).all()
    with pytest.raises(deeplab.InputError, match="uint8"):
        model.segment(array / 255)
