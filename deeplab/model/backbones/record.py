"""Everything that the rest of the program knows about a backbone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from deeplab.model.context import Weights
from deeplab.model.downloads import HubFile, UrlFile
from deeplab.schemas import Architecture, Convention
from deeplab.tf_compat import tf

type Normalization = tuple[tuple[float, ...], tuple[float, ...]]  # mean and deviation, in 0..255

UNIT_RANGE_NORMALIZATION = (127.5,), (127.5,)
CLASSIC_NORMALIZATION = (123.68, 116.78, 103.94), (1.0,)
IMAGENET_NORMALIZATION = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


class FeatureMap(NamedTuple):
    tensor: tf.Tensor
    stride: int


@dataclass(frozen=True)
class Backbone:
    name: str
    # Returns the last features at each resolution of the original network, from stride 4 on.
    build: Callable[[tf.Tensor, Architecture, Backbone], list[FeatureMap]]
    stage_depths: tuple[int, ...]
    relative_costs: tuple[
        float, float
    ]  # of 3 and 4 stages without dilation; see training/budget.py

    pretrained_file: HubFile | UrlFile
    license: str
    convention: Convention
    normalization: Normalization
    readers: Mapping[str, Callable[[Path, Backbone], Weights]]  # by the weight file's suffix
    convert_to_classic: Callable[[Weights, Backbone], Weights] | None = None

    learning_rate: float = 2e-3  # Adam's peak for a short run at batch 8
    tuned_kernel_rms: float = 0.22  # of the kernels on which learning_rate was tuned
    last_frozen_stage: int = 1  # for `freeze: stem`
    backbone_rate: float = 1  # for kernels of that RMS
    min_crop_size: int = 129  # on a small budget
    min_fine_tuning_steps: int = 0  # a shorter run does better with the whole backbone frozen
    float_layer_count: int = 0  # leading convolutions that int8 would damage
    supports_dilation: bool = True
    is_patch_grid: bool = False  # whether its strided kernels read disjoint patches

    def list_output_strides(self, stages: int) -> list[int]:
        return [
            n
            for n in (8, 16, 32)
            if n == 2 << stages or (n < 2 << stages and self.supports_dilation)
        ]
