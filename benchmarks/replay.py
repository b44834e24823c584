"""Replays export_step.py's program under JAX, checks it, and times it next to PyTorch.

It needs Python 3.12, NumPy and JAX, and for --peer also torch and torchvision. It needs neither
TensorFlow nor deeplab. Both sides time a whole update: forward pass, loss, gradients and Adam.
"""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

SAMPLE_SIZE = 256
# The relative error allowed in each part of the fingerprint, against float32 on the CPU.
TOLERANCE = {"float32": 0.01, "bfloat16": 0.15}


def create_batch(manifest: dict) -> list[np.ndarray]:
    """Inputs come from seeds, so that no large file has to be copied."""
    random, batch_size, size = np.random.RandomState(0), manifest["batch"], manifest["crop"]
    blocks = random.randint(0, manifest["classes"], (batch_size, *[size // 16 + 1] * 2))
    labels = blocks.repeat(16, 1).repeat(16, 2)[:, :size, :size].astype(np.uint8)
    colors = random.randint(0, 200, (batch_size, 1, 1, 3)) + labels[..., None] * [1, 2, -1]
    images = (colors + random.randint(0, 15, colors.shape)).clip(0, 255).astype(np.uint8)
    labels[:, :, :3] = 255
    return [images, labels]


def create_variables(manifest: dict) -> dict[str, np.ndarray]:
    random, variables = np.random.RandomState(1), {}
    for name, (shape, dtype, mean, deviation) in sorted(manifest["variables"].items()):
        noise = deviation * random.standard_normal(shape) if deviation else np.zeros(shape)
        variables[name] = (mean + noise).astype(dtype)
    return variables


def compute_fingerprint(before: dict, after: dict) -> dict[str, list[float]]:
    """Summarize one update. After it, Adam's first moment is a tenth of the gradient."""
    kernels = sorted(name for name in after if name.endswith("/weights"))
    variances = sorted(name for name in after if name.endswith("/moving_variance"))
    return {
        "loss": [float(after["counters"][1])],
        "gradient_norms": [float(np.linalg.norm(after[f"{name}/Adam"])) for name in kernels],
        "logits_gradient": after["DeepLab_v3/logits/weights/Adam"].ravel()[:SAMPLE_SIZE].tolist(),
        "update_norms": [float(np.linalg.norm(after[name] - before[name])) for name in kernels],
        "variances": [float(after[name].mean()) for name in variances],
    }


def measure_speed(step: Callable, wait: Callable, batch_size: int, on_gpu: bool) -> float:
    """Return images per second. On a GPU each timing covers 20 queued steps."""
    durations, step_count = [], 20 if on_gpu else 1
    for _ in range(7 if on_gpu else 3):
        start = time.perf_counter()
        for _ in range(step_count):
            step()
        wait()
        durations.append((time.perf_counter() - start) / step_count)
    return batch_size / statistics.median(durations[2:])


def replay_update(directory: Path, manifest: dict) -> dict:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs memory too
    import jax
    from jax.extend import backend

    jax.config.update("jax_enable_x64", True)  # the counters are float64
    device, start = jax.devices()[0], time.perf_counter()
    options = backend.get_compile_options(num_replicas=1, num_partitions=1)
    text = (directory / "step.mlir").read_text()
    program = device.client.compile_and_load(text, [device], options)
    compile_seconds = time.perf_counter() - start
    initial = create_variables(manifest)
    batch = [x.reshape(manifest["accumulate"], -1, *x.shape[1:]) for x in create_batch(manifest)]
    batch = jax.device_put(batch, device)
    variables = {name: jax.device_put(initial[name].copy(), device) for name in manifest["inputs"]}

    def step() -> None:
        outputs = program.execute([*batch, *variables.values()])
        variables.update(zip(manifest["outputs"], outputs, strict=True))

    step()
    actual = compute_fingerprint(initial, {k: np.array(v) for k, v in variables.items()})
    errors = {
        key: float(np.linalg.norm(np.subtract(actual[key], value)) / np.linalg.norm(value))
        for key, value in manifest["expected"].items()
    }
    on_gpu = device.platform != "cpu"
    speed = measure_speed(step, lambda: jax.block_until_ready(variables), manifest["batch"], on_gpu)
    memory = program.get_compiled_memory_stats()
    return {
        "device": device.device_kind,
        "compile_s": compile_seconds,
        "images_per_s": speed,
        "gib": (memory.temp_size_in_bytes + memory.argument_size_in_bytes) / 2**30,
        "errors": errors,
    }


def measure_pytorch(manifest: dict, is_compiled: bool) -> float:
    import torch
    from torchvision.models import resnet50
    from torchvision.models._utils import IntermediateLayerGetter
    from torchvision.models.segmentation.deeplabv3 import DeepLabHead, DeepLabV3

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark = True
    backbone = resnet50(replace_stride_with_dilation=[False, False, True])
    head = DeepLabHead(2048, manifest["classes"], atrous_rates=(6, 12, 18))
    network = DeepLabV3(IntermediateLayerGetter(backbone, {"layer4": "out"}), head)
    network.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(network.parameters(), 1e-5, fused=True)
    images, labels = (torch.from_numpy(array).to(device) for array in create_batch(manifest))

    def compute_loss() -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, manifest["precision"] == "bfloat16"):
            logits = network(images.permute(0, 3, 1, 2) / 255)["out"]
        return torch.nn.functional.cross_entropy(logits.float(), labels.long(), ignore_index=255)

    forward = torch.compile(compute_loss) if is_compiled else compute_loss

    def step() -> None:
        optimizer.zero_grad()
        forward().backward()
        optimizer.step()

    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    return measure_speed(step, wait, manifest["batch"], device == "cuda")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--peer", nargs="*", choices=("eager", "compiled"), default=[])
    arguments = parser.parse_args()
    manifest = json.loads((arguments.directory / "step.json").read_text())
    figures = replay_update(arguments.directory, manifest)
    print(json.dumps(figures), flush=True)
    for mode in arguments.peer:
        speed = measure_pytorch(manifest, mode == "compiled")
        print(json.dumps({"pytorch": mode, "images_per_s": speed}), flush=True)
    if not all(error < TOLERANCE[manifest["precision"]] for error in figures["errors"].values()):
        sys.exit("The replay disagrees with TensorFlow's result on the CPU.")


if __name__ == "__main__":
    main()
