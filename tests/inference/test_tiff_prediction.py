"""predict on GeoTIFFs, stacks and bands, with a model whose class is the largest input band."""

import numpy as np
import onnx
import pytest
import tifffile
from PIL import Image

import deeplab
from deeplab import tiff
from deeplab.datasets.encoding import create_index_encoding
from deeplab.schemas import Architecture, BandEncoding, ModelMetadata
from tests.datasets.test_bands import CONTIGUOUS, create_bands
from tests.support import create_random_image, save_image

GEOREFERENCE = [
    (33550, "d", 3, (10.0, 10.0, 0.0)),
    (33922, "d", 6, (0.0, 0.0, 0.0, 500000.5, 4100000.0, 0.0)),
    (34735, "H", 12, (1, 1, 0, 2, 1026, 34737, 7, 0, 3072, 0, 1, 32633)),
    (34737, "s", 0, "UTM 33|"),
]


def write_model(directory, source_count=None, numbers=None):
    """Without `source_count`, the model takes 8-bit RGB."""
    count = len(numbers or range(source_count or 3))
    encoding = create_index_encoding([*"abcde"[:count]], [(9, 99, n) for n in range(count)])
    statistics = {"band_mean": [9] * count, "band_std": [9000] * count} if source_count else {}
    if source_count:
        mean, std = statistics.values()
        encoding.bands = BandEncoding(
            numbers=numbers, source_counts=[source_count], dtype="uint16", mean=mean, std=std
        )
    architecture = Architecture(num_classes=count, convention="timm", **statistics)
    metadata = ModelMetadata(architecture=architecture, encoding=encoding)
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        largest ({"float" if source_count else "uint8"}[b, h, w, {count}] pixels)
            => (int64[b, h, w] classes, float[b, h, w, {count}] scores) {{
            scores = Cast<to = 1>(pixels)
            classes = ArgMax<axis = 3, keepdims = 0>(scores)
        }}""")
    onnx.helper.set_model_props(model, {"deeplab.json": metadata.model_dump_json()})
    onnx.save(model, directory / "model.onnx")
    return directory / "model.onnx"


@pytest.mark.parametrize(
    "options",
    [
        {"tile": (32, 48), "compression": "zlib", "predictor": 2},
        {"rowsperstrip": 7, "compression": "lzw", "planarconfig": "separate"},
        {"tile": (16, 16), "planarconfig": "separate", "bigtiff": True},
        {"byteorder": ">"},
    ],
)
def test_geotiff_is_read_by_windows_and_keeps_its_georeference(cli, tmp_path, monkeypatch, options):
    monkeypatch.setattr(tiff, "MAX_UNWINDOWED_BYTES", 20_000)
    monkeypatch.setattr(tiff, "MAX_PAGE_BYTES", 20_000)  # so a read of the whole image fails
    image = np.random.default_rng(0).integers(1, 2**16, (301, 203, 4), np.uint16)
    expected = image[..., [3, 0]].argmax(2)
    image[90:150, 70:], expected[90:150, 70:] = 0, 255
    array = np.moveaxis(image, 2, 0) if "planarconfig" in options else image
    tags = [*GEOREFERENCE, (42113, "s", 0, "0")]
    tifffile.imwrite(path := tmp_path / "a.tiff", array, extratags=tags, **CONTIGUOUS | options)
    model = write_model(tmp_path, 4, [4, 1])
    cli("predict", model, path, "--out", tmp_path / "out", "--tile", 128, "--overlay")
    assert sorted(p.name for p in (tmp_path / "out").iterdir()) == ["a.tif", "a_overlay.png"]
    with tifffile.TiffFile(tmp_path / "out/a.tif") as actual, tifffile.TiffFile(path) as source:
        assert (actual.asarray() == expected).all() and actual.pages.first.nodata == 255
        assert actual.geotiff_metadata == source.geotiff_metadata
        assert actual.geotiff_metadata["ProjectedCSTypeGeoKey"] == 32633
    assert (deeplab.load(model).segment(path) == expected).all()


@pytest.mark.parametrize(("dtype", "compression"), [("uint8", "jpeg"), ("uint16", "zstd")])
def test_windows_of_an_rgb_model_equal_the_whole_image(tmp_path, monkeypatch, dtype, compression):
    image = create_random_image(0, 300, 200).astype(dtype)
    image[:150] //= 4  # a window's own range would differ from the file's
    options = {"photometric": "rgb", "tile": (32, 32), "compression": compression}
    tifffile.imwrite(path := tmp_path / "a.tif", image, **options)
    model = deeplab.load(write_model(tmp_path), tile=128)
    expected = model.probabilities(model.read_image(path))
    monkeypatch.setattr(tiff, "MAX_UNWINDOWED_BYTES", 20_000)
    assert tiff.find_windowed_size(path, None) == (300, 200)
    assert np.array_equal(model.probabilities(path), expected)


def test_stack_gives_a_stack_and_other_outputs_for_each_page(cli, tmp_path):
    stack = np.stack([create_bands(2, seed=seed) for seed in range(5)])
    tifffile.imwrite(path := tmp_path / "a.tif", np.moveaxis(stack, 3, 1), imagej=True)
    out = tmp_path / "out"
    cli("predict", write_model(tmp_path, 2), path, "--out", out, "--overlay", "--probabilities")
    assert np.array_equal(tifffile.imread(out / "a.tif"), stack.argmax(3))
    assert (np.load(out / "a#4.npy").argmax(2) == stack[3].argmax(2)).all()
    assert Image.open(out / "a#5_overlay.png").size == (64, 48)


def test_pages_and_arrays_are_the_source_bands_of_a_model(cli, tmp_path):
    image, model = create_bands(5), write_model(tmp_path, 5, [5, 2])
    tifffile.imwrite(tmp_path / "a.tif", np.moveaxis(image, 2, 0))
    cli("predict", model, tmp_path / "a.tif", "--out", tmp_path)
    expected = image[..., [4, 1]].argmax(2)
    assert np.array_equal(Image.open(tmp_path / "a.png"), expected)
    image = np.float32(image)
    image[3, 4, 1], expected[3, 4] = np.nan, 255
    assert np.array_equal(deeplab.load(model).segment(image), expected)


def test_wrong_bands_are_rejected_by_name_and_leave_no_output(cli, tmp_path):
    source = save_image(tmp_path / "in/photo.png", create_random_image(0)).parent
    for name, image in {"ok": create_bands(4), "five": create_bands(5)}.items():
        tifffile.imwrite(source / f"{name}.tif", image, **CONTIGUOUS)
    for dtype in ("uint16", "uint8"):
        tifffile.imwrite(source / "stack.tif", create_bands(4, dtype), append=True, **CONTIGUOUS)
    command = ("predict", write_model(tmp_path, 4), source, "--out", tmp_path / "out")
    message = cli(*command, status=2).err
    assert "five.tif: has 5 uint16 bands, but the model takes 4 uint16 bands" in message
    assert "photo.png: has 3 uint8 bands" in message and "stack.tif: has 4 uint8" in message
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["ok.png"]


def test_tiff_mask_replaces_only_its_own_output(cli, tmp_path):
    image, model, out = create_random_image(0), write_model(tmp_path), tmp_path / "out"
    tifffile.imwrite(tmp_path / "a.tif", image, extratags=GEOREFERENCE)
    for _ in range(2):  # the first mask is not an input of the second command
        cli("predict", model, tmp_path, "--out", out)
    assert [path.name for path in out.iterdir()] == ["a.tif"]
    assert np.array_equal(Image.open(out / "a.tif"), image.argmax(2))
    message = cli("predict", model, tmp_path / "a.tif", "--out", tmp_path, status=2).err
    assert "a.tif: was not written" in message
    assert np.array_equal(tifffile.imread(tmp_path / "a.tif"), image)
