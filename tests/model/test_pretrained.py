import json
import runpy

import jax
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

import deeplab
from deeplab.checkpoints.run_directory import RunDirectory
from deeplab.config import Config
from deeplab.datasets.synthetic import write_shapes
from deeplab.errors import InputError
from deeplab.model.backbones import BACKBONES
from deeplab.model.context import ForwardContext, bind_variables
from deeplab.model.network import segment_images
from deeplab.schemas import Architecture
from deeplab.tf_compat import tf
from deeplab.training.initialization import inherit_network
from tests.model.support import create_random_weights, load_initial_weights, save_slim_checkpoint
from tests.support import ROOT, compute_relative_error, create_random_image

# Batches have two images, because oneDNN can be slow on one.
IMAGES = np.random.default_rng(0).normal(size=(2, 70, 97, 3)).astype(np.float32)
ORIGINAL = ROOT.parent / "shared" / "classic"


def run_backbone(images, **settings):
    architecture, weights = load_initial_weights(
        Config(multi_grid=(1, 1, 1), **settings), ["a", "b"]
    )
    backbone = BACKBONES[architecture.backbone]
    with bind_variables(ForwardContext(weights)), tf.compat.v1.variable_scope(backbone.name):
        return backbone.build(tf.constant(images, tf.float32), architecture, backbone)


def extract_features(path, backbone):
    """Every second position at stride 16 is a position of the source network at stride 32."""
    return run_backbone(IMAGES, backbone=backbone, weights=path)[-1].tensor[:, ::2, ::2]


@pytest.mark.parametrize(
    "depth", [50, *(pytest.param(n, marks=pytest.mark.slow) for n in (101, 152))]
)
def test_v2_features_match_keras(tmp_path, depth):
    model = getattr(tf.keras.applications, f"ResNet{depth}V2")(weights=None, include_top=False)
    random = np.random.default_rng(0)
    model.set_weights(
        [w + random.uniform(0, 0.2, w.shape) if w.ndim == 1 else w for w in model.get_weights()]
    )
    model.save_weights(tmp_path / "k.weights.h5")
    actual = extract_features(tmp_path / "k.weights.h5", f"resnet_v2_{depth}")
    assert compute_relative_error(actual, model(IMAGES).numpy()) < 1e-4


def test_v1_features_match_a_resnet_18_written_in_jax(tmp_path):
    random, tensors = np.random.default_rng(0), {}

    def conv_norm(x, conv, norm, depth, size, stride):
        kernel = random.normal(size=(depth, x.shape[1], size, size)) / size / x.shape[1] ** 0.5
        scale, shift, mean, variance = values = random.uniform(0.5, 1, (4, depth, 1, 1))
        names = [f"{norm}.{leaf}" for leaf in ("weight", "bias", "running_mean", "running_var")]
        tensors.update(zip([f"{conv}.weight", *names], [kernel, *values[..., 0, 0]], strict=True))
        x = jax.lax.conv_with_general_padding(
            x, np.float32(kernel), (stride,) * 2, [(size // 2,) * 2] * 2, None, None
        )
        return np.float32((x - mean) / np.sqrt(variance + 1e-5) * scale + shift)

    x = conv_norm(IMAGES.transpose(0, 3, 1, 2), "conv1", "bn1", 64, 7, 2).clip(0)
    x = jax.lax.reduce_window(
        x, -np.inf, jax.lax.max, (1, 1, 3, 3), (1, 1, 2, 2), [(0, 0)] * 2 + [(1, 1)] * 2
    )
    for block, unit in np.ndindex(4, 2):
        name, depth, stride = f"layer{block + 1}.{unit}", 64 << block, 1 + (block > 0 and unit == 0)
        y = conv_norm(x, f"{name}.conv1", f"{name}.bn1", depth, 3, stride).clip(0)
        y = conv_norm(y, f"{name}.conv2", f"{name}.bn2", depth, 3, 1)
        if stride == 2:
            x = conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", depth, 1, 2)
        x = (np.asarray(x) + y).clip(0)
    save_file(
        {name: np.float32(value) for name, value in tensors.items()}, tmp_path / "t.safetensors"
    )
    assert (
        compute_relative_error(
            extract_features(tmp_path / "t.safetensors", "resnet_v1_18"), x.transpose(0, 2, 3, 1)
        )
        < 1e-4
    )


@pytest.mark.parametrize("version", [1, 2])
def test_slim_checkpoints_load(tmp_path, version):
    weights = create_random_weights(Architecture(num_classes=2, convention="slim"))
    expected = {name: value for name, value in weights.items() if name.startswith("resnet")}
    path = save_slim_checkpoint(tmp_path / "model.ckpt", expected, version)
    architecture, actual = load_initial_weights(Config(weights=path), ["a", "b"])
    assert architecture.convention == "slim"
    assert all((actual[name] == value).all() for name, value in expected.items())
    with pytest.raises(InputError, match="resnet_v1_18/conv1/weights is missing"):
        load_initial_weights(Config(weights=path, backbone="resnet_v1_18"), ["a", "b"])


def test_classic_variant_adapts_pretrained_statistics_to_its_inputs(tmp_path):
    weights = create_random_weights(Architecture(num_classes=2, convention="slim"))
    weights = {name: value for name, value in weights.items() if name.startswith("resnet")}
    path, image = save_slim_checkpoint(tmp_path / "m.ckpt", weights), create_random_image(0, 65, 65)
    expected = run_backbone([image / 127.5 - 1] * 2, weights=path)[0].tensor
    actual = run_backbone([image - (123.68, 116.78, 103.94)] * 2, weights=path, variant="classic")[
        0
    ].tensor
    interior = np.s_[:, 4:-4, 4:-4]  # zero padding means a different color in each
    assert compute_relative_error(actual[interior], expected[interior].numpy()) < 1e-4


@pytest.mark.parametrize(("class_names", "reset_count"), [(None, 0), (list("abcd"), 2)])
def test_parent_run_keeps_its_logits_only_for_the_same_classes(run, class_names, reset_count):
    parent, config = RunDirectory(run), Config(backbone="resnet_v1_18", weights=run)
    config = inherit_network(config, parent.checkpoints.load("best").arrays, parent, True)
    class_names = class_names or parent.read_metadata().encoding.class_names
    _, actual = load_initial_weights(config, class_names, parent)
    stored = parent.checkpoints.load("best").arrays
    assert sum((actual[name] != value).any() for name, value in stored.items()) == reset_count


def test_parents_decoder_is_not_dropped(run):
    config = Config(backbone="resnet_v1_18", weights=run, decoder=False)
    with pytest.raises(InputError, match="decoder=true"):
        load_initial_weights(config, [*"abcd"], RunDirectory(run))


def test_import_follows_data_json_and_exports_int8_with_data(cli, tmp_path):
    architecture = Architecture(
        num_classes=4, convention="classic", variant="classic", multi_grid=(1, 1, 2)
    )
    weights, image = create_random_weights(architecture), create_random_image(0)
    weights["DeepLab_v3/logits/biases"][0] = 1000  # one class everywhere, so int8 agrees
    save_slim_checkpoint(tmp_path / "train/model.ckpt", weights)
    (tmp_path / "data.json").write_text(json.dumps({"multi_grid": [1, 1, 2], "batch_size": 8}))
    cli("import", tmp_path / "train/model.ckpt", "--out", tmp_path / "run")
    _, expected = segment_images(tf.constant([image] * 2), architecture, ForwardContext(weights))
    _, actual = deeplab.load(tmp_path / "run").forward(image)
    assert compute_relative_error(actual[..., 1:], expected.numpy()[0, ..., 1:]) < 1e-3
    source = write_shapes(tmp_path / "data", {"": 3}, (64, 48))
    figures = deeplab.export(tmp_path / "run", "onnx", tmp_path / "m.onnx", int8=True, data=source)
    assert figures["export_miou"] == pytest.approx(figures["checkpoint_miou"], abs=0.01)


@pytest.mark.skipif(not ORIGINAL.exists(), reason="the original program's output is not available")
def test_classic_matches_the_original_program(cli, tmp_path):
    weights = runpy.run_path(str(ORIGINAL / "weights.py"))["all_weights"]()
    cli("import", save_slim_checkpoint(tmp_path / "model.ckpt", weights), "--out", tmp_path / "run")
    mask, logits = deeplab.load(tmp_path / "run").forward(
        np.array(Image.open(ORIGINAL / "input.png"))
    )
    expected = np.load(ORIGINAL / "expected.npz")
    assert compute_relative_error(logits[::8, ::8], expected["logits"].squeeze()) < 1e-4
    assert (mask == expected["classes"].squeeze()).mean() > 0.999
