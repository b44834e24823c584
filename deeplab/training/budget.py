"""Estimates how many pixels a run can train on, given its settings so far.

Only a run of `minutes` measures the CPU's speed, so any other command always gives one plan. On a
GPU, the budget follows from the dataset.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from deeplab.config import Config, Precision, extract_config, parse_longest_side
from deeplab.model.backbones import get_backbone
from deeplab.model.backbones.record import Backbone
from deeplab.schemas import Architecture
from deeplab.training.fingerprint import Fingerprint

# A relative cost of 1 is training resnet_v2_50 with the standard head at output stride 16.
PIXELS_PER_GFLOP = 930
HEAD_COSTS = {"standard": (0.3, 0.9), "light": (0.01, 0.02)}  # without and with the decoder
FROZEN_COST, FORWARD_COST = 0.5, 0.38  # of a backbone, relative to training it
NOMINAL_GFLOPS = 750  # of two cores in 16 bits
TARGET_STEP_COUNT = 1100  # on a small budget, more steps on smaller crops learn more
STEPS_CROP, MAX_CROP = 225, 513
DEFAULT_EPOCHS = 100


class Hardware(NamedTuple):
    cpu_count: int
    precision: Precision
    gpu_count: int = 0  # on this worker
    gpu_memory: int = 0
    replica_count: int = 1
    world_size: int = 1


@dataclass
class Budget:
    config: Config
    fingerprint: Fingerprint
    hardware: Hardware
    is_light: bool = False  # whether the budget calls for a cheap form of the network

    @property
    def backbone(self) -> Backbone:
        return get_backbone(self.config.backbone)

    @property
    def network(self) -> Architecture:
        """An open setting counts as in the paper."""
        return extract_config(self.config, Architecture, num_classes=1, convention="timm")

    @property
    def relative_cost(self) -> float:
        network, (cost, full_cost) = self.network, self.backbone.relative_costs
        stride = self.config.output_stride or (32 if self.is_light else 16)
        if network.stages == 4:
            is_dilated = stride < 32 and self.backbone.supports_dilation
            cost += (full_cost - cost) * (2 if is_dilated else 1)
        cost *= FROZEN_COST if self.config.freeze == "backbone" else 1
        return (cost + HEAD_COSTS[network.head][network.decoder]) * (3 if stride == 8 else 1)

    @property
    def pixels_per_second(self) -> float:
        hardware = self.hardware
        nominal = NOMINAL_GFLOPS * (hardware.cpu_count / 2) ** 0.85
        gflops = self.config.gflops or nominal / (2 if hardware.precision == "float32" else 1)
        return gflops * PIXELS_PER_GFLOP * hardware.world_size / self.relative_cost

    @property
    def step_pixels(self) -> int:
        return (self.config.batch_size or 8) * (self.config.crop_size or MAX_CROP) ** 2

    def get_working_areas(self, sizes: np.ndarray) -> np.ndarray:
        resize = self.config.resize or 1
        if isinstance(resize, str):
            return sizes.prod(1) * (parse_longest_side(resize) / sizes.max(1)) ** 2
        return sizes.prod(1) * resize**2

    def get_image_side(self) -> float:
        return float(np.median(self.get_working_areas(self.fingerprint.train_sizes)) ** 0.5)

    def estimate_pixel_budget(self) -> float:
        config, speed = self.config, self.pixels_per_second
        default = DEFAULT_EPOCHS * float(self.get_working_areas(self.fingerprint.train_sizes).sum())
        if self.hardware.gpu_count:
            return max(default, TARGET_STEP_COUNT * self.step_pixels)
        if config.minutes:
            return 60 * config.minutes * speed
        return min(max(default, 300 * speed), 3600 * speed)

    def estimate_affordable_crop(self) -> float:
        if self.config.crop_size or self.hardware.gpu_count or self.config.steps:
            return self.config.crop_size or (MAX_CROP if self.hardware.gpu_count else STEPS_CROP)
        area = self.estimate_pixel_budget() / TARGET_STEP_COUNT / (self.config.batch_size or 8)
        return min(max(math.sqrt(area), self.backbone.min_crop_size), MAX_CROP)
