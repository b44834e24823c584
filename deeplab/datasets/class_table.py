"""Parses class lists, in the forms that users type and that annotation tools write."""

import csv
import hashlib
import re
import reprlib
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import PlainValidator

from deeplab.errors import InputError, format_truncated_list
from deeplab.images import IGNORE_INDEX, Color
from deeplab.parsing import NameLoader, parse_yaml, read_json, read_text

MAX_CLASSES = 255
MAX_LINE_LENGTH = 500  # bounds the backtracking of LINE_PATTERNS
IGNORE_NAME = "__ignore__"
BINARY_NAMES = ["background", "foreground"]  # of 0/255 masks without a class list
CLASS_LIST_NAME = re.compile(
    r"_?(class(es|_?names|_?dict|_?list|_?colou?rs)|label(s|_?map|_?colou?rs|_?names)"
    r"|objectinfo150)\.(txt|csv|tsv|names)|(classes|class_?names|id2label)\.(json|ya?ml)"
)
COLUMN_ALIASES = {
    "name": ("name", "names", "class", "classes", "classname", "classnames", "label", "labelname"),
    "id": ("id", "idx", "index", "value", "pixelvalue", "classid", "labelid"),
    "color": ("color", "colour", "rgb", "hex", "colorrgb"),
    "r": ("r", "red"),
    "g": ("g", "green"),
    "b": ("b", "blue"),
}
SEPARATOR = r"[\s,;:=]++"
INTEGER = r"\d++(?:\.0++)?"  # pandas writes 128.0
COLOR = rf"#[0-9a-fA-F]{{6}}|[(\[]?{INTEGER}{SEPARATOR}{INTEGER}{SEPARATOR}{INTEGER}[)\]]?"
CVAT_PATTERN = rf"(?P<name>[^:]+):(?P<color>{COLOR})?:.*:.*"
LINE_PATTERNS = [
    CVAT_PATTERN,
    rf"(?P<id>\d+){SEPARATOR}(?P<name>\D.*?){SEPARATOR}(?P<color>{COLOR})",
    rf"(?P<color>{COLOR}){SEPARATOR}(?P<name>.+)",
    rf"(?P<name>.+?){SEPARATOR}(?P<color>{COLOR})",
    rf"(?P<id>\d+){SEPARATOR}(?P<name>.+)",
    r"(?P<name>.+?)\s*[,;:=\t]\s*(?P<id>\d+)",
    r"(?P<name>.+)",
]
type Row = dict[str, Any]
type ClassName = Annotated[str, PlainValidator(parse_class_name)]


class ClassInfo(NamedTuple):
    id: int
    name: str
    color: Color | None = None


class ClassTable(NamedTuple):
    origin: str
    entries: list[ClassInfo]
    is_exact: bool = False  # the format defines the ids as the mask values

    @property
    def digest(self) -> str:
        """Stored in runs, so the hashed text must not change."""
        return hashlib.sha1(ascii([tuple(entry) for entry in self.entries]).encode()).hexdigest()


def normalize_class_name(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.split()))


def parse_class_name(value: object) -> str:
    name = normalize_class_name(str(value)) if type(value) in (str, int, float) else ""
    if not name or any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        raise ValueError(f"a class name must be printable text, not {reprlib.repr(value)}")
    return name


def is_background(name: str) -> bool:
    return name.strip("_ ").lower() == "background"


def check_class_count(class_count: int, origin: object) -> None:
    if class_count > MAX_CLASSES:
        raise InputError(
            f"{origin}: has {class_count} classes; the limit is {MAX_CLASSES}. Merge some."
        )


def create_shape_class_table(names: Iterable[str], origin: object) -> ClassTable:
    """Number the classes of drawn shapes. Class 0 is the background, which no shape covers."""
    ordered = sorted(names, key=lambda name: not is_background(name))
    if not ordered or not is_background(ordered[0]):
        ordered.insert(0, "background")
    check_class_count(len(ordered), origin)
    return ClassTable(str(origin), [ClassInfo(*pair) for pair in enumerate(ordered)], is_exact=True)


def parse_integer(value: object) -> int | None:
    match = re.fullmatch(r"(-?\d+)(\.0+)?", str(value).strip())
    return int(match[1]) if match else None


def parse_color(value: object) -> Color:
    text = str(value).strip()
    is_hex = re.fullmatch(r"#[0-9a-fA-F]{6}", text)
    tokens = bytes.fromhex(text[1:]) if is_hex else re.findall(r"-?[\d.]+", text)
    match [parse_integer(token) for token in tokens]:
        case [int(red), int(green), int(blue)] if 0 <= red | green | blue < 256:
            return red, green, blue
    raise ValueError(f"'{value}' is not a colour such as 128,0,0 or #800000")


def normalize_columns(cells: Iterable[tuple[Any, Any]]) -> Row:
    """Rename the keys of a row's (key, value) cells to name, id and color."""
    values = {re.sub("[^a-z]", "", str(key).lower()): value for key, value in cells}
    row = {
        column: values[alias]
        for column, aliases in COLUMN_ALIASES.items()
        for alias in reversed(aliases)
        if alias in values
    }
    if row.keys() >= {"r", "g", "b"} and any(str(row[band]).strip() for band in "rgb"):
        row["color"] = [row[band] for band in "rgb"]
    return row


def parse_text_rows(text: str, is_spreadsheet: bool) -> list[Row]:
    lines = [line for line in text.split("\n") if line.strip(' \t,;"\xa0')]
    lines = [line + "\n" for line in lines if not re.match(r"\s*#+\s|#\w+:|sep=.$|```", line)]
    for start, line in enumerate(lines[:5]):
        delimiter = max(",;\t|", key=line.count)
        rows = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
        header = next(rows)
        columns = normalize_columns((cell, cell) for cell in header)
        if "name" in columns and (len(columns) > 1 or (is_spreadsheet and start == 0)):
            return [normalize_columns(zip(header, r, strict=False)) for r in rows if r != header]
    lines = [line.replace('"', "").strip(" \t\n,;\xa0") for line in lines]
    if len(lines) == 1 and not re.search(COLOR, lines[0]):
        lines = [name.strip() for name in re.split("[,;]", lines[0])]
    if is_spreadsheet and lines and "id" in normalize_columns([(lines[0].split(",")[0], "")]):
        raise ValueError("its header has no 'name' column")
    for line in lines:
        if len(line) > MAX_LINE_LENGTH:
            raise ValueError(f"a line has over {MAX_LINE_LENGTH} characters")
        if line.endswith("::") and not re.fullmatch(CVAT_PATTERN, line):
            raise ValueError(f"the line '{line}' is not 'name:r,g,b::'")
    uncolored = [line for line in lines if not re.search(f"{COLOR}|:::", line)]
    if 0 < len(uncolored) < len(lines):
        raise ValueError(f"the line '{uncolored[0]}' lacks the colour that others have")
    # One pattern must match every line, so that a name such as "2 wheeler" is not split.
    for pattern in LINE_PATTERNS:
        matches = [match for line in lines if (match := re.fullmatch(pattern, line))]
        if len(matches) == len(lines):
            return [match.groupdict() for match in matches]
    return []


def parse_structured_rows(content: Any) -> list[Row]:
    if isinstance(content, list):
        return [
            normalize_columns(item.items()) if isinstance(item, dict) else {"name": item}
            for item in content
        ]
    if not isinstance(content, dict):
        return []
    for key, value in content.items():
        is_list_key = str(key).lower() in ("names", "classes", "labels", "categories", "id2label")
        if is_list_key and isinstance(value, list | dict):
            return parse_structured_rows(value)
    if all(str(key).isdigit() for key in content):
        return [{"id": key, "name": name} for key, name in content.items()]
    return [{"name": k, "id" if isinstance(v, int) else "color": v} for k, v in content.items()]


def create_entries(rows: Sequence[Row]) -> list[ClassInfo]:
    entries = []
    for index, row in enumerate(row for row in rows if row.get("name") != IGNORE_NAME):
        if (class_id := parse_integer(row.get("id", index))) is None:
            raise ValueError(f"the id of entry {index + 1} is not an integer")
        color = parse_color(row["color"]) if row.get("color") else None
        entries.append(ClassInfo(class_id, parse_class_name(row.get("name", "")), color))
    if not entries:
        raise ValueError("it lists no classes")
    for field in ("id", "name"):
        counts = Counter(getattr(entry, field) for entry in entries if entry.id != IGNORE_INDEX)
        if duplicates := [value for value, count in counts.items() if count > 1]:
            raise ValueError(f"the {field} {format_truncated_list(duplicates)} is duplicated")
    return sorted(entries, key=lambda entry: entry.id)


def read_class_table(path: Path) -> ClassTable:
    suffix = path.suffix.lower()
    try:
        if suffix == ".json":
            rows = parse_structured_rows(read_json(path))
        elif suffix in (".yaml", ".yml"):
            rows = parse_structured_rows(parse_yaml(read_text(path), path, NameLoader))
        else:
            rows = parse_text_rows(read_text(path), is_spreadsheet=suffix in (".csv", ".tsv"))
        return ClassTable(str(path), create_entries(rows))
    except (ValueError, csv.Error, RecursionError) as error:
        raise InputError(
            f"{path}: {error}. Correct it, or pass --classes a list of the same mask values."
        ) from None
