"""The settings that a user requests. None means that training/planning.py chooses the value."""

import difflib
import re
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from deeplab.errors import InputError, raise_input_errors
from deeplab.filesystem import get_resource_directory, resolve_path
from deeplab.parsing import normalize_key, parse_yaml, read_text


def parse_resize(value: object) -> float | str:
    """Return a factor, or a longest side in the form "640px"."""
    match = re.fullmatch(r"([0-9]*\.?[0-9]+)|([0-9]{1,4}) ?px", str(value).strip().lower())
    if match and match[1] and 0.01 <= float(match[1]) <= 4:
        return round(float(match[1]), 3)
    if match and match[2] and 128 <= int(match[2]) <= 4096:
        return f"{int(match[2])}px"
    raise ValueError("must be auto, a factor from 0.01 to 4, or a side from 128px to 4096px")


def parse_longest_side(resize: float | str) -> int:
    """Return the pixel count of a `resize` such as "640px", or 0 for a factor."""
    return int(resize.removesuffix("px")) if isinstance(resize, str) else 0


type Resize = Annotated[float | str, BeforeValidator(parse_resize)]
type OutputStride = Literal[8, 16, 32]
type HeadName = Literal["standard", "light"]
type PoolSize = Annotated[int, Field(ge=0, le=4097)]
type Precision = Literal["float32", "bfloat16", "float16"]
type OptimizerName = Literal["adam", "sgd"]
type FreezeMode = Literal["none", "stem", "backbone"]
type BatchNormMode = Literal["batch", "sync", "frozen"]
type Fraction = Annotated[float, Field(ge=0, le=1)]
type Count = Annotated[int, Field(ge=1, le=10**9)]
type BatchSize = Annotated[int, Field(ge=1, le=4096)]
type Minutes = Annotated[float, Field(gt=0, le=10**6)]
type Multiplier = Annotated[float, Field(gt=0, le=1000)]
type LossWeight = Annotated[float, Field(ge=0, le=10**6)]
type Scale = Annotated[float, Field(ge=0.05, le=20)]
type DilationRate = Annotated[int, Field(ge=1, le=256)]
type DilationRates = tuple[DilationRate, DilationRate, DilationRate]
type ClassWeights = Literal["none", "damped"] | list[LossWeight]
type StringList = Annotated[
    list[str], BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
]
type BandNumbers = Annotated[
    list[Annotated[int, Field(ge=1, le=32)]],
    Field(min_length=1, max_length=32),
    BeforeValidator(lambda value: str(value).split(",") if isinstance(value, str | int) else value),
]
type PathOrKeyword = Annotated[
    str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)
]
SYNTHETIC_DATASET = "generated:shapes"
PATH_KEYWORDS = {"data": (SYNTHETIC_DATASET,), "weights": ("imagenet", "none")}


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )

    def resolve_paths(self) -> Self:
        """Absolute paths let a run be resumed and evaluated from any working directory."""
        paths = {
            key: type(value)(resolve_path(value))
            for key, value in self
            if isinstance(value, Path)
            or (key in PATH_KEYWORDS and value and value not in PATH_KEYWORDS[key])
        }
        return self.model_copy(update=paths)


class DatasetConfig(Settings):
    """How to read a dataset whose files are ambiguous."""

    masks: Path | None = None
    classes: Path | None = None
    ignore: StringList = []
    map: StringList = []
    encoding: Literal["index", "colour"] | None = None
    mask_orientation: Literal["upright", "stored"] | None = None
    bands: BandNumbers | None = None
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2


class ModelConfig(Settings):
    backbone: str = "resnet_v2_50"
    variant: Literal["default", "classic"] = "default"
    stages: Literal[3, 4] | None = None
    output_stride: OutputStride | None = None
    multi_grid: DilationRates | None = None
    aspp_rates: DilationRates | None = None
    head: HeadName | None = None
    decoder: bool | None = None
    pool_size: PoolSize | None = None
    resize: Annotated[Resize | None, BeforeValidator(lambda v: None if v == "auto" else v)] = None


class Config(ModelConfig, DatasetConfig):
    data: PathOrKeyword | None = None
    out: Path | None = None
    weights: PathOrKeyword = "imagenet"

    steps: Count | None = None
    minutes: Minutes | None = None
    batch_size: BatchSize | None = None
    accumulate: BatchSize = 1
    crop_size: Annotated[int, Field(ge=17, le=4097)] | None = None
    crops_per_image: Annotated[int, Field(ge=1, le=64)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0

    scale: tuple[Scale, Scale] | None = None
    flip: bool | None = None
    colour_jitter: Fraction = 0.2
    rare_crops: Fraction = 0.5

    optimizer: OptimizerName = "adam"
    learning_rate: Multiplier | None = None
    backbone_rate: Multiplier | None = None
    head_rate: Multiplier | None = None
    logits_rate: Multiplier | None = None
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.03
    l2: LossWeight = 1e-6
    dice: LossWeight = 1.0
    class_weights: ClassWeights = "none"
    loss_stride: Annotated[int, Field(ge=1, le=4096)] | None = None
    freeze: FreezeMode | None = None
    batch_norm: BatchNormMode | None = None
    batch_norm_momentum: Annotated[float, Field(ge=0, lt=1)] | None = None

    validations: Count | None = None
    validation_seconds: Annotated[float, Field(ge=0, le=10**6)] | None = None
    patience: Count | None = None
    log_every: Count = 20
    checkpoint_steps: Count = 2000
    checkpoint_minutes: Minutes = 5
    devices: str | None = None
    precision: Precision | None = None
    gflops: Annotated[float, Field(ge=1, le=10**7)] | None = None

    @property
    def length(self) -> float:
        """In steps, or in the seconds that `minutes` leaves before the last validation."""
        seconds = 60 * (self.minutes or 0)
        return self.steps or seconds - min(self.validation_seconds or 0, seconds / 4)


def extract_config[Section: Settings](
    settings: Settings, section_type: type[Section], **overrides: Any
) -> Section:
    """Build a `section_type` from the fields that it shares with `settings` and are not None."""
    values = settings.model_dump(include={*section_type.model_fields}, exclude_none=True)
    return section_type(**values | overrides)


def format_unknown_key(key: str, known_keys: list[str]) -> str:
    """Suggest only likely typos: `momentum` is similar to `batch_norm_momentum`, but unrelated."""
    matches = difflib.get_close_matches(key, known_keys, 1, 0.75)
    advice = f"Did you mean '{matches[0]}'?" if matches else "docs/settings.md lists them."
    return f"'{key}' is not a setting. {advice}"


def validate_settings[Section: Settings](
    values: Mapping[str, Any], section_type: type[Section], origin: object = "settings"
) -> Section:
    try:
        return section_type.model_validate(values).resolve_paths()
    except ValidationError as error:
        messages = {}
        for detail in error.errors():
            key = str(detail["loc"][0]) if detail["loc"] else "a key"
            messages[key] = (
                f"{origin}: {format_unknown_key(key, [*section_type.model_fields])}"
                if detail["type"] == "extra_forbidden"
                else f"{origin}: {key}: {detail['msg']}, not {reprlib.repr(detail['input'])}."
            )
        raise_input_errors([*messages.values()])
        raise


def find_config_file(name: str | Path) -> Path:
    """Return the YAML file `name`, or the bundled recipe of that name."""
    recipes = {path.stem: path for path in sorted(get_resource_directory("configs").glob("*.yaml"))}
    if (path := resolve_path(name)).is_file():
        return path
    if name not in recipes:
        raise InputError(f"{name}: no such file. The bundled recipes are {', '.join(recipes)}.")
    return recipes[str(name)]


def read_config_values(path: Path) -> dict[str, Any]:
    content = parse_yaml(read_text(path), path) or {}
    if not isinstance(content, dict):
        raise InputError(f"{path}: must contain one 'key: value' on each line.")
    values = {normalize_key(key): value for key, value in content.items()}
    validate_settings(values, Config, path)
    return values


def apply_overrides(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> Config:
    """Merge and validate. An overriding `steps` or `minutes` replaces both in `values`."""
    if overrides.get("steps") or overrides.get("minutes"):
        values = {**values, "steps": None, "minutes": None}
    config = validate_settings({**values, **overrides}, Config)
    if config.steps and config.minutes:
        raise InputError("Both 'steps' and 'minutes' are set. Keep one.")
    if config.scale and config.scale[0] > config.scale[1]:
        raise InputError(f"scale: {list(config.scale)} must be [minimum, maximum].")
    return config
