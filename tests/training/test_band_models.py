"""Models of bands: the adapted stem, the input pipeline, and every command."""

from functools import partial

import numpy as np
import onnxruntime
import pytest
import tifffile
from safetensors.numpy import save_file

import deeplab
from deeplab.checkpoints.run_directory import RunDirectory
from deeplab.config import Config
from deeplab.datasets.record_dataset import RecordDataset
from deeplab.execution.decoding import DecodeCache
from deeplab.execution.input_pipeline import create_train_dataset
from deeplab.model.backbones import get_backbone
from deeplab.model.backbones.record import IMAGENET_NORMALIZATION
from deeplab.model.context import ForwardContext
from deeplab.model.network import compute_logits
from deeplab.schemas import Architecture, BandEncoding
from deeplab.tf_compat import tf
from deeplab.training.band_adaptation import adapt_input_kernel, select_band_statistics
from deeplab.training.initialization import InitialWeights, complete_weights
from tests.datasets.test_bands import CONTIGUOUS, write_tiff
from tests.execution.test_input_pipeline import create_config
from tests.model.support import create_random_weights
from tests.support import compute_relative_error, create_block_mask, read_metrics, save_image

STEM = "resnet_v1_18/conv1/weights"
OFFSETS = np.array([900, 60_000, 5_000, 20_000, 40_000])


def create_encoding(mean, std, numbers=None):
    return BandEncoding(numbers=numbers, source_counts=[5], dtype="uint16", mean=mean, std=std)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The classes differ only in band 5, by 1% of the 16-bit range."""
    directory = tmp_path_factory.mktemp("bands")
    for seed in range(10):
        mask = create_block_mask(seed, 2, 16 * 2, 16 * 3).repeat(2, 0).repeat(2, 1)
        image = OFFSETS + np.random.default_rng(seed).integers(0, 100, (*mask.shape, 5))
        image[..., 4] += 655 * mask.astype(int)
        write_tiff(directory / f"images/{seed}.tif", np.uint16(image), **CONTIGUOUS)
        save_image(directory / f"masks/{seed}.png", mask)
    return directory


@pytest.fixture(scope="module")
def band_run(cli, source, tmp_path_factory):
    """Starts from RGB weights with a frozen stem, so band 5 has zero weights at first."""
    directory = tmp_path_factory.mktemp("band_run")
    architecture = Architecture(backbone="resnet_v1_18", num_classes=2, convention="timm")
    weights = create_random_weights(architecture)
    save_file({n: w for n, w in weights.items() if "resnet" in n}, directory / "rgb.safetensors")
    flags = ("--backbone", "resnet_v1_18", "--weights", directory / "rgb.safetensors")
    flags += ("--steps", 30, "--crop-size", 65, "--batch-size", 4, "--resize", 0.9)
    flags += ("--set", "freeze=stem", "--set", "validations=1", "--set", "backbone_rate=1")
    cli("train", "--data", source, "--out", directory / "run", *flags)
    return directory / "run"


@pytest.mark.parametrize(
    "name", ["resnet_v2_50", "resnet_v1_18", "convnext_tiny", "mobilenet_v3_large"]
)
def test_adapted_network_starts_with_the_logits_of_the_rgb_network(name):
    backbone, settings = get_backbone(name), {"backbone": name, "head": "light", "stages": 3}
    rgb_network = Architecture(**settings, num_classes=2, convention=backbone.convention)
    weights = create_random_weights(rgb_network)
    bands = create_encoding(OFFSETS.tolist(), [30, 200, 7, 1000, 50])
    band_network, adapted = complete_weights(
        Config(**settings),
        ["a", "b"],
        InitialWeights({**weights}, backbone.convention),
        None,
        bands,
    )
    deviations = np.random.default_rng(0).standard_normal((2, 33, 33, 5))
    mean, std = map(np.array, backbone.normalization)
    rgb = mean + deviations[..., :3] * np.mean(IMAGENET_NORMALIZATION[1]) * std / std.mean()

    def run_network(images, architecture, weights):
        context = ForwardContext(weights, min_convolve_channels=0)  # slim's layers are slower
        return compute_logits(tf.constant(images), architecture, context).numpy()

    actual = run_network(np.float32(deviations * bands.std + bands.mean), band_network, adapted)
    assert compute_relative_error(actual, run_network(np.float32(rgb), rgb_network, weights)) < 1e-3


def test_one_band_is_gray_and_a_parent_is_matched_by_band_number(band_run):
    kernel = np.random.default_rng(0).standard_normal((3, 3, 5, 8), np.float32)
    gray = adapt_input_kernel(kernel[:, :, :3], create_encoding([0], [1]), None)
    assert np.allclose(gray[:, :, 0], kernel[:, :, :3].sum(2), atol=1e-6)
    assert np.allclose(adapt_input_kernel(gray, None, None).sum(2), gray[:, :, 0], atol=1e-6)
    parent = RunDirectory(band_run).read_metadata()
    actual = adapt_input_kernel(kernel, create_encoding([0, 0], [1, 1], [5, 2]), parent)
    assert np.array_equal(actual, kernel[:, :, [4, 1]])


def test_parents_statistics_are_kept_for_bands_on_the_same_scale(band_run):
    parent = RunDirectory(band_run).read_metadata()
    old = parent.encoding.bands
    new = create_encoding([*np.add(old.mean[:4], 10), 0.6], [*old.std[:4], 0.005])
    actual = select_band_statistics(new, parent)
    assert actual == {"band_mean": [*old.mean[:4], 0.6], "band_std": [*old.std[:4], 0.005]}


@pytest.mark.parametrize(("create_cache", "crop_count"), [(DecodeCache, 1), (lambda: None, 2)])
def test_crops_keep_band_values_and_are_padded_with_the_means(band_run, create_cache, crop_count):
    dataset = RecordDataset(RunDirectory(band_run).read_records_path())
    settings = {"crop_size": 129, "scale": (1, 1), "crops_per_image": crop_count}
    config = create_config(**settings, colour_jitter=0.2)
    batches = create_train_dataset(dataset, config, cache=create_cache())
    images, labels = next(batches.as_numpy_iterator())
    assert np.allclose(images[labels == 255], dataset.encoding.bands.mean, rtol=0, atol=0.01)
    noise = (images - OFFSETS - np.multiply.outer(labels, [0, 0, 0, 0, 655]))[labels < 255]
    assert noise.min() > -0.01 and noise.max() < 99.01 and abs(noise - noise.round()).max() < 0.01


def test_added_band_is_learned_and_every_command_agrees(cli, band_run, source, tmp_path):
    assert (expected := read_metrics(band_run)[-1]["val_miou"]) > 0.8
    result = deeplab.evaluate(band_run, report=tmp_path / "report.html")
    assert result.miou == pytest.approx(expected, abs=0.01)
    figures = deeplab.export(band_run, "onnx", model := tmp_path / "model.onnx")
    assert figures["export_miou"] == pytest.approx(expected, abs=0.01)
    cli("predict", band_run, path := source / "images/0.tif", "--out", tmp_path, "--probabilities")
    pixels = np.float32(tifffile.imread(path))[None]
    masks, _ = onnxruntime.InferenceSession(model).run(None, {"pixels": pixels})
    assert (masks[0] == np.load(tmp_path / "0.npy").argmax(2)).mean() > 0.99


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "int8"), [("savedmodel", False), ("tflite", False), ("tflite", True), ("onnx", True)]
)
def test_other_exports_keep_the_small_difference(band_run, tmp_path, format, int8):
    assert deeplab.export(band_run, format, tmp_path / "model", int8=int8)["export_miou"] > 0.8


@pytest.mark.slow
def test_warm_start_on_one_of_the_bands_keeps_its_weights(band_run, source, tmp_path):
    train = partial(deeplab.train, data=source, weights=band_run, out=tmp_path / "run", bands=5)
    train(steps=1, learning_rate=1e-9)
    run = train(steps=2)  # resumes
    expected, actual = (RunDirectory(r).checkpoints.load("best").arrays for r in (band_run, run))
    assert np.allclose(actual[STEM], expected[STEM][:, :, 4:], atol=1e-6)
