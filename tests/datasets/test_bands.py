"""TIFF images and masks: bands, bit depths, nodata and stacks."""

import zlib

import numpy as np
import pytest
import tensorflow as tf
import tifffile

from deeplab import tiff
from deeplab.config import DatasetConfig
from deeplab.datasets import loading, tfrecord
from deeplab.errors import InputError
from tests.datasets.builders import create_model_metadata
from tests.datasets.layouts import IMAGE, MASK, write_files
from tests.support import create_block_mask

CONTIGUOUS = {"photometric": "minisblack", "planarconfig": "contig"}


def create_bands(band_count, dtype="uint16", seed=0):
    scale = 255 if dtype == "uint8" else 30000
    return (np.random.default_rng(seed).random((48, 64, band_count)) * scale).astype(dtype)


def write_tiff(path, array, nodata=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, array, extratags=[(42113, "s", 0, nodata)] * bool(nodata), **options)


def write_sample(source, array, name="a", **options):
    write_files(source, {f"masks/{name}.png": MASK})
    write_tiff(source / f"images/{name}.tif", array, **options)


@pytest.mark.parametrize(
    ("band_count", "dtype", "options"),
    [
        (1, "uint16", {"byteorder": ">"}),
        (1, "int16", {"compression": "lzw"}),
        (2, "uint8", CONTIGUOUS | {"compression": "packbits"}),
        (3, "uint16", {"photometric": "rgb", "planarconfig": "separate"}),
        (4, "uint8", {"photometric": "rgb", "extrasamples": ["unspecified"]}),
        (5, "float32", CONTIGUOUS | {"compression": "zstd", "predictor": 3, "tile": (16, 32)}),
        (6, "uint16", {}),
        (7, "int32", CONTIGUOUS | {"planarconfig": "separate", "bigtiff": True}),
        (32, "uint16", CONTIGUOUS | {"compression": "zlib", "predictor": 2}),
    ],
)
def test_every_band_is_stored_with_its_statistics(prepare, source, band_count, dtype, options):
    expected = create_bands(band_count, dtype)
    is_planar = options.get("planarconfig") == "separate"
    write_sample(
        source, (np.moveaxis(expected, 2, 0) if is_planar else expected).squeeze(), **options
    )
    actual = prepare()
    bands = actual.dataset.encoding.bands
    assert np.array_equal(actual.images["images/a.tif"], expected)
    assert actual.dataset.metadata.band_count == band_count
    assert bands.mean == pytest.approx(expected.mean((0, 1), float))
    assert bands.std == pytest.approx(expected.std((0, 1), float))
    (stored,) = actual.dataset.read_features("train", 0, tfrecord.IMAGE_KEY)
    decoded = tf.io.decode_raw(tf.io.decode_compressed(stored, "ZLIB"), bands.dtype)
    assert np.array_equal(decoded, expected.ravel())


def test_bands_flag_selects_in_order_and_statistics_come_from_train(prepare, source):
    arrays = {name: create_bands(5, seed=seed) for seed, name in enumerate(["train/a", "train/b"])}
    for name, array in (arrays | {"val/c": create_bands(5) // 9}).items():
        write_sample(source, array, name, **CONTIGUOUS)
    assert "has 5 bands, but the selected bands are [6]" in prepare("--bands", 6, status=2)
    actual, expected = prepare("--bands", "4,1"), np.stack([*arrays.values()])[..., [3, 0]]
    assert np.array_equal(actual.images["images/train/b.tif"], expected[1])
    assert actual.dataset.encoding.bands.std == pytest.approx(expected.std((0, 1, 2)))


def test_mixed_band_counts_are_rejected_unless_bands_are_selected(prepare, source):
    write_sample(source, create_bands(5, "uint8"), **CONTIGUOUS)
    write_sample(source, IMAGE, "b")
    message = prepare(status=2)
    assert "a.tif: has 5 uint8 bands" in message and "b.tif: has 3 uint8 bands" in message
    assert (prepare("--bands", "1,2,3").images["images/b.tif"] == IMAGE).all()


@pytest.mark.parametrize(
    ("dtype", "value", "tag"),
    [
        ("float32", np.nan, None),
        ("float32", -3.4028235e38, "-3.4028234663852886e+38"),
        ("float32", -99.9, "-99.9"),
        ("float32", -9999, None),
        ("uint16", 0, "0"),
    ],
)
def test_nodata_is_ignored_and_left_out_of_the_statistics(prepare, source, dtype, value, tag):
    image, expected = create_bands(2, dtype) + 1, MASK.copy()
    image[:5], expected[:5], image[9, 9, 0] = value, 255, 0
    write_sample(source, image, nodata=tag, **CONTIGUOUS)
    actual, mean = prepare(), image[5:].mean((0, 1), float)
    assert (actual.labels["images/a.tif"] == expected).all()
    assert actual.dataset.encoding.bands.mean == pytest.approx(mean)
    assert abs(actual.images["images/a.tif"][:5] - mean).max() <= 0.5


def test_alpha_is_a_band_only_if_selected(prepare, source):
    image = create_bands(4) + 1
    image[:5, :, 3] = 0
    write_sample(source, image, photometric="rgb", extrasamples=["unassalpha"])
    actual = prepare()
    assert np.array_equal(actual.images["images/a.tif"][5:], image[5:, :, :3])
    assert (actual.labels["images/a.tif"][:5] == 255).all() and "--bands" in actual.out
    assert np.array_equal(prepare("--bands", "1,2,3,4").images["images/a.tif"], image)


@pytest.mark.parametrize(
    ("dtype", "value", "tag", "index"),
    [("int16", -9999, "-9999", 255), ("float32", np.nan, None, 255), ("uint8", 0, "0", 0)],
)
def test_mask_nodata_is_ignored_unless_it_is_0(prepare, source, dtype, value, tag, index):
    mask, expected = MASK.astype(dtype), MASK.copy()
    mask[:, :3], expected[:, :3] = value, index
    write_files(source, {"images/a.png": IMAGE})
    write_tiff(source / "masks/a.tif", mask, tag)
    assert (prepare().labels["images/a.png"] == expected).all()


def test_set_bits_of_a_1_bit_mask_are_foreground(prepare, source):
    write_files(source, {"images/a.png": IMAGE})
    write_tiff(source / "masks/a.tif", MASK == 1, photometric="miniswhite")
    actual = prepare()
    assert (actual.labels["images/a.png"] == (MASK == 1)).all() and "WhiteIsZero" in actual.out


@pytest.mark.parametrize(("axes", "kind"), [("ZCYX", "imagej"), ("CZYX", "ome")])
def test_pages_are_samples_and_a_stack_stays_in_one_split(prepare, source, axes, kind):
    masks = np.stack([create_block_mask(seed, 3) for seed in range(3)])
    stacks = np.random.default_rng(0).integers(0, 9999, (4, 3, 2, 48, 64), np.uint16)
    stacks[:, 0] = 0  # equal pages do not join their stacks
    for index, stack in enumerate(stacks):
        array = stack if axes == "ZCYX" else stack.swapaxes(0, 1)
        write_tiff(source / f"images/{index}.tif", array, metadata={"axes": axes}, **{kind: True})
        write_tiff(source / f"masks/{index}.tif", masks, photometric="minisblack")
    actual = prepare()
    train, val = ({name.split("#")[0] for name in names} for names in actual.splits.values())
    assert (len(train), len(val), len(actual.splits["val"])) == (3, 1, 3) and not train & val
    assert np.array_equal(actual.images["images/2.tif#3"], np.moveaxis(stacks[2, 2], 0, 2))
    assert (actual.labels["images/2.tif#3"] == masks[2]).all()


def test_pages_with_one_mask_are_bands_and_other_counts_are_rejected(prepare, source):
    expected = create_bands(5)
    write_tiff(source / "images/a.tif", np.moveaxis(expected, 2, 0))
    write_tiff(source / "masks/a.tif", np.stack([MASK, MASK]))
    assert "has 5 pages, but masks/a.tif has 2" in prepare(status=2)
    write_tiff(source / "masks/a.tif", MASK)
    actual = prepare()
    assert np.array_equal(actual.images["images/a.tif"], expected)
    assert "each page is a band" in actual.out


def test_three_8_bit_pages_are_bands_so_that_prediction_merges_them_too(prepare, source):
    write_sample(source, np.moveaxis(IMAGE, 2, 0), photometric="minisblack")
    assert prepare().dataset.encoding.bands.source_counts == [3]


def test_overviews_are_not_pages(prepare, source):
    write_sample(source, IMAGE)
    tifffile.imwrite(source / "images/a.tif", IMAGE[::2, ::2], append=True, subfiletype=1)
    actual = prepare()
    assert (actual.images["images/a.tif"] == IMAGE).all() and not actual.dataset.encoding.bands


def test_limits_are_checked_from_the_header(prepare, source, monkeypatch):
    write_files(source, {"masks/a.png": MASK})
    for side, band_count, cause in ((20_001, 2, "400 megapixels"), (8_000, 32, "1.6 GB")):
        strips = iter([zlib.compress(b"")])
        options = {"shape": (side, side, band_count), "dtype": "uint8", "rowsperstrip": side}
        write_tiff(source / "images/a.tif", strips, compression="zlib", **options, **CONTIGUOUS)
        assert cause in prepare(status=2)
    monkeypatch.setattr(tiff, "MAX_PAGES", 5)
    write_tiff(source / "images/a.tif", np.zeros((6, 48, 64), np.uint8))
    assert "a.tif: has over 5 pages" in prepare(status=2)


def test_eval_data_is_read_with_the_models_bands(prepare, source, tmp_path):
    write_sample(source, create_bands(5), **CONTIGUOUS)
    metadata, config = create_model_metadata(prepare("--bands", "5,2").dataset), DatasetConfig()
    write_sample(other := tmp_path / "other", expected := create_bands(5, seed=1), **CONTIGUOUS)
    dataset = loading.load_eval_dataset(str(other), config, metadata)
    assert dataset.encoding.bands == metadata.encoding.bands
    assert np.array_equal(dataset.read_sample("val", 0).image, expected[..., [4, 1]])
    write_sample(other, create_bands(6), "b", **CONTIGUOUS)
    with pytest.raises(InputError, match=r"b\.tif: has 6 uint16 bands, but the model takes 5"):
        loading.load_eval_dataset(str(other), config, metadata)


def test_rgb_run_on_16_bit_images_resumes_with_its_pixel_range(prepare, source, tmp_path):
    for seed, name in enumerate(["train/a", "val/b"]):
        write_sample(source, create_bands(1, seed=seed)[..., 0], name)
    metadata = create_model_metadata(prepare().dataset)
    metadata.encoding.bands, metadata.encoding.pixel_range = None, (0, 51000)
    dataset = loading.load_resumed_dataset(str(source), DatasetConfig(), metadata, tmp_path, None)
    assert abs(dataset.read_sample("train", 0).image - create_bands(1) / 200).max() < 0.51
