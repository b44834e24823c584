"""Times segmentation-models-pytorch's DeepLab v3, channels last, in the CPU's fastest precision.

Run it from a separate environment, with that package, onnx, onnxscript and onnxruntime.

python pytorch_baseline.py step|predict|start [SETTINGS_AS_JSON]
"""

import json
import re
import statistics
import sys
import tempfile
import timeit
from pathlib import Path

import segmentation_models_pytorch as smp
import torch

IMAGE_SIZE = 512  # the network requires a multiple of 16


def select_precision() -> str:
    """Apply deeplab's rule. Without bfloat16 instructions, bfloat16 is emulated and slow."""
    cpu_info = Path("/proc/cpuinfo")
    has_bfloat16 = cpu_info.exists() and re.search(r"\b(avx512|amx)_bf16\b", cpu_info.read_text())
    return "bfloat16" if has_bfloat16 else "float32"


def create_autocast(precision: str | None = None) -> torch.autocast:
    return torch.autocast("cpu", torch.bfloat16, (precision or select_precision()) == "bfloat16")


def measure_median_seconds(function) -> float:
    return statistics.median(timeit.repeat(function, number=1, repeat=7)[2:])


def create_network(backbone="resnet_v2_50", output_stride=16, decoder=False, num_classes=21):
    """DeepLabV3Plus has separable convolutions, and so far fewer FLOPs than deeplab's decoder."""
    return (smp.DeepLabV3Plus if decoder else smp.DeepLabV3)(
        f"resnet{backbone.rpartition('_')[2]}",
        encoder_weights=None,
        encoder_output_stride=output_stride,
        decoder_atrous_rates=[rate * 16 // output_stride for rate in (6, 12, 18)],
        classes=num_classes,
    ).to(memory_format=torch.channels_last)


def create_images(batch_size: int) -> torch.Tensor:
    return torch.randn(batch_size, 3, IMAGE_SIZE, IMAGE_SIZE).to(memory_format=torch.channels_last)


def measure_step(batch_size=4, precision=None, num_classes=21, **settings) -> dict:
    network = create_network(num_classes=num_classes, **settings)
    forward = create_autocast(precision)(network)
    optimizer = torch.optim.Adam(network.parameters(), 1e-5, fused=True)
    images = create_images(batch_size)
    labels = torch.randint(num_classes, (batch_size, IMAGE_SIZE, IMAGE_SIZE))

    def run_step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(forward(images).float(), labels).backward()
        optimizer.step()

    return {"images_per_s": batch_size / measure_median_seconds(run_step)}


@torch.inference_mode()
@create_autocast()
def segment_images(network: torch.nn.Module, images: torch.Tensor) -> torch.Tensor:
    return network(images).float().argmax(1)


def predict_once() -> dict:
    """A lower bound on start-up time: it reads no weights and no image file."""
    segment_images(create_network().eval(), create_images(1))
    return {}


def measure_prediction() -> dict:
    import onnxruntime

    network, images = create_network().eval(), create_images(1)
    metrics = {"forward_ms": 1000 * measure_median_seconds(lambda: segment_images(network, images))}
    with tempfile.TemporaryDirectory() as directory:
        inputs, path = images.contiguous(), f"{directory}/baseline.onnx"
        metrics["export_s"] = timeit.timeit(
            lambda: torch.onnx.export(network, (inputs,), path, input_names=["x"], verbose=False),
            number=1,
        )
        onnxruntime.disable_telemetry_events()
        session = onnxruntime.InferenceSession(path)
        metrics["onnx_ms"] = 1000 * measure_median_seconds(
            lambda: session.run(None, {"x": inputs.numpy()})[0].argmax(1)
        )
    return metrics


CASES = {"step": measure_step, "predict": measure_prediction, "start": predict_once}

if __name__ == "__main__":
    print(json.dumps(CASES[sys.argv[1]](**json.loads(sys.argv[2] if sys.argv[2:] else "{}"))))
