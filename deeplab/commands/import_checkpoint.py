"""`deeplab import`: creates a run directory from a checkpoint of the original 2017 program."""

import logging
from pathlib import Path

from deeplab.checkpoints.checkpoint_file import Checkpoint
from deeplab.checkpoints.run_directory import RunDirectory
from deeplab.commands.validation import validate_arguments
from deeplab.config import Config, Fraction, Settings, extract_config, validate_settings
from deeplab.datasets.class_table import check_class_count, read_class_table
from deeplab.datasets.encoding import create_index_encoding
from deeplab.errors import InputError
from deeplab.filesystem import resolve_path
from deeplab.images import get_voc_color
from deeplab.model.backbones import BACKBONES
from deeplab.model.network import count_classes
from deeplab.model.normalization import EPSILON
from deeplab.model.weight_files import read_slim_checkpoint
from deeplab.model.weights import collect_variable_specs, select_matching_weights
from deeplab.parsing import read_json
from deeplab.schemas import Architecture, ModelMetadata, TrainingState

logger = logging.getLogger(__name__)


class OriginalArguments(Settings, extra="ignore"):
    """The entries of the original program's data.json that affect the network."""

    output_stride: int = 16
    multi_grid: list[int] = [1, 2, 4]  # noqa: RUF012 (pydantic copies defaults)
    batch_norm_epsilon: Fraction = EPSILON


@validate_arguments
def import_checkpoint(path: str | Path, out: str | Path, classes: str | Path | None = None) -> Path:
    """Convert a checkpoint, with the settings in the data.json next to it."""
    path, run = resolve_path(path), RunDirectory(resolve_path(out))
    arrays = read_slim_checkpoint(path)
    backbones = {name.partition("/")[0] for name in arrays} & {*BACKBONES}
    if not (num_classes := count_classes(arrays)) or len(backbones) != 1:
        raise InputError(f"{path}: has no DeepLab head. Pass a backbone to train --weights.")
    check_class_count(num_classes, path)
    directory = path if path.is_dir() else path.parent
    json_path = next(
        filter(Path.is_file, (d / "data.json" for d in (directory, directory.parent))), None
    )
    values = read_json(json_path) if json_path else {}
    arguments = validate_settings(values, OriginalArguments, json_path)
    settings = arguments.model_dump(exclude={"batch_norm_epsilon"})
    settings |= {"backbone": backbones.pop(), "variant": "classic", "precision": "float32"}
    config = validate_settings(settings, Config, json_path)
    class_names = [*map(str, range(num_classes))]
    if classes:
        class_names = [entry.name for entry in read_class_table(resolve_path(classes)).entries]
    if len(class_names) != num_classes:
        raise InputError(f"{classes}: lists {len(class_names)} classes; {path} has {num_classes}.")

    architecture = extract_config(
        config, Architecture, num_classes=num_classes, convention="classic"
    )
    weights = select_matching_weights(arrays, specs := collect_variable_specs(architecture), path)
    # Epsilon is only added to the variance, so the variance can absorb a different one.
    for name in (name for name, spec in specs.items() if spec.kind == "variance"):
        weights[name] = weights[name] + (arguments.batch_norm_epsilon - EPSILON)
    encoding = create_index_encoding(class_names, [*map(get_voc_color, range(num_classes))])
    with run.lock():
        if run.exists():
            raise InputError(f"{out}: already contains a run. Give --out a new directory.")
        run.write_settings(config, ModelMetadata(architecture=architecture, encoding=encoding))
        run.checkpoints.save_best(Checkpoint(weights, TrainingState()), specs)
    origin = f"from {json_path}" if json_path else "assumed, as there is no data.json"
    logger.info(
        f"Imported {config.backbone} with {num_classes} classes into {out}. Output stride "
        f"{architecture.output_stride} and multi-grid {list(architecture.multi_grid)} are {origin}."
    )
    return run.path
