"""The default backbone's download, against a loopback server."""

import dataclasses
import hashlib
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import h5py
import numpy as np
import pytest
from keras.src.applications import resnet as keras_resnet

from deeplab.checkpoints.run_directory import RunDirectory
from deeplab.datasets.synthetic import write_shapes
from deeplab.model import downloads
from deeplab.model.backbones import BACKBONES
from deeplab.tf_compat import tf


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.request_count += 1
        self.send_response(200)
        self.send_header("Content-Length", str(len(self.server.body)))
        self.end_headers()
        time.sleep(self.server.delay)
        self.wfile.write(self.server.body[: self.server.byte_limit])

    def log_message(self, *_):
        pass


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Serve `body` as resnet_v2_50's pretrained file."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.request_count, server.handle_error = 0, lambda *_: None
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("KERAS_HOME", str(tmp_path / "keras"))
    monkeypatch.setenv("no_proxy", "*")

    def configure(body, md5=None, byte_limit=None, delay=0):
        server.body, server.byte_limit, server.delay = body, byte_limit, delay
        url = f"http://127.0.0.1:{server.server_port}/notop.h5"
        file = downloads.UrlFile(url, md5 or hashlib.md5(body).hexdigest())
        backbone = dataclasses.replace(BACKBONES["resnet_v2_50"], pretrained_file=file)
        monkeypatch.setitem(BACKBONES, "resnet_v2_50", backbone)
        return server

    yield configure
    server.shutdown()
    server.server_close()


def write_legacy_h5(model, path):
    """Keras 2's layout: a group for each layer, with datasets named `LAYER/WEIGHT:0`."""
    with h5py.File(path, "w") as file:
        file.attrs["layer_names"] = np.bytes_([layer.name for layer in model.layers])
        file.attrs["backend"], file.attrs["keras_version"] = b"tensorflow", b"2.2.0"
        for layer in model.layers:
            group = file.create_group(layer.name)
            names = [f"{layer.name}/{weight.name}:0" for weight in layer.weights]
            group.attrs["weight_names"] = np.array(names, "S")
            for name, weight in zip(names, layer.weights, strict=True):
                group[name] = weight.numpy()


def test_default_backbone_downloads_and_trains(cli, serve, tmp_path):
    model = tf.keras.applications.ResNet50V2(weights=None, include_top=False)
    write_legacy_h5(model, tmp_path / "served.h5")
    server = serve((tmp_path / "served.h5").read_bytes())
    source = write_shapes(tmp_path / "data", {"train": 4, "val": 1}, (64, 48))
    flags = ("--steps", 1, "--crop-size", 33, "--set", "freeze=backbone")
    cli("train", "--data", source, "--out", tmp_path / "run", *flags)
    arrays = RunDirectory(tmp_path / "run").checkpoints.load("best").arrays
    actual = arrays["resnet_v2_50/block3/unit_5/bottleneck_v2/conv2/weights"]
    assert (actual == model.get_layer("conv4_block5_2_conv").kernel.numpy()).all()
    assert server.request_count == 1


@pytest.mark.parametrize(
    ("fault", "cause"),
    [({"byte_limit": 500}, "truncated"), ({"md5": "0" * 32}, "MD5"), ({"delay": 1}, "timed out")],
)
def test_failed_download_leaves_no_file(cli, serve, shapes, tmp_path, monkeypatch, fault, cause):
    monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", 0.2 if "delay" in fault else 30)
    serve(bytes(1000), **fault)
    message = cli("train", "--data", shapes, "--out", tmp_path / "run", status=2).err
    assert cause in message and "--weights none" in message and "resnet_v1_50" in message
    assert {path.suffix for path in (tmp_path / "keras/models").iterdir()} <= {".lock"}


def test_concurrent_jobs_download_once_and_replace_a_corrupt_file(serve):
    server, file = serve(b"weights", delay=0.2), BACKBONES["resnet_v2_50"].pretrained_file
    with ThreadPoolExecutor() as executor:
        (path,) = {*executor.map(lambda _: file.download(), range(2))}
    assert server.request_count == 1
    path.write_bytes(b"corrupt")
    assert file.download().read_bytes() == b"weights"


@pytest.mark.parametrize("name", BACKBONES)
def test_pretrained_files_are_pinned(name):
    if isinstance(file := BACKBONES[name].pretrained_file, downloads.HubFile):
        assert re.fullmatch("[0-9a-f]{40}", file.revision)
    else:
        model = f"resnet{name.rpartition('_')[2]}v2"
        assert file.md5 == keras_resnet.WEIGHTS_HASHES[model][1]
        assert file.url.startswith(f"{keras_resnet.BASE_WEIGHTS_PATH}{model}_weights")
