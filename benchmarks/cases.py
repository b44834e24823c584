"""Measurements through the Python API. run.py starts each in a separate process.

python benchmarks/cases.py FUNCTION ARGUMENTS_AS_JSON
"""

import json
import statistics
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import deeplab


def measure_seconds(function) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_median_seconds(function, min_total_seconds: float = 4) -> float:
    function()  # warm-up
    durations = [measure_seconds(function) for _ in range(3)]
    while sum(durations) < min_total_seconds:
        durations.append(measure_seconds(function))
    return statistics.median(durations)


def call_api(function_name: str, arguments: list, options: dict) -> dict:
    try:
        getattr(deeplab, function_name)(*arguments, **options)
    except deeplab.InputError:
        sys.exit(2)
    return {}


def measure_input_pipeline(data: str, crop_size: int) -> dict:
    from deeplab.config import Config, DatasetConfig, extract_config
    from deeplab.datasets.loading import load_training_dataset
    from deeplab.execution.augmentation import InputConfig
    from deeplab.execution.devices import select_precision
    from deeplab.execution.input_pipeline import CROP_SPACING, create_train_dataset
    from deeplab.system import get_cpu_count
    from deeplab.training.budget import Hardware
    from deeplab.training.fingerprint import Fingerprint
    from deeplab.training.planning import Planner

    dataset = load_training_dataset(data, DatasetConfig())
    request = Config(crop_size=crop_size, batch_size=16, steps=30_000, resize=1)
    hardware = Hardware(get_cpu_count(), select_precision([]))
    config = extract_config(Planner(request, Fingerprint(dataset), hardware).resolve(), InputConfig)
    # No decode cache: these few images would fit in it, and a large dataset does not.
    batches = iter(create_train_dataset(dataset, config))
    batches_per_cycle = CROP_SPACING * config.crops_per_image

    def measure_cycles(cycle_count: int) -> float:
        """Time whole cycles, because only the first batches of a cycle decode images."""
        batch_count = cycle_count * batches_per_cycle
        return measure_seconds(lambda: sum(1 for _ in islice(batches, batch_count)))

    cycle_count = max(3, round(8 / measure_cycles(1)))
    crop_count = config.batch_size * batches_per_cycle * cycle_count
    return {
        "crops_per_image": config.crops_per_image,
        "crops_per_s_per_core": crop_count / measure_cycles(cycle_count) / get_cpu_count(),
    }


def estimate_peak_throughput(run_directory: str) -> dict:
    """Return the run's images/s if its convolutions had the FLOP/s of one large matrix product.

    It counts the forward and the backward pass, without the kernel taps that read only padding.
    """
    from deeplab.checkpoints.run_directory import RunDirectory
    from deeplab.execution.devices import select_precision
    from deeplab.model.context import ForwardContext
    from deeplab.model.network import compute_logits
    from deeplab.tf_compat import tf

    run = RunDirectory(Path(run_directory))
    config, architecture = run.read_config(), run.read_metadata().architecture
    with tf.Graph().as_default() as graph:
        images = tf.compat.v1.placeholder(tf.uint8, (1, config.crop_size, config.crop_size, 3))
        compute_logits(images, architecture, ForwardContext(None))
    flop_count = 0
    for operation in graph.get_operations():
        if operation.type == "Conv2D":
            kernel_size, _, input_channels, output_channels = operation.inputs[1].shape
            output_size = operation.outputs[0].shape[1]
            dilation_rate = operation.get_attr("dilations")[1]
            products_per_axis = sum(
                max(output_size - dilation_rate * abs(index - kernel_size // 2), 0)
                for index in range(kernel_size)
            )
            flop_count += 6 * products_per_axis**2 * input_channels * output_channels
    matrix = tf.ones((2048, 2048), config.precision or select_precision([]))
    flops_per_second = 2 * 2048**3 / measure_median_seconds(lambda: tf.matmul(matrix, matrix), 1)
    return {"gflops": flops_per_second / 1e9, "images_per_s_at_peak": flops_per_second / flop_count}


def measure_validation_and_checkpoint(data: str, backbone: str) -> dict:
    from deeplab.checkpoints.checkpoint_file import Checkpoint, read_checkpoint, write_checkpoint
    from deeplab.checkpoints.run_directory import RunDirectory
    from deeplab.config import Config
    from deeplab.execution.distributed import create_cluster
    from deeplab.training.setup import create_trainer

    config = Config(data=data, backbone=backbone, weights="none", steps=1000)
    cluster = create_cluster(config.devices, config.precision, is_training=True)
    with tempfile.TemporaryDirectory() as directory:
        trainer = create_trainer(config, config, data, RunDirectory(Path(directory)), cluster)
        evaluator, path = trainer.evaluator, Path(directory, "checkpoint.safetensors")
        seconds = measure_median_seconds(lambda: sum(1 for _ in evaluator.score_batches()), 0)
        return {
            "validation_ms_per_image": 1000 * seconds / len(evaluator.dataset.indexes["val"]),
            "save_s": measure_seconds(
                lambda: write_checkpoint(
                    path, Checkpoint(trainer.branch.read_arrays(), trainer.state)
                )
            ),
            "read_s": measure_seconds(lambda: read_checkpoint(path)),
        }


def fill_zero_taps(run_directory: str) -> dict:
    """Small crops leave outer kernel taps at zero, and prediction prunes them. Prevent that."""
    from deeplab.checkpoints.checkpoint_file import Checkpoint, read_checkpoint, write_checkpoint
    from deeplab.checkpoints.run_directory import RunDirectory

    path = RunDirectory(Path(run_directory)).checkpoints.best
    weights, state = read_checkpoint(path)
    nonzero_weights = {name: value + 1e-9 for name, value in weights.items()}
    write_checkpoint(path, Checkpoint(nonzero_weights, state))
    return {}


def measure_segmentation(model_path: str, image_path: str) -> dict:
    """Exclude loading the model and decoding the image."""
    predictor = deeplab.load(model_path)
    image = predictor.read_image(image_path)
    return {"ms_per_array": 1000 * measure_median_seconds(lambda: predictor.segment(image), 2)}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
