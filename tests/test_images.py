import os
import subprocess
import sys
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from deeplab import images
from deeplab.commands.predict import list_input_files
from deeplab.errors import InputError
from deeplab.system import map_in_threads
from tests.datasets.builders import build_png, read_rgb
from tests.support import ROOT, create_random_image


def test_import_keeps_pillows_size_limit():
    code = (
        "from PIL import Image; limit = Image.MAX_IMAGE_PIXELS; import deeplab.images; "
        "assert Image.MAX_IMAGE_PIXELS == limit"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_decoding_uses_its_own_limit_and_restores_pillows(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    expected = create_random_image(0)
    data = images.encode_png(expected)
    for actual in map_in_threads(lambda name: images.decode_rgb(data, name), range(200), 8):
        assert (actual == expected).all()
    with pytest.raises(InputError, match=r"a\.png"):
        images.decode_rgb(data[:99], "a.png")
    assert Image.MAX_IMAGE_PIXELS == 100


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [20_001, 60_000])
def test_size_limit_is_checked_from_the_header(side):
    assert images.open_image(build_png(20_000, 20_000, 8, 0, b""), "a.png").width == 20_000
    with pytest.raises(InputError, match=r"a\.png.*400 megapixels"):
        images.open_image(build_png(side, side, 8, 0, zlib.compress(b"")), "a.png")


def test_color_under_transparent_pixels_is_not_used():
    for color in (0, 99):
        image = np.uint8([[[color, color, color, 0], [9, 9, 9, 255], [0, 0, 0, 51]]])
        actual = images.decode_rgb(images.encode_png(image), "a.png")
        assert actual[0, :, 0].tolist() == [255, 9, 204]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_tiff_orientation_agrees_with_pillow(tmp_path, orientation):
    array = create_random_image(0)
    tags = [(274, "H", 1, orientation)]
    tifffile.imwrite(tmp_path / "a.tif", np.uint16(array), photometric="rgb", extratags=tags)
    (image := Image.fromarray(array)).getexif()[274] = orientation
    actual = read_rgb(tmp_path / "a.tif", (0, 255))
    assert np.array_equal(actual, ImageOps.exif_transpose(image))


@pytest.mark.parametrize(
    ("shape", "options", "cause"),
    [((2, 48, 64), {}, "2 pages"), ((48, 64, 5), {"planarconfig": "contig"}, "5 uint8 bands")],
)
def test_rgb_decoding_drops_no_page_or_band(tmp_path, shape, options, cause):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros(shape, np.uint8), **options)
    with pytest.raises(InputError, match=f"a.tif: has {cause}"):
        read_rgb(tmp_path / "a.tif", None)


def test_heic_is_listed_and_rejected_by_name(tmp_path):
    (path := tmp_path / "a.HEIC").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    assert list_input_files([tmp_path], tmp_path / "out") == [path]
    with pytest.raises(InputError, match=r"a\.HEIC: .*Convert it to JPEG"):
        read_rgb(path, None)


def test_fifo_is_rejected(tmp_path):
    os.mkfifo(tmp_path / "a.png")
    with pytest.raises(InputError, match="not a regular file"):
        read_rgb(tmp_path / "a.png", None)


@pytest.mark.parametrize(("pixel_range", "expected"), [(None, [0, 255]), ((0, 510), [50, 150])])
def test_high_bit_depth_is_scaled_from_pixel_range_or_own_range(pixel_range, expected):
    data = images.encode_png(np.uint16([[100, 300]]))
    assert images.decode_rgb(data, "a.png", pixel_range)[0, :, 0].tolist() == expected
