"""Parses --ignore and --map into ranges of mask values."""

import re
from contextlib import suppress
from typing import NamedTuple

from deeplab.config import DatasetConfig
from deeplab.datasets.class_table import ClassInfo, normalize_class_name, parse_color
from deeplab.datasets.masks import GRAY_STEP, TRANSPARENT, pack_color
from deeplab.errors import InputError
from deeplab.schemas import MaskMode


class LabelMappingRule(NamedTuple):
    first: int
    last: int
    target: int | None  # None ignores the range


def get_class_key(entry: ClassInfo, mode: MaskMode) -> int:
    return pack_color(entry.color) if mode == "colour" and entry.color else entry.id


def parse_key_ranges(text: str, entries: list[ClassInfo], mode: MaskMode) -> list[tuple[int, int]]:
    """Parse a number, a color, a range of either, or a class name."""
    text = normalize_class_name(text).lower()
    if match := re.fullmatch(r"(-?\d+)(?:-(\d+))?", text):
        first, last = int(match[1]), int(match[2] or match[1])
        if mode != "colour":
            return [(first, last)] if first <= last else []
        keys = [get_class_key(entry, mode) for entry in entries if first <= entry.id <= last]
        keys = keys or [level * GRAY_STEP for level in range(first, min(last, 255) + 1)]
    elif mode == "colour" and (match := re.fullmatch(r"#(\w{6})-#(\w{6})", text)):
        return [(int(match[1], 16), int(match[2], 16))]
    elif text == "transparent":
        keys = [TRANSPARENT]
    elif not (keys := [get_class_key(e, mode) for e in entries if e.name.lower() == text]):
        color = parse_color(text)
        keys = [get_class_key(entry, mode) for entry in entries if entry.color == color]
        keys = keys or ([pack_color(color)] if mode == "colour" else [])
    return [(key, key) for key in keys]


def parse_mapping_rules(
    config: DatasetConfig, entries: list[ClassInfo], mode: MaskMode
) -> list[LabelMappingRule]:
    def parse_argument(text: str, flag: str) -> list[tuple[int, int]]:
        with suppress(ValueError):
            if ranges := parse_key_ranges(text, entries, mode):
                return ranges
        color = ", a colour such as '#800000'" if mode == "colour" else ""
        raise InputError(f"{flag}: '{text}' is not a value, a range{color} or a listed class.")

    ignored = [bounds for text in config.ignore for bounds in parse_argument(text, "--ignore")]
    rules = [LabelMappingRule(*bounds, None) for bounds in ignored]
    for text in config.map:
        source, separator, target = text.partition("=")
        if not separator:
            raise InputError(f"--map {text}: must have the form FROM=TO, such as 2=1.")
        key = parse_argument(target, "--map")[0][0]
        rules += [LabelMappingRule(*bounds, key) for bounds in parse_argument(source, "--map")]
    return rules


def map_label(rules: list[LabelMappingRule], key: int) -> int | None:
    """Return the target of the first rule that covers `key`, or else `key`."""
    return next((rule.target for rule in rules if rule.first <= key <= rule.last), key)
