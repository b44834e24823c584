from types import SimpleNamespace

import numpy as np
import pytest

from deeplab.commands.train import load_request
from deeplab.config import Config, extract_config
from deeplab.errors import InputError
from deeplab.model.context import Role, VariableSpec
from deeplab.schemas import Architecture
from deeplab.training.budget import Hardware
from deeplab.training.planning import Planner, resolve_backbone_rate
from deeplab.training.resuming import check_longer_run


def resolve(
    config=None, size=1000, image_count=500, gpus=0, gpu_gib=80, fingerprint=(), **settings
):
    sizes = np.full((image_count, 2), float(size))
    measurements = {"train_sizes": sizes, "val_sizes": sizes, "class_names": ["a", "b"]}
    measurements |= {"thickness": 3, "longest_side": size, "has_mixed_resolutions": False}
    measurements |= {"one_sided_classes": [], **dict(fingerprint)}
    hardware = Hardware(2, "bfloat16", gpus, gpu_gib * 2**30, gpus or 1)
    return Planner(
        config or Config(**settings), SimpleNamespace(**measurements), hardware
    ).resolve()


def test_working_size_does_not_depend_on_the_resolution():
    def get_working_side(size, thickness):
        return size * resolve(size=size, minutes=1, fingerprint={"thickness": thickness}).resize

    for thickness in (12, 40, 200):
        assert get_working_side(1000, thickness) < 800
        assert get_working_side(3000, 3 * thickness) == pytest.approx(
            get_working_side(1000, thickness), rel=0.05
        )
    assert get_working_side(1000, 5) == 1000  # thin classes survive


def test_tiles_of_many_classes_still_hold_a_crop():
    measurements = {"thickness": 400, "class_names": ["a"] * 150}
    config = resolve(size=4000, minutes=1, fingerprint=measurements)
    assert config.resize * (10**8 / 150) ** 0.5 > config.crop_size


def test_shorter_run_may_keep_its_trained_layers():
    stored = resolve(backbone="convnext_tiny", steps=1000)
    assert (stored.freeze, resolve(backbone="convnext_tiny", steps=400).freeze) == (
        "stem",
        "backbone",
    )
    check_longer_run(stored, Config(steps=400), resolve, "RUN")


def test_mixed_resolutions_get_a_longest_side():
    measurements = {"thickness": 40, "has_mixed_resolutions": True}
    assert resolve(minutes=1, fingerprint=measurements).resize == "450px"


def test_decoder_is_for_thin_classes():
    configs = [resolve(resize=1, fingerprint={"thickness": n}) for n in (5, 100)]
    assert [config.decoder for config in configs] == [True, False]


@pytest.mark.parametrize(
    ("backbone", "short", "whole"),
    [
        ("resnet_v2_50", ("light", 16), ("standard", 16)),
        ("convnext_tiny", ("light", 16), ("light", 32)),
    ],
)
def test_long_runs_and_gpus_get_the_whole_network(backbone, short, whole):
    budgets = {"minutes": 1}, {"minutes": 600}, {"minutes": 1, "gpus": 1}
    configs = [resolve(backbone=backbone, **budget) for budget in budgets]
    assert [config.stages for config in configs] == [3, 4, 4]
    assert [(config.head, config.output_stride) for config in configs] == [short, whole, whole]


@pytest.mark.parametrize("crop_size", [129, 193, 321, 513, 769])
def test_every_aspp_rate_fits_in_the_crop(crop_size):
    config = resolve(crop_size=crop_size)
    assert 16 * max(config.aspp_rates) < crop_size == config.pool_size
    assert (config.aspp_rates == (6, 12, 18)) == (crop_size >= 513)


def test_slower_machine_gets_smaller_crops_and_more_time_to_validate():
    slow, fast = (resolve(minutes=20, gflops=gflops, head="light") for gflops in (130, 750))
    assert slow.crop_size < fast.crop_size and slow.length < fast.length < 20 * 60


@pytest.mark.parametrize("recipe", ["voc", "cityscapes", "classic"])
def test_recipes_do_not_depend_on_the_fingerprint(recipe):
    measurements = {"thickness": 300, "one_sided_classes": ["a"], "has_mixed_resolutions": True}
    config = resolve(load_request(recipe, {}), size=4000, fingerprint=measurements)
    network = extract_config(config, Architecture, num_classes=2, convention="slim")
    assert network == Architecture(num_classes=2, convention="slim", variant=config.variant)
    assert config.flip


def test_crop_size_grows_with_the_budget_up_to_the_image_size():
    assert [resolve(minutes=minutes).crop_size for minutes in (0.01, 600)] == [129, 513]
    assert resolve(size=96, minutes=60).crop_size == 97


def test_gpu_length_is_100_epochs():
    config = resolve(size=513, image_count=1600, gpus=1)
    assert (config.crop_size, config.batch_size, config.steps) == (513, 16, 10_000)
    assert resolve(size=513, image_count=10, gpus=1).steps == 1100


def test_gpu_batch_fits_the_memory():
    assert [resolve(gpus=1, gpu_gib=gib, decoder=False).batch_size for gib in (2, 4, 8, 80)] == [
        1,
        4,
        8,
        16,
    ]
    assert resolve(gpus=1, gpu_gib=8, output_stride=8, decoder=False).batch_size == 4


def test_only_large_images_yield_several_crops():
    def count_crops(size, crop_size, steps=5000):
        return resolve(size=size, crop_size=crop_size, steps=steps).crops_per_image

    assert [count_crops(450, 161), count_crops(1400, 513), count_crops(4000, 513)] == [1, 7, 16]
    assert count_crops(4000, 513, steps=200) == 3  # 1,600 crops must reach all 500 images


def test_explicit_settings_are_kept():
    settings = {"crop_size": 100, "learning_rate": 0.5, "freeze": "none", "steps": 7}
    settings["batch_norm_momentum"] = 0
    assert resolve(**settings).model_dump(include={*settings}) == settings


def test_small_batches_do_not_use_their_own_statistics():
    assert resolve(batch_size=2).batch_norm == "frozen"
    assert resolve(batch_size=8, gpus=4).batch_norm == "sync"
    with pytest.raises(InputError, match="multiple of 4"):
        resolve(batch_size=6, gpus=4)


@pytest.mark.parametrize("recipe", ["voc", "cityscapes"])
def test_recipes_synchronize_only_small_replica_batches(recipe):
    modes = [resolve(load_request(recipe, {}), gpus=n).batch_norm for n in (1, 4, 8)]
    assert modes == ["batch", "batch", "sync"]


def test_patience_is_reachable():
    assert resolve(patience=40, steps=5000).validations == 120


def test_random_weights_are_not_frozen():
    assert [resolve(weights=w, steps=9).freeze for w in ("imagenet", "none")] == ["stem", "none"]


def test_small_pretrained_kernels_get_a_lower_rate():
    weights = {"k": np.full(9, -0.022)}
    specs = {"k": VariableSpec((9,), "kernel", "", Role("backbone"))}
    assert resolve_backbone_rate(Config(), weights, specs).backbone_rate == 0.1
    assert resolve_backbone_rate(Config(weights="none"), weights, specs).backbone_rate == 1


@pytest.mark.parametrize(
    ("short", "long"), [({"minutes": 1}, {"minutes": 600}), ({"steps": 50}, {"steps": 90_000})]
)
def test_short_plan_is_not_extended_silently(short, long):
    stored = resolve(**short)
    with pytest.raises(InputError, match=f"--weights RUN.*--crop-size {stored.crop_size} "):
        check_longer_run(stored, Config(**long), resolve, "RUN")
    check_longer_run(stored, Config(**long, crop_size=stored.crop_size, freeze="stem"), resolve, "")
    check_longer_run(
        stored, Config(**{key: 2 * value for key, value in short.items()}), resolve, ""
    )
