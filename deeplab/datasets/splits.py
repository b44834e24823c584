"""Assigns samples to train, val and test, with no image in both train and another split."""

import hashlib
import re
from collections.abc import Set
from functools import cache
from itertools import combinations, compress, filterfalse, pairwise
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from deeplab.datasets.encoding import get_class_index
from deeplab.datasets.near_duplicates import find_similar_pairs
from deeplab.datasets.record_dataset import SPLITS
from deeplab.datasets.scan import ValidatedSample
from deeplab.datasets.source import SourceDataset, normalize_name
from deeplab.images import IGNORE_INDEX
from deeplab.schemas import LabelEncoding

type Group = list[ValidatedSample]  # copies of one image
type Cluster = list[Group]  # near-identical images


class SplitPolicy(NamedTuple):
    """How to divide a dataset that has no val split, given the images that a model has seen.

    "draw" selects val, and avoids `digests`. "restore" repeats a run's selection and "unseen"
    prepares for scoring: in both, val is every image that is not in `digests`.
    """

    method: Literal["draw", "restore", "unseen"] = "draw"
    digests: Set[int] = frozenset()


def get_original_name(sample: ValidatedSample) -> str:
    """Roboflow names each augmented copy of an image STEM.rf.HASH. A page has its stack's name."""
    name = normalize_name(sample.source.stack_name or sample.source.name)
    stem, separator, _ = Path(name).name.partition(".rf.")
    return stem if separator else name


def group_copies(samples: list[ValidatedSample]) -> list[Group]:
    names: dict[int, str] = {}
    groups: dict[str, Group] = {}
    for sample in samples:
        name = names.setdefault(sample.digest, get_original_name(sample))
        # A blank page can equal one of another stack, and must stay with its own.
        name = get_original_name(sample) if sample.source.stack_name else name
        groups.setdefault(name, []).append(sample)
    return [groups[name] for name in sorted(groups, key=get_natural_sort_key)]


def get_natural_sort_key(name: str) -> str:
    """Pad numbers, so that frame9 is adjacent to frame10."""
    return re.sub(r"\d+", lambda match: match[0].zfill(20), name)


def cluster_groups(groups: list[Group], val_count: int) -> list[Cluster]:
    """Join near-identical images, so that some clusters can make a split of about `val_count`."""
    parents = list(range(len(groups)))

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for first, second in find_similar_pairs(np.stack([group[0].descriptor for group in groups])):
        parents[find_root(first)] = find_root(second)
    clusters: dict[int, Cluster] = {}
    for index, group in enumerate(groups):
        clusters.setdefault(find_root(index), []).append(group)
    *others, largest = sorted(clusters.values(), key=len)
    if 2 * (len(groups) - len(largest)) >= val_count:
        return [*others, largest]
    # The dataset is one sequence. Contiguous blocks have the fewest neighbors in another split.
    size = min(val_count, len(groups) - val_count)
    bounds = [*range(0, max(len(largest) - size, 0) + 1, size), None]
    return others + [largest[start:end] for start, end in pairwise(bounds)]


def cover_classes(has_class: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Reserve clusters so that both splits have every class. Return (is_train, is_val).

    `has_class` has shape (clusters, classes), in val's order of preference. Its last row is in
    train. The class with the fewest unassigned clusters goes first, and train before val.
    """
    is_train, is_val = np.zeros((2, len(has_class)), bool)
    is_train[-1] = True
    in_train, free_counts = has_class[-1].copy(), has_class[:-1].sum(0)
    in_val = np.zeros_like(in_train)
    while len(pending := np.flatnonzero(~(in_train & in_val) & (free_counts > 0))):
        index = pending[(2 * free_counts + in_train)[pending].argmin()]
        rows = np.flatnonzero(has_class[:, index] & ~is_train & ~is_val)
        if in_train[index]:
            is_val[row := rows[0]] = True
            in_val |= has_class[row]
        else:
            is_train[row := rows[-1]] = True
            in_train |= has_class[row]
        free_counts -= has_class[row]
    return is_train, is_val


def draw_val_samples(
    samples: list[ValidatedSample], encoding: LabelEncoding, fraction: float, seen_digests: Set[int]
) -> list[ValidatedSample]:
    """Select whole clusters by a hash of their names, so that new files move few old ones."""

    def is_seen(group: Group) -> bool:
        return any(sample.digest in seen_digests for sample in group)

    def get_priority(cluster: Cluster) -> tuple[bool, int, bytes]:
        name = get_original_name(cluster[0][0]).encode(errors="replace")
        excess_count = max(len(cluster) - target_count, 0)
        return any(map(is_seen, cluster)), excess_count, hashlib.sha1(name).digest()

    if len(groups := group_copies(samples)) < 2:
        return []
    if all(map(is_seen, groups)):
        seen_digests = frozenset()
    target_count = min(max(round(fraction * len(groups)), 1), len(groups) - 1)
    clusters = sorted(cluster_groups(groups, target_count), key=get_priority)
    clusters = [unseen for cluster in clusters if (unseen := [*filterfalse(is_seen, cluster)])]
    # The last cluster is always in train. It has the seen images and any oversized cluster.
    train_groups = [*filter(is_seen, groups)]
    if len(clusters) > 1 and len(clusters[-1]) > max(len(groups) / 2, target_count):
        train_groups += clusters.pop()
    clusters.append(train_groups)

    has_class = np.zeros((len(clusters), IGNORE_INDEX + 1), bool)
    find_class = cache(lambda value: get_class_index(encoding, value.get_key(encoding.mask_mode)))
    for row, cluster in zip(has_class, clusters, strict=True):
        values = {value for group in cluster for sample in group for value in sample.values}
        row[[index for index in map(find_class, values) if index is not None]] = True
    has_class = has_class[:, : len(encoding.class_names)]
    is_train, is_val = cover_classes(has_class)

    val_count = sum(map(len, compress(clusters, is_val)))
    for index in np.flatnonzero(~is_train & ~is_val):
        if val_count + len(clusters[index]) / 2 < target_count:
            is_val[index] = True
            val_count += len(clusters[index])
    if not val_count:
        # Every cluster is the only one with some class, so train must lose the fewest possible.
        is_val[has_class[:-1, has_class.sum(0) == 1].sum(1).argmin()] = True
    return [s for cluster in compress(clusters, is_val) for group in cluster for s in group]


def assign_splits(
    samples: list[ValidatedSample],
    source: SourceDataset,
    encoding: LabelEncoding,
    val_fraction: float,
    policy: SplitPolicy,
) -> dict[str, list[ValidatedSample]]:
    val_names = set()
    if not any(sample.source.split == "val" for sample in samples):
        test_digests = {sample.digest for sample in samples if sample.source.split == "test"}
        pool = [sample for sample in samples if sample.digest not in test_digests]
        if policy.method == "draw":
            val_samples = draw_val_samples(pool, encoding, val_fraction, policy.digests)
        else:
            stacks = {s.source.stack_name for s in pool if s.digest in policy.digests} - {None}
            val_samples = [
                s
                for s in pool
                if s.digest not in policy.digests and s.source.stack_name not in stacks
            ]
        val_names = {sample.source.name for sample in val_samples}
        if val_names and policy.method != "unseen":
            source.warnings.append(
                f"There is no validation split, so a seeded one was made of {len(val_names)} of "
                f"{len(pool)} images."
            )
    splits: dict[str, list[ValidatedSample]] = {split: [] for split in SPLITS}
    for sample in sorted(samples, key=lambda sample: normalize_name(sample.source.name)):
        split = "val" if sample.source.name in val_names else sample.source.split or "train"
        splits[split].append(sample)

    eval_digests = {sample.digest for sample in splits["val"] + splits["test"]}
    leaked = [sample.source.name for sample in splits["train"] if sample.digest in eval_digests]
    source.add_warning(leaked, "Images that are also in val or test, left out of training")
    splits["train"] = [sample for sample in splits["train"] if sample.digest not in eval_digests]
    for first, second in combinations(SPLITS, 2):
        names = {*map(get_original_name, splits[second])}
        digests = {sample.digest for sample in splits[second]}
        shared = {
            name
            for s in splits[first]
            if (name := get_original_name(s)) in names or s.digest in digests
        }
        source.add_warning(
            sorted(shared), f"Images with copies in {first} and {second}, inflating scores"
        )
    return {split: members for split, members in splits.items() if members}
