"""A small valid dataset in each layout, as {relative path: content}."""

import base64
import io
import itertools
import json

import numpy as np
import tifffile
from pycocotools import mask as coco_mask
from scipy.io import savemat

from deeplab.datasets.tfrecord import IMAGE_KEY, MASK_KEY, NAME_KEY, encode_record
from deeplab.images import encode_png
from tests.support import create_block_mask, create_random_image, save_image

IMAGE, MASK = create_random_image(0), create_block_mask(0, 3)
PATCH = np.uint8(MASK == 1)


def write_files(root, contents):
    """Arrays become images, and dicts and lists become JSON."""
    for name, content in contents.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, np.ndarray):
            save_image(path, content)
        else:
            content = content if isinstance(content, str | bytes) else json.dumps(content)
            path.write_bytes(content.encode() if isinstance(content, str) else content)


def encode_base64(image):
    return base64.b64encode(encode_png(image)).decode()


def encode_mat(mask):
    savemat(file := io.BytesIO(), {"GTcls": {"Segmentation": mask}}, do_compression=True)
    return file.getvalue()


def encode_stack(array, **options):
    tifffile.imwrite(file := io.BytesIO(), np.stack([array, array[::-1]]), **options)
    return file.getvalue()


def create_coco(*segmentations, name="dog", **image_fields):
    annotations = [
        {"id": index, "image_id": 1, "category_id": 1, "segmentation": segmentation}
        for index, segmentation in enumerate(segmentations or [[[1, 1, 30, 1, 30, 30]]])
    ]
    image = {"id": 1, "file_name": "a.jpg", "width": 64, "height": 48} | image_fields
    categories = [{"id": 1, "name": name, "supercategory": "animal"}]
    content = {"images": [image], "categories": categories, "annotations": annotations}
    return {"a.jpg": IMAGE, "coco.json": content}


def create_labelme(*shapes, **fields):
    default = {"label": "dog", "points": [[1, 1], [30, 9], [20, 30]]}
    content = {"shapes": [default | shape for shape in shapes or [{}]], "imagePath": "a.jpg"}
    return {"a.jpg": IMAGE, "labelme.json": content | fields}


def create_yolo(data_yaml):
    return {"images/a.jpg": IMAGE, "labels/a.txt": "0 .1 .1 .9 .1 .9 .9\n", "data.yaml": data_yaml}


def create_cvat(shapes, name="a.jpg"):
    labels = "".join(f"<label><name>{n}</name></label>" for n in ("dog", "cat"))
    image = f'<image id="0" name="{name}" width="64" height="48">{shapes}</image>'
    meta = f"<meta><job><labels>{labels}</labels></job></meta>"
    return {"images/a.jpg": IMAGE, "annotations.xml": f"<annotations>{meta}{image}</annotations>"}


def encode_brush(region):
    """Write each row's first pixel as a literal block, and all other values as repeats."""
    bits = f"{region.size * 4:032b}00111" + "0010" + "0011" + "0111" + "1111"
    for row in region * 255:
        bits += "000011" + f"{row[0]:08b}" * 4
        for value, run in itertools.groupby(row[1:]):
            bits += f"111{4 * len([*run]) - 1:016b}{value:08b}"
    return np.packbits([*map(int, bits)]).tolist()


def create_label_studio(*regions):
    size = {"original_width": 64, "original_height": 48}
    results = [size | {"id": key, "type": kind, "value": value} for key, kind, value in regions]
    annotations = [{"result": results}, {"result": [], "was_cancelled": True}]
    task = {"id": 1, "data": {"img": "/data/upload/3/0a1b2c3d-a.jpg"}, "annotations": annotations}
    return {"a.jpg": IMAGE, "tasks.json": [task, task | {"id": 2, "annotations": []}]}


def create_supervisely(*objects):
    classes = [{"title": name, "shape": "any"} for name in ("dog", "cat")]
    content = {"size": {"width": 64, "height": 48}, "objects": objects}
    return {"ds/img/a.jpg": IMAGE, "meta.json": {"classes": classes}, "ds/ann/a.jpg.json": content}


PAIR = {"images/a.jpg": IMAGE, "masks/a.png": MASK}
RAW_FEATURES = {"image_raw": IMAGE.tobytes(), "annotation_raw": MASK.tobytes()}
LAYOUTS = {
    "pairs": PAIR,
    "tiff": {"images/a.tif": np.uint16(IMAGE[..., 0]) * 9, "masks/a.tif": MASK},
    "stack": {
        "images/a.tif": encode_stack(np.float32(IMAGE), photometric="rgb", compression="lzw"),
        "masks/a.tif": encode_stack(MASK, imagej=True, metadata={"axes": "ZYX"}),
    },
    "png_bmp": {"images/a.png": IMAGE, "masks/a.bmp": MASK},
    "webp_gif": {"images/a.webp": IMAGE, "masks/a.gif": MASK},
    "coco": create_coco(
        [[1, 1, 30, 1, 30, 30]],
        {"size": [48, 64], "counts": [72, 1000, 2000]},
        {"size": [48, 64], "counts": coco_mask.encode(np.asfortranarray(PATCH))["counts"].decode()},
    ),
    "labelme": create_labelme(
        *({"shape_type": name} for name in ("polygon", "rectangle", "circle", "line", "point")),
        {"shape_type": "mask", "mask": encode_base64(PATCH)},
        imageWidth=64,
        imageHeight=48,
    ),
    "labelme_embedded": {
        "labelme.json": create_labelme(imageData=encode_base64(MASK))["labelme.json"]
    },
    "yolo": create_yolo("nc: 2\nnames:\n  0: cat\n  1: dog\n"),
    "cvat": create_cvat(
        '<polygon label="dog" points="1,1;30,9;20,30"/>'
        '<mask label="cat" rle="1, 5" left="2" top="3" width="3" height="2"/>'
    ),
    "label_studio": create_label_studio(
        ("a", "brushlabels", {"rle": encode_brush(PATCH), "brushlabels": ["dog"]})
    ),
    "supervisely": create_supervisely(
        {
            "classTitle": "dog",
            "geometryType": "bitmap",
            "bitmap": {"data": encode_base64(PATCH), "origin": [0, 0]},
        }
    ),
    "nnunet": {
        "imagesTr/a_0000.png": IMAGE,
        "labelsTr/a.png": MASK,
        "dataset.json": {"labels": {"background": 0, "dog": 1, "ignore": 2}},
    },
    "voc": {
        "JPEGImages/a.jpg": IMAGE,
        "SegmentationClass/a.png": MASK,
        "ImageSets/Segmentation/train.txt": "a\nb\n",
    },
    "sbd": {"img/a.jpg": IMAGE, "cls/a.mat": encode_mat(MASK), "train.txt": "a\n"},
    "tfrecords": {
        "train.tfrecord": encode_record(
            {IMAGE_KEY: encode_png(IMAGE), MASK_KEY: encode_png(MASK), NAME_KEY: b"a"}
        ),
        "val.tfrecord": encode_record(RAW_FEATURES | {"height": 48, "width": 64}),
    },
}
