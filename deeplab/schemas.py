"""The stored formats, and the migrations from earlier versions. docs/formats.md describes them."""

import base64
from collections.abc import Callable, Iterable
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    ValidationError,
    model_validator,
)

from deeplab.config import (
    BandNumbers,
    DilationRates,
    HeadName,
    ModelConfig,
    OutputStride,
    PoolSize,
    Resize,
)
from deeplab.errors import InputError
from deeplab.images import IGNORE_INDEX
from deeplab.parsing import parse_json

FORMAT_VERSION = 3
INDEX_DTYPE = np.dtype([(name, "<i8") for name in ("shard", "offset", "height", "width", "digest")])
# Attribute names whose stored key differs. Changing a key needs a migration.
STORED_KEYS = {
    "class_names": "classes",
    "colors": "colours",
    "mask_mode": "by",
    "class_table_digest": "listing",
    "has_soft_edges": "soft",
    "band_count": "bands",
    "image_count": "images",
    "class_pixel_counts": "pixels",
    "ignored_pixel_count": "ignored",
    "warnings": "notes",
    "packed_train_digests": "trained",
    "packed_inherited_digests": "inherited",
    "validations_since_best": "stale",
}

type Json = dict[str, Any]
type Byte = Annotated[int, Field(ge=0, le=255)]
type Digests = Annotated[str, Field(pattern=r"^[A-Za-z0-9+/]*={0,2}$")]
type MaskMode = Literal["index", "grey", "colour"]
type Convention = Literal["keras", "slim", "timm", "classic"]


class Schema(BaseModel):
    model_config = ConfigDict(
        alias_generator=lambda name: STORED_KEYS.get(name, name),
        validate_by_name=True,
        serialize_by_alias=True,
        allow_inf_nan=False,
    )


class Document(Schema):
    """A JSON file with a version. `migrations[n]`, if any, updates version n to n + 1, in place."""

    migrations: ClassVar[dict[int, Callable[[Json], None]]]
    format_version: int = FORMAT_VERSION
    source_version: int = Field(default=FORMAT_VERSION, exclude=True)  # before any migration

    @classmethod
    def parse(cls, text: str, origin: object) -> Self:
        content = parse_json(text, origin)
        version = content.get("format_version") if isinstance(content, dict) else None
        if not isinstance(version, int) or version < 1:
            raise InputError(f"{origin}: has no valid 'format_version'. Restore it from a backup.")
        if version > FORMAT_VERSION:
            raise InputError(
                f"{origin}: has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade deeplab."
            )
        try:
            for earlier_version, migrate in cls.migrations.items():
                if earlier_version >= version:
                    migrate(content)
            versions = {"format_version": FORMAT_VERSION, "source_version": version}
            return cls.model_validate(content | versions)
        except ValidationError as error:
            detail = error.errors()[0]
            cause = " ".join([".".join(map(str, detail["loc"])), detail["msg"]]).strip()
        except (KeyError, TypeError, AttributeError) as error:
            cause = repr(error)
        raise InputError(f"{origin}: is corrupt ({cause}). Restore it from a backup.")


class BandEncoding(Schema):
    """The input of a network that does not take 8-bit RGB."""

    numbers: BandNumbers | None = None  # from --bands; None is every band but alpha
    source_counts: list[int]  # the band counts of the source images, before the selection
    dtype: Literal["uint8", "uint16", "int16", "float32"]  # of the records
    mean: Annotated[list[float], Field(min_length=1)]  # of the train split's valid pixels
    std: list[PositiveFloat]

    @property
    def count(self) -> int:
        return len(self.mean)

    @property
    def selected_numbers(self) -> list[int]:
        return self.numbers or [*range(1, self.count + 1)]

    def accepts(self, source_band_count: int, dtype: str) -> bool:
        """8-bit values are on another scale than any other type's."""
        is_same_scale = (dtype == "uint8") == (self.dtype == "uint8")
        return source_band_count in self.source_counts and is_same_scale

    @model_validator(mode="after")
    def check_lengths(self) -> Self:
        if not self.count == len(self.std) == len(self.numbers or self.std):
            raise ValueError("'numbers', 'mean' and 'std' must have equal lengths")
        return self


class LabelEncoding(Schema):
    """Maps mask values to class indices. Prepared datasets, runs and exports all store it."""

    class_names: Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)]
    colors: list[tuple[Byte, Byte, Byte]]
    mask_mode: MaskMode = "index"
    values: dict[int, int]  # mask value or packed color -> class index
    ranges: list[tuple[int, int, int]] = []  # (first, last, class index) from --map and --ignore
    merged: dict[str, str | None] = {}  # listed classes that --map merged or --ignore removed
    class_table_digest: str | None = None
    has_soft_edges: bool = False  # other values are blends, to be snapped
    pixel_range: tuple[float, float] | None = None  # high-bit-depth values that map to 0 and 255
    bands: BandEncoding | None = None  # None is 8-bit RGB

    @model_validator(mode="after")
    def check_indices(self) -> Self:
        indices = {*self.values.values(), *(index for _, _, index in self.ranges)} - {IGNORE_INDEX}
        count = len(self.class_names)
        if len(self.colors) != count or count > IGNORE_INDEX or not indices <= {*range(count)}:
            raise ValueError("'colours' and 'values' must match 'classes'")
        return self


class SplitMetadata(Schema):
    image_count: Annotated[int, Field(ge=1)]
    class_pixel_counts: list[NonNegativeInt]
    ignored_pixel_count: NonNegativeInt
    shards: dict[str, str]  # file name -> SHA-1 of the file
    label_digest: str  # of the decoded labels, so it does not depend on PNG compression


def migrate_dataset_v1(content: Json) -> None:
    """Version 1 has no label_digest. The shards' digests cover the labels, so they serve."""
    for split in content["splits"].values():
        split["label_digest"] = "".join(split["shards"].values())


class DatasetMetadata(Document):
    """dataset.json"""

    migrations: ClassVar = {1: migrate_dataset_v1}
    layout: str
    class_names: list[str]
    band_count: int = 3
    splits: dict[str, SplitMetadata]
    encoding: LabelEncoding
    warnings: list[str]


class Architecture(ModelConfig):
    """Everything that defines a network, apart from its weights. Defaults are the paper's."""

    stages: Literal[3, 4] = 4
    output_stride: OutputStride = 16
    multi_grid: DilationRates = (1, 2, 4)
    aspp_rates: DilationRates = (6, 12, 18)
    head: HeadName = "standard"
    decoder: bool = False
    pool_size: PoolSize = 0
    resize: Resize = 1.0
    num_classes: int
    convention: Convention  # the source of the initial weights, which fixes input normalization
    band_mean: tuple[float, ...] = ()  # empty for 8-bit RGB
    band_std: tuple[PositiveFloat, ...] = ()

    @property
    def logits_stride(self) -> int:
        return 4 if self.decoder else 8 if self.head == "light" else self.output_stride


def pack_digests(digests: Iterable[int]) -> str:
    return base64.b64encode(np.array(sorted(digests), "<i8").tobytes()).decode()


def unpack_digests(packed: str) -> set[int]:
    return set(np.frombuffer(base64.b64decode(packed), "<i8").tolist())


def migrate_model_v1(content: Json) -> None:
    """Version 1's data_digest hashes encoded bytes, which change with Pillow's version."""
    content["data_digest"] = None


def migrate_config(values: Json, source_version: int) -> Json:
    """A run's config.yaml has the version of its run.json."""
    if source_version < 3:
        network = {"stages": 4, "head": "standard", "pool_size": 0, "resize": 1}
        values = network | {"validation_seconds": 0} | values
    return {"crops_per_image": 1} | values if source_version < 2 else values


class ModelMetadata(Document):
    """run.json, which exports embed as deeplab.json"""

    migrations: ClassVar = {1: migrate_model_v1}
    architecture: Architecture
    encoding: LabelEncoding
    is_flip_invariant: bool = True  # whether a mirror image has the mirrored labels
    data_digest: str | None = None
    packed_train_digests: Digests = ""  # the images of this run's train split
    packed_inherited_digests: Digests = ""  # those of the runs that --weights descends from

    @property
    def train_digests(self) -> set[int]:
        return unpack_digests(self.packed_train_digests)

    @property
    def seen_digests(self) -> set[int]:
        """Every image that these weights were trained on."""
        return self.train_digests | unpack_digests(self.packed_inherited_digests)

    @model_validator(mode="after")
    def check_consistency(self) -> Self:
        if self.architecture.num_classes != len(self.encoding.class_names):
            raise ValueError("'num_classes' must match 'classes'")
        band_count = self.encoding.bands.count if self.encoding.bands else 0
        if not band_count == len(self.architecture.band_mean) == len(self.architecture.band_std):
            raise ValueError("'band_mean' and 'band_std' must match 'bands'")
        _ = self.seen_digests  # raises ValueError on truncated base64
        return self


class TrainingState(Schema):
    """The `state` entry in a checkpoint's metadata."""

    step: int = 0
    seconds: float = 0.0
    best_miou: float | None = None
    best_step: int | None = None
    validations_since_best: int = 0
    validation_due: bool = False
