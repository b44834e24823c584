"""The ordered rules that choose a mask mode, and the mask value of each listed class.

In each list, the first rule that applies decides.
"""

import logging
import re
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import NamedTuple

from deeplab.datasets.class_table import ClassInfo, ClassTable
from deeplab.datasets.encoding import find_nearest_key
from deeplab.datasets.label_mapping import get_class_key
from deeplab.datasets.masks import MaskValue, format_key, is_scalar_key, pack_color, unpack_color
from deeplab.errors import InputError, format_truncated_list
from deeplab.images import IGNORE_INDEX, get_voc_color
from deeplab.schemas import MaskMode

logger = logging.getLogger(__name__)

VOID_NAME = re.compile("void|ignore|unlabel|unknown", re.IGNORECASE)
VOC_BORDER = pack_color(get_voc_color(IGNORE_INDEX))

type ClassesByKey = dict[int, ClassInfo]


class MaskEvidence:
    """What the masks and the class table show about the mask mode."""

    def __init__(self, values: Iterable[MaskValue], table: ClassTable | None) -> None:
        self.values = list(values)
        self.palette = [value for value in self.values if None not in value]
        self.index_count = len({value.number for value in self.palette})
        self.is_gray = all(is_scalar_key(value.get_key("grey")) for value in self.values)
        self.is_exact = bool(table and table.is_exact)
        ids = {pack_color(e.color): e.id for e in table.entries if e.color} if table else {}
        self.ids_by_color = ids if table and len(ids) == len(table.entries) else {}

    def has_rgb_pixels(self) -> bool:
        return not all(is_scalar_key(value.get_key("index")) for value in self.values)

    def has_listed_gray_levels(self) -> bool:
        return self.is_gray and all(v.get_key("colour") in self.ids_by_color for v in self.values)

    def has_reordered_palette(self) -> bool:
        ids = self.ids_by_color
        return not self.is_gray and any(
            ids.get(find_nearest_key(v.get_key("colour"), [*ids], "colour"), v.number) != v.number
            for v in self.palette
        )

    def has_gray_palette(self) -> bool:
        return self.is_gray and len({value.color for value in self.palette}) >= self.index_count > 0

    def has_varying_palette(self) -> bool:
        return len(self.palette) > self.index_count


class MaskModeRule(NamedTuple):
    applies: Callable[[MaskEvidence], bool]
    mode: MaskMode
    reason: str


MASK_MODE_RULES = (
    MaskModeRule(MaskEvidence.has_rgb_pixels, "colour", "they have RGB pixels"),
    MaskModeRule(lambda evidence: evidence.is_exact, "index", "the layout defines the class ids"),
    MaskModeRule(MaskEvidence.has_listed_gray_levels, "colour", "their grey levels are listed"),
    MaskModeRule(MaskEvidence.has_reordered_palette, "colour", "palette and list differ"),
    MaskModeRule(lambda evidence: bool(evidence.ids_by_color), "index", "the class list agrees"),
    MaskModeRule(MaskEvidence.has_gray_palette, "grey", "their palettes have only grey levels"),
    # Image editors build a palette for each file, and then only the colors are comparable.
    MaskModeRule(MaskEvidence.has_varying_palette, "colour", "their palettes differ"),
    MaskModeRule(lambda _: True, "index", "each value means the same in every file"),
)


def detect_mask_mode(evidence: MaskEvidence) -> MaskModeRule:
    return next(rule for rule in MASK_MODE_RULES if rule.applies(evidence))


def create_unnamed_classes(keys: list[int], mode: MaskMode) -> ClassesByKey:
    """Without a class table, each of the sorted `keys` is a class."""
    if mode == "colour":
        return {key: ClassInfo(key, format_key(key, mode), unpack_color(key)) for key in keys}
    # Among widely spaced gray levels 255 is white. Among indices it is IGNORE_INDEX.
    if min((second - first for first, second in pairwise(keys)), default=0) <= 8:
        keys = [key for key in keys if key != IGNORE_INDEX]
    if keys and keys[0] == 0 and keys[-1] < min(32, 3 * len(keys)):
        keys = list(range(keys[-1] + 1))  # so that predictions have the same values as the masks
    return {key: ClassInfo(key, format_key(key, mode), None) for key in keys}


def match_listed_colors(keys: list[int], mode: MaskMode, table: ClassTable) -> ClassesByKey | None:
    if mode != "colour" or not all(entry.color for entry in table.entries):
        return None
    classes = {get_class_key(entry, mode): entry for entry in table.entries}
    if len(classes) < len(table.entries):
        raise InputError(f"{table.origin}: two classes share a colour. Give each its own.")
    return classes


def match_foreground(keys: list[int], mode: MaskMode, table: ClassTable) -> ClassesByKey | None:
    if len(table.entries) == 1 and len(keys) == 2 and keys[0] <= 0:
        return {keys[0]: ClassInfo(0, "background", None), keys[1]: table.entries[0]}
    return None


def match_voc_colors(keys: list[int], mode: MaskMode, table: ClassTable) -> ClassesByKey | None:
    classes = {pack_color(get_voc_color(entry.id)): entry for entry in table.entries}
    return classes if mode == "colour" and {*keys} <= {*classes, VOC_BORDER} else None


def match_two_colors(keys: list[int], mode: MaskMode, table: ClassTable) -> ClassesByKey | None:
    if mode != "colour":
        return None
    if len(table.entries) == len(keys) == 2 and keys[0] <= 0:
        return dict(zip(keys, table.entries, strict=True))
    colors = format_truncated_list([format_key(key, mode) for key in keys])
    raise InputError(
        f"{table.origin}: does not assign the masks' colours ({colors}) to classes. Write each "
        "line as 'name r g b'."
    )


def match_binary_values(keys: list[int], mode: MaskMode, table: ClassTable) -> ClassesByKey | None:
    if table.is_exact or keys != [0, 255] or any(entry.id == 255 for entry in table.entries):
        return None
    if len(table.entries) > 2:
        raise InputError(
            f"{table.origin}: lists {len(table.entries)} classes, but the masks contain only 0 and "
            "255. Pass --map 255=CLASS with the name of its class, or --ignore 255 if it marks "
            "unlabelled pixels."
        )
    return dict(zip(keys, table.entries, strict=True))


def match_sorted_values(keys: list[int], mode: MaskMode, table: ClassTable) -> ClassesByKey | None:
    ids, count = [entry.id for entry in table.entries], len(table.entries)
    if table.is_exact or ids != [*range(count)] or {*keys} <= {*ids, IGNORE_INDEX}:
        return None
    for levels in (keys, [key for key in keys if key != IGNORE_INDEX]):
        # One unlisted value could instead mark unlabeled pixels, while one class never occurs.
        is_unambiguous = sum(key >= count for key in levels) > 1 or count == 2
        if len(levels) == count and (is_unambiguous or levels == [*range(1, count + 1)]):
            return dict(zip(levels, table.entries, strict=True))
    return None


def match_listed_ids(keys: list[int], mode: MaskMode, table: ClassTable) -> ClassesByKey:
    """A listed 255 is an ordinary class, unless its name matches VOID_NAME."""
    return {
        entry.id: entry
        for entry in table.entries
        if not (len(table.entries) > 2 and entry.id == 255 and VOID_NAME.search(entry.name))
    }


CLASS_MATCHING_RULES = (
    (match_listed_colors, "by the listed colours"),
    (match_foreground, "as one foreground class on a background of 0"),
    (match_voc_colors, "by PASCAL VOC's palette"),
    (match_two_colors, "as black and one other colour"),
    (match_binary_values, "as 0 and 255"),
    (match_sorted_values, "in ascending order of value"),
    (match_listed_ids, "by the listed ids"),
)


def match_classes(keys: list[int], mode: MaskMode, table: ClassTable) -> ClassesByKey:
    """Return the mask value of each listed class. `keys` are the sorted values in the masks."""
    results = ((rule(keys, mode, table), message) for rule, message in CLASS_MATCHING_RULES)
    classes, message = next((classes, message) for classes, message in results if classes)
    logger.info(f"Mask values are matched to the classes {message}.")
    return classes
