"""The stage loop that the ResNet families share."""

from collections.abc import Callable
from typing import NamedTuple

from deeplab.model.backbones.record import FeatureMap
from deeplab.model.context import declare_role
from deeplab.schemas import Architecture
from deeplab.tf_compat import tf


class Unit(NamedTuple):
    width: int
    stride: int
    dilation_rate: int
    next_dilation_rate: int  # for layers after the one whose stride was removed


def build_stages(
    net: tf.Tensor,
    architecture: Architecture,
    stage_depths: tuple[int, ...],
    unit_fn: Callable[[tf.Tensor, Unit], tf.Tensor],
    unit_scope: str,
    is_strided: Callable[[int, int], bool],
) -> list[FeatureMap]:
    """Stack the units, and replace strides beyond the output stride with dilation."""
    current_stride, dilation_rate, feature_maps = 4, 1, []
    for stage, depth in enumerate(stage_depths[: architecture.stages], 1):
        for index in range(depth):
            if strided := is_strided(stage, index):
                feature_maps.append(FeatureMap(net, current_stride))
            stride = 2 if strided and current_stride < architecture.output_stride else 1
            next_rate = 2 * dilation_rate if strided and stride == 1 else dilation_rate
            grid = architecture.multi_grid[index] if stage == 4 else 1
            scope = f"block{stage}/unit_{index + 1}/{unit_scope}"
            with tf.compat.v1.variable_scope(scope), declare_role(stage=stage):
                net = unit_fn(
                    net, Unit(32 << stage, stride, dilation_rate * grid, next_rate * grid)
                )
            current_stride, dilation_rate = current_stride * stride, next_rate
    return [*feature_maps, FeatureMap(net, current_stride)]
