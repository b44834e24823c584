"""Trains with default settings on any datasets, and prints a table of val mIoU beside a peer's.

    python benchmarks/accuracy.py --out DIR "CAMVID --ignore 11" "PHOTOS -- --resize 0.5" \\
        --backbone resnet_v1_18 convnext_tiny --peer "python peer.py {data} --seed {seed}"

Each dataset is a path, then flags for `deeplab train`, then after `--` flags for the peer. The
peer's last line is JSON with `val_miou` from 0 to 100. Results in DIR are not measured again.
"""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

from deeplab.checkpoints.run_directory import RunDirectory
from deeplab.datasets.record_dataset import RecordDataset

type Figures = dict[str, float]


def run_deeplab(*arguments: object) -> None:
    command = [sys.executable, "-m", "deeplab", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=sys.stderr)


def score_onnx(path: Path, dataset: RecordDataset) -> Figures:
    """Call ONNX Runtime directly on whole images, and score them without deeplab's metrics."""
    onnxruntime.disable_telemetry_events()
    session, count = onnxruntime.InferenceSession(path), len(dataset.encoding.class_names)
    matrix = np.zeros((count, count))
    for index in range(len(dataset.indexes["val"])):
        sample = dataset.read_sample("val", index)
        mask = session.run(["classes"], {"pixels": sample.image[None]})[0][0]
        cells = (sample.labels.astype(int) * count + mask)[sample.labels < count]
        matrix += np.bincount(cells, minlength=count**2).reshape(count, count)
    true_areas, predicted_areas = matrix.sum(1), matrix.sum(0)
    unions = true_areas + predicted_areas - matrix.diagonal()
    rarest = np.where(true_areas, true_areas, np.inf).argmin()
    return {
        "ONNX": 100 * np.mean(matrix.diagonal()[unions > 0] / unions[unions > 0]),
        "rarest class's area, %": 100 * predicted_areas[rarest] / true_areas[rarest],
    }


def measure_deeplab(run: Path, flags: list[str], checks_onnx: bool) -> Figures:
    run_deeplab("train", "--out", run, *flags)
    run_deeplab("eval", run, "--checkpoint", "latest", "--json", run / "eval.json")
    figures = {"mIoU": 100 * json.loads((run / "eval.json").read_text())["miou"]}
    figures["steps"] = RunDirectory(run).read_metrics()[-1]["step"]
    if checks_onnx:
        path = run / "model.onnx"
        run_deeplab("export", run, "--checkpoint", "latest", "--format", "onnx", "--out", path)
        figures |= score_onnx(path, RecordDataset(RunDirectory(run).read_records_path()))
    return figures


def measure_peer(command: list[str]) -> Figures:
    result = json.loads(subprocess.check_output(command).splitlines()[-1])
    return {"mIoU": result["val_miou"]}


def read_or_measure(path: Path, measure: Callable[[], Figures]) -> Figures:
    if not path.exists():
        path.write_text(json.dumps(measure()))
    return json.loads(path.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("datasets", nargs="+", metavar="DATASET")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--backbone", nargs="+", default=["resnet_v1_18"])
    parser.add_argument("--minutes", default="2.5")
    parser.add_argument("--seeds", nargs="+", default=["0", "1"])
    parser.add_argument("--peer", help="a command, with {data} and {seed}")
    parser.add_argument("--onnx", action="store_true", help="also score each run's export")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)

    names, rows = [], {}
    for column, dataset in enumerate(arguments.datasets):
        own_text, _, peer_text = dataset.partition(" -- ")
        data, *flags = shlex.split(own_text)
        flags += [f"--data={data}", f"--minutes={arguments.minutes}"]
        names.append(Path(data).name)
        for seed in arguments.seeds:
            prefix = arguments.out / f"{names[-1]}-{seed}"
            measurements = {
                f"{backbone}-{arguments.minutes}min": partial(
                    measure_deeplab,
                    Path(f"{prefix}-{backbone}-{arguments.minutes}min"),
                    [*flags, f"--backbone={backbone}", f"--seed={seed}"],
                    arguments.onnx,
                )
                for backbone in arguments.backbone
            }
            if arguments.peer:
                words = shlex.split(f"{arguments.peer} {peer_text}")
                command = [word.format(data=data, seed=seed) for word in words]
                measurements["peer"] = partial(measure_peer, command)
            for model, measure in measurements.items():
                for key, value in read_or_measure(Path(f"{prefix}-{model}.json"), measure).items():
                    row = rows.setdefault(f"{model}: {key}", [[] for _ in arguments.datasets])
                    row[column].append(value)

    print(f"| | {' | '.join(names)} | Mean |\n|{'---|' * (len(names) + 2)}")
    for title, row in rows.items():
        means = [statistics.fmean(values or [np.nan]) for values in row]
        print(f"| {title} | {' | '.join(f'{m:.1f}' for m in [*means, statistics.fmean(means)])} |")


if __name__ == "__main__":
    main()
