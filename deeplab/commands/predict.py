"""`deeplab predict`: decoding and writing run in threads, concurrently with the network."""

import importlib
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from deeplab.commands.load import load
from deeplab.commands.validation import validate_argument, validate_arguments
from deeplab.datasets.source import is_image, list_files, normalize_name
from deeplab.errors import InputError, collect_input_error, raise_input_errors
from deeplab.filesystem import check_replaceable, create_directory, resolve_path, write_atomically
from deeplab.inference.inputs import InputImage, list_pages, open_page
from deeplab.inference.predictor import Predictor
from deeplab.progress import track_progress
from deeplab.schemas import LabelEncoding
from deeplab.system import map_in_threads
from deeplab.tiff import Page
from deeplab.writers import OPTIONAL_OUTPUTS
from deeplab.writers.mask import is_own_png
from deeplab.writers.probabilities import is_own_probability_file, map_probability_file
from deeplab.writers.tiff_mask import Tags, is_own_tiff, open_tiff_mask, read_georeference
from deeplab.writers.writer import Prediction, Writer

logger = logging.getLogger(__name__)
WRITERS: dict[str, Writer] = {
    name: importlib.import_module(f"deeplab.writers.{name}").WRITER
    for name in ("mask", *OPTIONAL_OUTPUTS)
}


def list_input_files(paths: Sequence[str | Path], output_directory: Path) -> list[Path]:
    """Expand directories, without this command's earlier outputs. Symlinks keep their names."""
    files: dict[Path, None] = {}
    for path in (Path(os.path.abspath(os.path.expanduser(path))) for path in paths):
        for file in list_files(path):
            is_output = resolve_path(file.parent) == output_directory and file.is_file()
            is_output = is_output and is_image(file) and (is_own_png(file) or is_own_tiff(file))
            if file == path or (is_image(file) and not is_output):
                files[file] = None
    if not files:
        raise InputError(f"{', '.join(map(str, paths))}: contains no images.")
    return [*files]


def assign_output_stems(files: list[Path]) -> list[str]:
    """Return each file's stem. Where output names would collide, add its directory and suffix."""

    def list_names(stem: str) -> list[str]:
        return [normalize_name(stem + writer.suffix) for writer in WRITERS.values()]

    name_counts = Counter(name for file in files for name in list_names(file.stem))
    stems = []
    for file in files:
        stem = file.stem
        if name_counts[list_names(stem)[0]] > 1:
            stem, attempt = (long_stem := f"{file.parent.name}_{stem}_{file.suffix[1:]}"), 1
            while any(name in name_counts for name in list_names(stem)):
                stem = f"{long_stem}_{(attempt := attempt + 1)}"
            name_counts.update(list_names(stem))
            logger.info(f"{file} has the same name as another file, so its mask is named {stem}")
        stems.append(stem)
    return stems


@dataclass(eq=False)
class Job:
    """One input file and its outputs."""

    path: Path
    pages: dict[Path, Page | None]  # by the path, without a suffix, of the page's own outputs
    writers: list[Writer]  # for each page
    georeference: Tags
    tiff_path: Path | None  # the mask of a GeoTIFF or a stack, instead of a PNG

    @classmethod
    def create(cls, path: Path, stem: Path, encoding: LabelEncoding, names: list[str]) -> Job:
        pages, georeference = list_pages(path, encoding.bands), read_georeference(path)
        is_stack = len(pages) > 1
        tiff_path = Path(f"{stem}.tif") if is_stack or georeference else None
        stems = {Path(f"{stem}#{n}") if is_stack else stem: p for n, p in enumerate(pages, 1)}
        writers = [WRITERS[name] for name in (names if tiff_path else ["mask", *names])]
        return cls(path, stems, writers, georeference, tiff_path)


def check_outputs(jobs: list[Job], has_probabilities: bool) -> None:
    outputs: dict[Callable[[Path], bool], list[Path]] = defaultdict(list)
    for job in jobs:
        checks = {writer.suffix: writer.is_own_output for writer in job.writers}
        checks |= {".npy": is_own_probability_file} if has_probabilities else {}
        for suffix, is_own_output in checks.items():
            outputs[is_own_output] += [Path(f"{stem}{suffix}") for stem in job.pages]
    outputs[is_own_tiff] = [job.tiff_path for job in jobs if job.tiff_path]
    for is_own_output, paths in outputs.items():
        if duplicates := [path for path, count in Counter(paths).items() if count > 1]:
            raise InputError(f"{duplicates[0]}: is the output of a page and of a file. Rename one.")
        check_replaceable(paths, is_own_output)


def segment_image(
    model: Predictor, image: InputImage, stem: Path, has_probabilities: bool
) -> np.ndarray:
    if not has_probabilities:
        return model.segment_windows(image.size, image.read_window)
    with write_atomically(Path(f"{stem}.npy")) as partial_path:
        probabilities = map_probability_file(partial_path, (*image.size, len(model.classes)))
        return model.segment_windows(image.size, image.read_window, probabilities)


@validate_arguments
def predict(
    model: str | Path,
    images: str | Path | list[str | Path] | Sequence[str | Path],
    out: str | Path,
    *,
    probabilities: bool = False,
    **options: Any,
) -> None:
    """Write a mask for each image file, or each image in a directory.

    `options` are those of `load`, and a flag for each optional output, such as `overlay=True`.
    """
    directory = resolve_path(out)
    files = list_input_files([images] if isinstance(images, str | Path) else images, directory)
    names = [n for n in OPTIONAL_OUTPUTS if validate_argument(n, options.pop(n, False), bool)]
    predictor, errors = load(model, **options), list[str]()
    encoding, jobs = predictor.encoding, []
    for path, stem in zip(files, assign_output_stems(files), strict=True):
        with collect_input_error(errors):  # reported after the other files are written
            jobs.append(Job.create(path, directory / stem, encoding, names))
    check_outputs(jobs, probabilities)

    def read_page(job: Job, stem: Path) -> tuple[Job, Path, InputImage | InputError]:
        try:
            return job, stem, open_page(job.path, job.pages[stem], encoding)
        except InputError as error:
            return job, stem, error

    def segment_pages() -> Iterator[tuple[Job, Path, Prediction]]:
        pages = ((job, stem) for job in jobs for stem in job.pages)
        results = map_in_threads(lambda page: read_page(*page), pages, 1)
        for job, job_results in groupby(results, itemgetter(0)):
            with collect_input_error(errors), ExitStack() as stack:
                if job.tiff_path:
                    tiff_mask = open_tiff_mask(job.tiff_path, job.georeference, encoding.colors)
                    append_page = stack.enter_context(tiff_mask)
                for _, stem, image in job_results:
                    if isinstance(image, InputError):
                        raise image
                    mask = segment_image(predictor, image, stem, probabilities)
                    if job.tiff_path:
                        append_page(mask)
                    yield job, stem, Prediction(image, mask, encoding)

    def write_outputs(job: Job, stem: Path, prediction: Prediction) -> None:
        for writer in job.writers:
            with write_atomically(Path(f"{stem}{writer.suffix}")) as partial_path:
                writer.write(partial_path, prediction)

    create_directory(directory)
    results = map_in_threads(lambda item: write_outputs(*item), segment_pages(), 1)
    list(track_progress(results, sum(len(job.pages) for job in jobs), "predicting"))
    logger.info(f"Wrote masks for {len(files) - len(errors)} of {len(files)} images to {out}")
    raise_input_errors(errors)
