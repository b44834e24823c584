import errno
import io
import os
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
import tifffile
from PIL import Image

from deeplab.config import DatasetConfig
from deeplab.datasets import record_writer, tfrecord
from deeplab.datasets.prepare import prepare_dataset
from deeplab.datasets.record_dataset import RecordDataset
from deeplab.errors import InputError
from tests.datasets.builders import build_png, encode_chunk, write_pair
from tests.support import create_block_mask, create_random_image, save_image


def test_tensorflow_reads_the_records_and_jpeg_bytes_are_copied(prepare, source):
    image = write_pair(source, "a", 0, "val")
    actual = prepare()
    (record,) = tf.data.TFRecordDataset(
        str(actual.dataset.directory / "val-00000-of-00001.tfrecord")
    )
    features = tf.train.Example.FromString(record.numpy()).features.feature
    assert len(features) == 8 and features["image/width"].int64_list.value == [64]
    assert features["image/encoded"].bytes_list.value == [image.read_bytes()]
    assert (
        actual.dataset.metadata.splits["val"].class_pixel_counts
        == np.bincount(create_block_mask(0, 3).ravel()).tolist()
    )


def test_all_errors_are_reported_together(prepare, source):
    paths = [write_pair(source, name, seed) for seed, name in enumerate("abcdef")]
    (source / "classes.txt").write_text("x\ny\nz")
    paths[0].write_bytes(paths[0].read_bytes()[:900])
    paths[1].write_bytes(b"")
    save_image(source / "masks/c.png", create_block_mask(0, 3, 32, 32))
    save_image(source / "masks/d.png", create_block_mask(0, 4))
    paths[4].write_bytes(build_png(30_000, 30_000, 8, 0, b""))
    message = prepare(status=2)
    for expected in ("a.jpg", "b.jpg", "c.png", "32x32", "d.png", "400 megapixels"):
        assert expected in message
    assert "f.jpg" not in message


def test_band_and_class_limits_are_enforced(prepare, source):
    image = write_pair(source, "a", 0)
    write_pair(source, "b", 1)
    tifffile.imwrite(image, np.zeros((48, 64, 33), np.uint8), planarconfig="contig")
    assert "a.jpg: has 33 bands; the limit is 32" in prepare(status=2)
    (source / "classes.txt").write_text("\n".join(f"c{n}" for n in range(256)))
    image.unlink()
    assert "limit is 255" in prepare(status=2)


def test_image_in_val_is_removed_from_train(prepare, source):
    (
        write_pair(source, "a", 0, "train"),
        write_pair(source, "copy", 1, "train"),
        write_pair(source, "b", 1, "val"),
    )
    actual = prepare()
    assert actual.splits["train"] == ["images/train/a.jpg"] and "copy.jpg" in actual.out


@pytest.mark.parametrize(
    ("mode", "image_format"), [("L", "PNG"), ("RGBA", "PNG"), ("CMYK", "TIFF"), ("P", "GIF")]
)
def test_image_is_decoded_by_content_not_extension(prepare, source, mode, image_format):
    image = Image.fromarray(create_random_image(0)).convert(mode)
    image.save(write_pair(source, "a", 0), image_format)
    assert (prepare().images["images/a.jpg"] == np.asarray(image.convert("RGB"))).all()


def test_high_bit_depth_images_share_one_pixel_range(prepare, source):
    ramp = np.linspace(0, 1, 48 * 64).reshape(48, 64)
    save_image(write_pair(source, "a", 0), (ramp * 4000).astype(np.uint16), format="TIFF")
    color = np.dstack([ramp * 1000, ramp * 500, ramp * 0]).astype(">u2")
    rows = b"".join(b"\0" + row.tobytes() for row in color)
    write_pair(source, "b", 1).write_bytes(build_png(64, 48, 16, 2, zlib.compress(rows)))
    actual = prepare()
    assert actual.dataset.encoding.pixel_range == (0, 4000)
    assert actual.images["images/a.jpg"][-1, -1].tolist() == [255] * 3
    assert np.abs(actual.images["images/b.jpg"] - color * (255 / 4000)).max() <= 0.51


@pytest.mark.parametrize("is_unrotated", [False, True])
@pytest.mark.parametrize(("tag", "rotation_count"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation_keeps_image_and_mask_aligned(
    prepare, source, tag, rotation_count, is_unrotated
):
    labels, exif = create_block_mask(0, 3), Image.Exif()
    exif[274] = tag
    save_image(source / "images/a.png", np.rot90(labels * 100, rotation_count), exif=exif)
    save_image(source / "masks/a.png", np.rot90(labels, rotation_count * is_unrotated))
    flags = ("--mask-orientation", "stored" if is_unrotated else "upright") if tag == 3 else ()
    if flags:
        assert "--mask-orientation" in prepare(status=2)
    actual = prepare(*flags)
    assert (actual.labels["images/a.png"] == labels).all()
    assert (actual.images["images/a.png"][..., 0] == labels * 100).all()


def test_names_are_escaped_in_report(prepare, source):
    write_pair(source, "<img src=x>", 0)
    (source / "classes.txt").write_text("<script>\nb\nc")
    report = (prepare().dataset.directory / "report.html").read_text()
    assert "&lt;script&gt;" in report and "<script>" not in report and "<img src=x>" not in report


def test_interrupted_prepare_leaves_no_output(prepare, source, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    write_pair(source, "a", 0)
    monkeypatch.setattr(record_writer, "create_record", interrupt)
    prepare(status=130)
    assert {path.name for path in source.with_name("out").iterdir()} <= {".prepare.lock"}


def test_output_directory_with_other_files_is_rejected(cli, source):
    write_pair(source, "a", 0)
    assert "contains other files" in cli("prepare", source, "--out", source, status=2).err


@pytest.mark.parametrize("name", ["report.html", "test-00000-of-00001.tfrecord", "test-index.npy"])
def test_foreign_file_with_an_output_name_is_never_replaced(cli, prepare, source, name):
    write_pair(source, "a", 0)
    path = prepare().dataset.directory / name
    path.write_text("the user's file")
    assert str(path) in cli("prepare", source, "--out", path.parent, status=2).err
    assert path.read_text() == "the user's file"


def test_foreign_records_are_never_replaced(prepare, source):
    write_pair(source, "a", 0)
    (output_directory := source.with_name("out")).mkdir()
    np.save(output_directory / "train-index.npy", np.arange(3))
    (output_directory / "train-00000-of-00001.tfrecord").write_text("the user's file")
    assert "train-00000-of-00001.tfrecord" in prepare(status=2)


def test_second_prepare_replaces_only_its_own_outputs(prepare, source):
    image = write_pair(source, "a", 0, "test")
    write_pair(source, "b", 1, "val")
    directory = prepare().dataset.directory
    (directory / "notes.txt").write_text("kept")
    image.unlink()
    assert [*prepare().splits] == ["val"]
    assert not [*directory.glob("test-*")] and (directory / "notes.txt").read_text() == "kept"


def test_concurrent_jobs_share_one_output_directory(source, tmp_path):
    for seed in range(20):
        write_pair(source, seed, seed)
    with ThreadPoolExecutor(4) as executor:
        arguments = source, tmp_path / "out", DatasetConfig()
        jobs = [executor.submit(prepare_dataset, *arguments) for _ in range(4)]
    assert len({job.result().digest for job in jobs}) == 1
    RecordDataset(tmp_path / "out").verify_split("train", "")


def test_write_failure_names_the_output_directory(prepare, source, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_pair(source, "a", 0)
    monkeypatch.setattr(np, "save", fail)
    assert f"{source.with_name('out')}: cannot be written (No space" in prepare(status=1)


def test_file_names_need_not_be_utf8(prepare, source):
    write_pair(source, os.fsdecode(b"a\xff"), 0)
    save_image(source / os.fsdecode(b"images/unlabeled\xff.jpg"), create_random_image(1))
    assert [*prepare().labels] == ["images/a?.jpg"]


def test_masks_path_may_be_relative_to_the_working_directory(prepare, source, monkeypatch):
    for seed in range(2):
        save_image(source / f"photos/{seed}.png", create_random_image(seed))
        save_image(source / f"drawn/{seed}.png", create_block_mask(seed, 3))
    monkeypatch.chdir(source.parent)
    actual = prepare("--masks", "source/drawn")
    assert sorted(actual.images) == ["photos/0.png", "photos/1.png"]
    assert (actual.images["photos/1.png"] == create_random_image(1)).all()
    assert (actual.labels["photos/1.png"] == create_block_mask(1, 3)).all()


@pytest.mark.parametrize("name", ["dataset.json", "val-index.npy", "val-00000-of-00001.tfrecord"])
def test_corrupt_file_raises_input_error_and_can_be_prepared_again(prepare, source, name):
    write_pair(source, "a", 0, "val"), write_pair(source, "b", 1, "val")
    expected = prepare()
    path, random = expected.dataset.directory / name, np.random.default_rng(0)
    original = path.read_bytes()
    for offset in random.integers(len(original), size=200):
        path.write_bytes(original[:offset] + random.bytes(1) + original[offset + 1 :])
        try:
            dataset = RecordDataset(path.parent)
            dataset.verify_split("val", "")
        except InputError as error:
            assert str(path.parent) in str(error)
        else:
            assert (dataset.read_sample("val", 1).labels == create_block_mask(1, 3)).all()
            assert dataset.indexes["val"][["height", "width"]].tolist() == [(48, 64)] * 2
    path.write_bytes(original[:-9])
    with pytest.raises(InputError, match=name):
        RecordDataset(path.parent).verify_split("val", "")
    assert prepare().dataset.digest == expected.dataset.digest


def test_digest_depends_on_content_and_not_on_compression(prepare, source, monkeypatch):
    write_pair(source, "a", 0, "val")
    expected = prepare().dataset
    monkeypatch.setattr(record_writer, "encode_png", lambda array: encode_image(array, "PNG"))
    actual = prepare().dataset
    assert actual.metadata.splits["val"].shards != expected.metadata.splits["val"].shards
    assert actual.digest == expected.digest
    digests = {actual.digest}
    save_image(source / "masks/val/a.png", create_block_mask(0, 3)[::-1])  # equal pixel counts
    digests.add(prepare().dataset.digest)
    save_image(source / "images/val/a.jpg", create_random_image(1))
    digests.add(prepare().dataset.digest)
    (source / "classes.txt").write_text("x\ny\nz")
    assert len(digests | {prepare().dataset.digest}) == 4


def encode_image(array, image_format, **options):
    Image.fromarray(array).save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def create_image_variants():
    """Return files that Pillow decodes: those that must be copied, and the unusual ones."""
    array = create_random_image(0)
    rows = b"".join(b"\0" + row.tobytes() for row in array)
    stream, jpeg, png = zlib.compress(rows), encode_image(array, "JPEG"), encode_image(array, "PNG")
    progressive = encode_image(array, "JPEG", progressive=True)
    frames = {"save_all": True, "append_images": [Image.fromarray(255 - array)]}
    standard = {
        "jpeg": jpeg,
        "progressive": progressive,
        "gray jpeg": encode_image(array[..., 0], "JPEG"),
        "restart markers": encode_image(array, "JPEG", restart_marker_blocks=1),
        "jpeg trailer": jpeg + b"trailer",
        "png": png,
        "gray png": encode_image(array[..., 0], "PNG"),
        "png trailer": png + b"trailer",
        "gamma": build_png(64, 48, 8, 2, stream, encode_chunk(b"gAMA", (100_000).to_bytes(4))),
    }
    unusual = {
        "no end marker": jpeg[:-2] + bytes(64),
        "missing scans": progressive[: progressive.rindex(b"\xff\xda")] + b"\xff\xd9",
        "arithmetic": jpeg.replace(b"\xff\xc0", b"\xff\xc9", 1),
        "no IEND": png[:-12],
        "bad IEND checksum": png[:-4] + bytes(4),
        "bad IDAT checksum": png[:-16] + bytes(4) + png[-12:],
        "no zlib checksum": build_png(64, 48, 8, 2, stream[:-4]),
        "extra rows": build_png(64, 48, 8, 2, zlib.compress(rows * 2)),
        "unknown critical chunk": build_png(64, 48, 8, 2, stream, encode_chunk(b"ABCD", b"")),
        "tRNS": encode_image(array, "PNG", transparency=(1, 2, 3)),
        "2-bit": build_png(64, 48, 2, 0, zlib.compress((b"\0" + bytes(range(16))) * 48)),
        "apng": encode_image(array, "PNG", **frames),
    }
    return standard, unusual


STANDARD_IMAGES, UNUSUAL_IMAGES = create_image_variants()


@pytest.mark.parametrize("variant", STANDARD_IMAGES | UNUSUAL_IMAGES)
def test_tensorflow_decodes_stored_image_to_pillows_pixels(prepare, source, variant):
    data = (STANDARD_IMAGES | UNUSUAL_IMAGES)[variant]
    write_pair(source, "a", 0, "val").write_bytes(data)
    (stored,) = prepare().dataset.read_features("val", 0, tfrecord.IMAGE_KEY)
    actual = tf.io.decode_jpeg(stored, channels=3, dct_method="INTEGER_ACCURATE")
    assert np.array_equal(actual, Image.open(io.BytesIO(data)).convert("RGB"))
    assert (stored == data) == (variant in STANDARD_IMAGES)
