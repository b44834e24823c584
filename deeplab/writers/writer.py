"""What an output format is given, and what it defines."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from deeplab.inference.inputs import InputImage
from deeplab.schemas import LabelEncoding


class Prediction(NamedTuple):
    image: InputImage
    mask: np.ndarray
    encoding: LabelEncoding


class Writer(NamedTuple):
    suffix: str  # appended to the image's stem
    write: Callable[[Path, Prediction], None]
    is_own_output: Callable[[Path], bool]  # only such a file may be replaced
