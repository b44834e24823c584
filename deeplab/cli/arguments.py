"""The commands' arguments. Omitted ones are suppressed, so only the API defines defaults."""

from argparse import SUPPRESS, Action, ArgumentError, ArgumentParser, Namespace
from typing import Any

from deeplab import __version__
from deeplab.exporters import FORMATS
from deeplab.writers import OPTIONAL_OUTPUTS


class StoreOnce(Action):
    """argparse's default action silently keeps the last value of a repeated flag."""

    def __call__(
        self, _: ArgumentParser, namespace: Namespace, value: Any, flag: Any = None
    ) -> None:
        if hasattr(namespace, self.dest):
            raise ArgumentError(self, "is given more than once, and takes one value")
        setattr(namespace, self.dest, value)


def add_dataset_arguments(command: ArgumentParser) -> None:
    add = command.add_argument_group("reading the data").add_argument
    add("--masks", metavar="DIR|FILE", help="a directory of masks, or one annotation file")
    add("--classes", metavar="FILE", help="class names, with colours if any")
    add("--ignore", action="append", metavar="VALUE", help="a mask value, colour or class to skip")
    add("--map", action="append", metavar="FROM=TO", help="merge values, as in 1-255=1")
    add("--bands", metavar="N,N,...", help="the image bands to use, counted from 1")
    add("--encoding", choices=("index", "colour"), help="how to read palette masks")
    add("--mask-orientation", choices=("upright", "stored"), help="for EXIF-rotated images")


def add_model_arguments(command: ArgumentParser, name: str, metavar: str) -> None:
    command.add_argument(name, metavar=metavar)
    command.add_argument("--checkpoint", choices=("best", "latest"), help="default: best")
    command.add_argument("--output-stride", type=int, choices=(8, 16, 32), help="lower is slower")


def add_devices_argument(command: ArgumentParser) -> None:
    command.add_argument("--devices", help="'cpu', or GPU numbers such as 0,1 (default: all GPUs)")


def parse_scales(text: str) -> list[float]:
    return [float(scale) for scale in text.split(",")]


def add_inference_arguments(command: ArgumentParser) -> None:
    command.add_argument(
        "--scales", type=parse_scales, help="average over these, as in 0.75,1,1.25"
    )
    command.add_argument("--flip", action="store_true", help="average with the mirror image")
    command.add_argument("--tile", type=int, metavar="N", help="tile images with a side over N")
    add_devices_argument(command)


def create_parser() -> ArgumentParser:
    root = ArgumentParser(
        "deeplab", description="DeepLab v3 semantic segmentation.", suggest_on_error=True
    )
    root.add_argument("--version", action="version", version=__version__)
    commands = root.add_subparsers(dest="command", required=True)

    def add_command(name: str, summary: str) -> ArgumentParser:
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            argument_default=SUPPRESS,
            suggest_on_error=True,
        )
        command.register("action", None, StoreOnce)
        return command

    prepare = add_command("prepare", "Check a dataset and write it as TFRecords.")
    prepare.add_argument("source", metavar="SOURCE")
    prepare.add_argument("--out", required=True, metavar="DIR")
    add_dataset_arguments(prepare)

    train = add_command("train", "Train a model. The same command resumes it.")
    train.add_argument("--config", metavar="FILE|NAME", help="a YAML file, or a bundled recipe")
    train.add_argument("--data", metavar="SOURCE|DIR", help="labelled images, or prepared records")
    train.add_argument("--out", metavar="RUN", help="default: runs/ and the data's name")
    train.add_argument("--backbone", help="default: resnet_v2_50; docs/model.md lists the others")
    train.add_argument("--weights", metavar="imagenet|none|PATH", help="default: imagenet")
    length = train.add_mutually_exclusive_group()
    length.add_argument("--steps", type=int, metavar="N")
    length.add_argument("--minutes", type=float, metavar="M", help="validation included")
    train.add_argument("--batch-size", type=int, metavar="N", help="over all devices and workers")
    train.add_argument("--crop-size", type=int, metavar="N")
    train.add_argument("--resize", metavar="auto|FACTOR|PIXELSpx", help="the working size")
    train.add_argument("--seed", type=int, metavar="N")
    train.add_argument("--set", action="append", metavar="KEY=VALUE", help="see docs/settings.md")
    add_devices_argument(train)
    add_dataset_arguments(train)

    evaluate = add_command("eval", "Score a run or an export, and write an HTML report.")
    add_model_arguments(evaluate, "model", "RUN|MODEL_FILE")
    evaluate.add_argument("--data", metavar="SOURCE|DIR", help="default: the run's own")
    evaluate.add_argument("--split", metavar="NAME", help="train, val (default) or test")
    evaluate.add_argument("--json", dest="json_file", metavar="FILE")
    evaluate.add_argument("--report", metavar="FILE", help="default: beside the model")
    add_inference_arguments(evaluate)
    add_dataset_arguments(evaluate)

    predict = add_command("predict", "Write a palette mask for each image.")
    add_model_arguments(predict, "model", "RUN|MODEL_FILE")
    predict.add_argument("images", nargs="+", metavar="IMAGE|DIR")
    predict.add_argument("--out", required=True, metavar="DIR")
    for name, summary in OPTIONAL_OUTPUTS.items():
        predict.add_argument(f"--{name}", action="store_true", help=summary)
    predict.add_argument("--probabilities", action="store_true", help="also write NAME.npy")
    add_inference_arguments(predict)

    export = add_command(
        "export", "Write a model for serving, and check it against the checkpoint."
    )
    add_model_arguments(export, "run", "RUN")
    export.add_argument("--format", required=True, choices=FORMATS)
    export.add_argument("--out", required=True, metavar="PATH")
    export.add_argument("--int8", action="store_true", help="calibrated on the training data")
    export.add_argument("--data", metavar="SOURCE|DIR", help="default: the run's own")

    import_ = add_command(
        "import", "Make a run directory from a checkpoint of the original program."
    )
    import_.add_argument("path", metavar="CHECKPOINT")
    import_.add_argument("--out", required=True, metavar="RUN")
    import_.add_argument("--classes", metavar="FILE", help="names for its classes")
    return root
