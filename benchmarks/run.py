"""Times every feature, through the command line and through Python, with peak memory.

python benchmarks/run.py [SECTION...] [--peer PYTHON] [--work DIR]
"""

import argparse
import json
import os
import shutil
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import cases
import numpy as np
from inputs import LAYOUTS, SMALL_SIZE, generate_dataset, generate_images, generate_shapes
from measurement import build_cli_command, measure_case, measure_cli_and_api, measure_command

from deeplab.checkpoints.run_directory import RunDirectory

BASELINE_SCRIPT = Path(__file__).with_name("pytorch_baseline.py")
EXPORT_OPTIONS = {
    "savedmodel": {"format": "savedmodel"},
    "float.onnx": {"format": "onnx"},
    "int8.onnx": {"format": "onnx", "int8": True},
    "float.tflite": {"format": "tflite"},
    "int8.tflite": {"format": "tflite", "int8": True},
}
STEP_OVERRIDES = [
    {},
    {"precision": "float32"},
    {"num_classes": 2},
    {"num_classes": 150},
    {"decoder": True},
    {"output_stride": 8, "batch_size": 2},
    *({"backbone": f"resnet_{name}"} for name in ("v1_18", "v1_50", "v2_101", "v2_152")),
]
IMAGE_FORMATS = [(SMALL_SIZE, "jpg"), ((2048, 1024), "png"), ((4000, 3000), "jpg")]
BACKBONES = ("resnet_v1_18", "resnet_v2_50")


@dataclass
class Benchmarks:
    directory: Path
    baseline_python: str | None

    def measure_baseline(self, case_name: str, **settings: object) -> None:
        if self.baseline_python:
            command = self.baseline_python, BASELINE_SCRIPT, case_name, json.dumps(settings)
            measure_command(f"pytorch {case_name} {settings or ''}", *command)

    def get_or_create_model(self, name: str = "run", backbone: str = "resnet_v2_50") -> Path:
        """Return a run of the demo config, or its export if `name` is in EXPORT_OPTIONS."""
        path = self.directory / backbone / name
        if not path.exists() and name == "run":
            data = generate_shapes(self.directory / "shapes", {"train": 400, "val": 24}, (225, 193))
            options = {"config": "demo", "data": data, "backbone": backbone, "out": path}
            command = build_cli_command("train", (), options)
            measure_command(f"cli  train the demo, {backbone}", *command)
            measure_case("fill the zero kernel taps", cases.fill_zero_taps, run_directory=path)
        elif not path.exists():
            run = self.get_or_create_model("run", backbone)
            command = build_cli_command("export", (run,), EXPORT_OPTIONS[name] | {"out": path})
            measure_command(f"cli  export {name}, {backbone}", *command)
        return path

    def measure_training(self, label: str, num_classes: int = 21, **settings: object) -> Path:
        """Read the steady-state throughput, input pipeline included, from the run's metrics."""
        run = RunDirectory(self.directory / "short")

        def read_metrics(start_time: float) -> dict:
            throughputs = [row["images_per_s"] for row in run.read_metrics()[2:]]
            return {
                "first_step_s": run.metadata_file.stat().st_mtime - start_time,
                "images_per_s": statistics.median(throughputs),
            }

        data = generate_dataset(self.directory, "pairs", 20, num_classes)
        settings |= {"data": data, "out": run.path, "weights": "none", "steps": 7, "log_every": 1}
        settings = {"head": "standard", "decoder": False, "resize": 1} | settings  # as the peer's
        measure_cli_and_api(label, "train", read_metrics=read_metrics, **settings)
        return run.path

    def measure_file_prediction(self, label: str, model_name: str, input_path: Path) -> None:
        output_directory = self.directory / "masks"

        def read_metrics(_: float) -> dict:
            times = [path.stat().st_mtime for path in output_directory.glob("*.png")]
            return {"ms_per_file": 1000 * np.ptp(times) / (len(times) - 1)} if times[1:] else {}

        measure_cli_and_api(
            f"predict {label}, {model_name}",
            "predict",
            self.get_or_create_model(model_name),
            input_path,
            out=output_directory,
            read_metrics=read_metrics,
        )

    def measure_startup(self) -> None:
        measure_command("cli  --help", sys.executable, "-m", "deeplab", "--help")
        measure_cli_and_api("a config error", "train", expected_status=2, sed=1)

    def measure_preparation(self) -> None:
        output_directory = self.directory / "records"
        for layout in LAYOUTS:
            for image_count in (100, 1000):
                source = generate_dataset(self.directory, layout, image_count)
                label = f"prepare {image_count} {layout}"
                measure_cli_and_api(label, "prepare", source, out=output_directory)
        for size, extension in IMAGE_FORMATS[1:]:
            source = generate_dataset(self.directory, "pairs", 20, 21, size, extension)
            label = f"prepare 20 pairs, {size} {extension}"
            measure_cli_and_api(label, "prepare", source, out=output_directory)

    def measure_input_pipeline(self) -> None:
        for size, extension in IMAGE_FORMATS:
            data = generate_dataset(self.directory, "pairs", 20, 21, size, extension)
            for crop_size in (161, 513):
                label = f"input pipeline, {size} {extension}, crop {crop_size}"
                measure_case(label, cases.measure_input_pipeline, data=data, crop_size=crop_size)

    def measure_step(self) -> None:
        for overrides in STEP_OVERRIDES:
            self.measure_baseline("step", **overrides)
            settings = {"crop_size": 513, "batch_size": 4} | overrides
            run = self.measure_training(f"step {overrides}", **settings)
            measure_case("at peak FLOP/s", cases.estimate_peak_throughput, run_directory=run)

    def measure_crop_sizes(self) -> None:
        for output_stride in (16, 8):
            for crop_size in (65, 193, 385, 769):
                settings = {"crop_size": crop_size, "batch_size": 4 if crop_size < 300 else 1}
                label = f"step {settings}, stride {output_stride}"
                self.measure_training(label, output_stride=output_stride, **settings)

    def measure_training_overhead(self) -> None:
        data = generate_dataset(self.directory, "pairs", 100)
        output_directory = self.directory / "resumed"
        for backbone in BACKBONES:
            measure_case(
                f"validate, save, read, {backbone}",
                cases.measure_validation_and_checkpoint,
                data=data,
                backbone=backbone,
            )
            run = self.measure_training(f"7 steps, {backbone}", backbone=backbone, crop_size=161)

            def copy_run(run: Path = run) -> None:
                shutil.rmtree(output_directory, ignore_errors=True)
                shutil.copytree(run, output_directory)

            label = "resume for one more step, validate and save"
            measure_cli_and_api(label, "train", setup=copy_run, out=output_directory, steps=8)

    def measure_export(self) -> None:
        for backbone in BACKBONES:
            run = self.get_or_create_model("run", backbone)
            for name, options in EXPORT_OPTIONS.items():
                label = f"export {name} and check it, {backbone}"
                measure_cli_and_api(label, "export", run, out=run.with_name(name), **options)

    def measure_evaluation(self) -> None:
        for image_count, size in ((20, SMALL_SIZE), (200, SMALL_SIZE), (4, (2048, 1024))):
            directory = self.directory / f"evaluation-{image_count}"
            data = generate_shapes(directory, {"val": image_count}, size)
            for name in ("run", "int8.onnx"):
                label = f"eval {image_count} of {size}, {name}"
                measure_cli_and_api(label, "evaluate", self.get_or_create_model(name), data=data)

    def measure_prediction(self) -> None:
        square_images = generate_images(self.directory / "square", [(513, 513)] * 60)
        self.measure_baseline("predict")
        for name in ("int8.onnx", "run", *sorted({*EXPORT_OPTIONS} - {"int8.onnx"})):
            self.measure_file_prediction("60 of 513x513", name, square_images)
        self.measure_baseline("start")
        # Each directory starts with the largest image, so that only the image count differs.
        sizes = [(800, 800), *np.random.default_rng(0).integers(200, 800, (199, 2)).tolist()]
        for name in ("run", "int8.onnx"):
            measure_case(
                f"segment a 513x513 array, {name}",
                cases.measure_segmentation,
                model_path=self.get_or_create_model(name),
                image_path=square_images / "0.jpg",
            )
            self.measure_file_prediction("one image", name, square_images / "0.jpg")
            for image_count in (20, 200):
                directory = self.directory / f"mixed-{image_count}"
                generate_images(directory, sizes[:image_count])
                self.measure_file_prediction(f"{image_count} mixed sizes", name, directory)

    def measure_large_image(self) -> None:
        directory = generate_images(self.directory / "large", [(10_000, 10_000)])
        for name in ("run", "int8.onnx"):
            self.measure_file_prediction("10,000 x 10,000", name, directory)


SECTIONS = {
    "startup": Benchmarks.measure_startup,
    "prepare": Benchmarks.measure_preparation,
    "pipeline": Benchmarks.measure_input_pipeline,
    "step": Benchmarks.measure_step,
    "crops": Benchmarks.measure_crop_sizes,
    "upkeep": Benchmarks.measure_training_overhead,
    "export": Benchmarks.measure_export,
    "evaluate": Benchmarks.measure_evaluation,
    "predict": Benchmarks.measure_prediction,
    "huge": Benchmarks.measure_large_image,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", choices=SECTIONS, help="all by default")
    parser.add_argument("--peer", help="a Python interpreter that can run pytorch_baseline.py")
    parser.add_argument("--work", type=Path, help="a directory that caches inputs and models")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(arguments.work or temporary_directory).resolve()
        os.environ["XDG_CACHE_HOME"] = str(directory / "cache")
        for name in arguments.sections or SECTIONS:
            SECTIONS[name](Benchmarks(directory, arguments.peer))


if __name__ == "__main__":
    main()
