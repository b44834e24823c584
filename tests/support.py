import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

ROOT = Path(__file__).parent.parent
SMALL_MODEL = ("--backbone", "resnet_v1_18", "--weights", "none")


def start_process(*arguments, **environment):
    """Start `python ARGUMENTS` in the project's directory."""
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_for_exit(process, status=0):
    try:
        output, _ = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def create_cluster_configs(world_size):
    """Return a TF_CONFIG for each of `world_size` workers on loopback."""
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(world_size)]
    addresses = [f"127.0.0.1:{server.getsockname()[1]}" for server in sockets]
    for server in sockets:
        server.close()
    tasks = [{"type": "worker", "index": rank} for rank in range(world_size)]
    return [json.dumps({"cluster": {"worker": addresses}, "task": task}) for task in tasks]


def read_metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def save_image(path, array, palette=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(array)
    if palette is not None:
        image.putpalette(np.array(palette, np.uint8).tobytes())
    image.save(path, **options)
    return path


def create_random_image(seed, height=48, width=64):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def create_block_mask(seed, num_classes, height=48, width=64):
    """Return labels in 16x16 blocks. Every class is present if there are enough blocks."""
    blocks = np.resize(np.arange(num_classes, dtype=np.uint8), (height // 16) * (width // 16))
    blocks = np.random.default_rng(seed).permutation(blocks).reshape(height // 16, -1)
    return blocks.repeat(16, 0).repeat(16, 1)


def compute_relative_error(actual, expected):
    return np.abs(np.asarray(actual) - expected).max() / np.abs(expected).max()
