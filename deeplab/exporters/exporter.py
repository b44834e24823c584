"""What an export format defines."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from deeplab.inference.network import InferenceNetwork
from deeplab.model.context import ForwardContext
from deeplab.model.convolution import Convolve
from deeplab.model.normalization import normalize_by_convolution

WEIGHTS_ONLY = "int8 weights with float32 activations"

# (network, metadata as JSON, output path, calibration images)
type WriteExport = Callable[[InferenceNetwork, str, Path, list[np.ndarray]], None]


class Exporter(NamedTuple):
    check_output: Callable[[Path], None]  # raises unless the path may be replaced
    float_writer: WriteExport
    # By description. They are tried in order, until one passes verification.
    int8_writers: Mapping[str, WriteExport] = {}


def create_export_context(weights: Mapping[str, Any], convolve: Convolve) -> ForwardContext:
    return ForwardContext(
        weights, is_folded=True, convolve=convolve, normalize=normalize_by_convolution
    )
