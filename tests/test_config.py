import random

import pytest

import deeplab
from deeplab.commands.train import load_request
from deeplab.config import Config
from tests.mutation import mutate_file
from tests.support import ROOT, start_process, wait_for_exit


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--set learning_rat=1", "Did you mean 'learning_rate'?"),
        ("--set momentum=0.95", "'momentum' is not a setting. docs/"),
        ("--set config=demo", "'config' is not a setting"),
        ("--set output_stride=7", "output_stride"),
        ("--set steps", "KEY=VALUE"),
        ("--set seed=1 --set seed=2", "given twice"),
        ("--set crop_size=2027-13-45", "crop_size=2027-13-45"),
        ("--steps 3 --set minutes=1", "Keep one"),
        ("--data a --data b", "--data: is given more than once"),
        ("--batch-size 1000000000", "batch_size"),
        ("--minutes 1e308", "minutes"),
        ("--config nothing", "demo"),
        ("--data nowhere", "nowhere: no such"),
        ("--data . --backbone resnet", "resnet_v1_18"),
        ("--data . --devices 7", "--devices 7"),
        ("--data . --backbone resnet_v1_18 --config classic", "needs a resnet_v2"),
        ("--data . --set patience=3 --set validations=3", "never reached"),
    ],
)
def test_invalid_flags_exit_with_status_2(cli, tmp_path, flags, expected):
    assert expected in cli("train", "--out", tmp_path / "run", *flags.split(), status=2).err


@pytest.mark.parametrize(
    ("function", "arguments", "options", "expected"),
    [
        ("load", ["m"], {"checkpoint": "Best"}, "checkpoint"),
        ("load", ["m"], {"flip": "maybe"}, "flip"),
        ("load", [None], {}, "model"),
        ("evaluate", ["m"], {"output_stride": 4}, "output_stride"),
        ("evaluate", ["m"], {"scales": 2}, "scales"),
        ("predict", ["m", "a.jpg", "o"], {"checkpoint": "last"}, "checkpoint"),
        ("predict", ["m", "a.jpg", "o"], {"tiles": 200}, "tiles"),
        ("export", ["m", "ONNX", "o"], {}, "format"),
        ("export", ["m", "onnx", "o"], {"checkpoint": "Best"}, "checkpoint"),
        ("prepare", ["a\0", "o"], {}, "not a valid path"),
    ],
)
def test_api_validates_arguments(function, arguments, options, expected):
    with pytest.raises(deeplab.InputError, match=expected):
        getattr(deeplab, function)(*arguments, **options)


def test_config_with_bom_and_crlf(tmp_path):
    path = tmp_path / "c.yaml"
    path.write_bytes(b"\xef\xbb\xbfLearning-Rate: 1e-4\r\n\r\nsteps: 5\r\nignore: 11")
    config = load_request(path, {"minutes": 2})
    assert (config.learning_rate, config.steps, config.minutes) == (1e-4, None, 2)
    assert config.ignore == ["11"]


def test_repeated_key_is_an_error(cli, tmp_path):
    (tmp_path / "c.yaml").write_text("seed: 1\nseed: 2")
    assert "'seed' is set twice" in cli("train", "--config", tmp_path / "c.yaml", status=2).err


def test_mutated_config_loads_or_raises_input_error(tmp_path):
    path, error_count = tmp_path / "c.yaml", 0
    for seed in range(200):
        path.write_bytes((ROOT / "tests/formats/v1/run/config.yaml").read_bytes())
        mutate_file(path, random.Random(seed))
        try:
            load_request(path, {})
        except deeplab.InputError:
            error_count += 1
    assert 50 < error_count < 200


def test_link_to_a_blob_keeps_its_suffix(tmp_path):
    (tmp_path / "blob").touch()
    (tmp_path / "classes.json").symlink_to("blob")
    assert load_request(None, {"classes": tmp_path / "classes.json"}).classes.suffix == ".json"


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda p: p.stem)
def test_recipes_load_by_name(path):
    assert load_request(path.stem, {}).model_fields_set


def test_every_setting_is_documented():
    text = (ROOT / "docs/settings.md").read_text()
    assert [key for key in Config.model_fields if f"`{key}`" not in text] == []


def test_config_errors_do_not_import_tensorflow():
    output = wait_for_exit(start_process("-X", "importtime", "train.py", "--set", "sed=1"), 2)
    assert "tensorflow" not in output and "'seed'" in output
