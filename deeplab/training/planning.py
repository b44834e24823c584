"""Chooses the settings that the user left open, from the dataset's fingerprint and the budget."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from deeplab.config import Config
from deeplab.errors import InputError
from deeplab.inference.predictor import MAX_PASS_LOGITS, MIN_PIXEL_VALUES
from deeplab.model.backbones import get_backbone
from deeplab.model.context import Weights
from deeplab.model.weights import Specs
from deeplab.training.budget import (
    DEFAULT_EPOCHS,
    FORWARD_COST,
    FROZEN_COST,
    MAX_CROP,
    TARGET_STEP_COUNT,
    Budget,
)

LIGHT_HEAD_RATES = {"head_rate": 3.0, "logits_rate": 15.0}  # narrow layers learn slowly with Adam
GPU_BYTES_PER_PIXEL = 2000  # peak memory in 16 bits, with a margin
GPU_BYTES_PER_LOGIT = 12  # three float32 tensors in the loss
GPU_RESERVED_BYTES = 2**31  # weights, optimizer state, CUDA and validation
MIN_STANDARD_CROP = 321
# The working size is CROPS_PER_SIDE crops, as long as the thinnest class stays in THICKNESS_RANGE.
CROPS_PER_SIDE, THICKNESS_RANGE = 3.5, (1 / 20, 1 / 6)  # the range is in crops
MAX_DECODER_THICKNESS = 24  # pixels at the working size
LONG_RUN_STEPS, MAX_DEFAULT_STEPS = 5000, 90_000
SHORT_RUN_EPOCHS = 50
VALIDATION_FRACTION = 0.03
CHEAP_DECODING_PIXELS = 130_000
MIN_BATCH_NORM_IMAGES = 4


@dataclass
class Planner(Budget):
    """Each method reads the choices of those before it from `config`."""

    reasons: dict[str, str] = field(default_factory=dict)

    def resolve(self) -> Config:
        """Fill in every open setting but `backbone_rate`, which depends on the weights."""
        self.choose_head()
        self.choose_detail()
        self.choose_backbone_form()
        self.choose_crop_size()
        self.choose_batch_size()
        step_count = self.choose_length()
        self.choose_input(step_count)
        self.choose_update(step_count)
        self.choose_validations(step_count)
        return self.config

    def choose[Value](self, key: str, value: Value, reason: str) -> Any:
        """Set `key` unless it is set, and return its value."""
        if getattr(self.config, key) is None:
            self.config, self.reasons[key] = self.config.model_copy(update={key: value}), reason
        return getattr(self.config, key)

    def choose_head(self) -> None:
        is_eligible = self.config.variant == "default" and not self.hardware.gpu_count
        self.is_light = is_eligible and self.estimate_affordable_crop() < MIN_STANDARD_CROP
        if not self.backbone.supports_dilation:
            self.choose("head", "light", "the backbone needs skips")
        elif self.is_light:
            self.choose("head", "light", "fits a small budget")
        self.is_light &= self.choose("head", "standard", "the budget allows it") == "light"

    def choose_detail(self) -> None:
        if self.config.variant == "classic":
            self.choose("resize", 1.0, "as in the original")
            self.choose("decoder", False, "as in the original")
        if self.config.resize is None:
            self.choose("resize", *self.fit_working_size(self.estimate_affordable_crop()))
        if self.config.decoder is None:
            native_side = float(np.median(self.fingerprint.train_sizes.prod(1)) ** 0.5)
            thickness = self.fingerprint.thickness * self.get_image_side() / native_side
            reason = f"the thinnest class is {thickness:.0f} px wide at the working size"
            self.choose("decoder", thickness < MAX_DECODER_THICKNESS, reason)

    def choose_backbone_form(self) -> None:
        """On a small budget, thin classes gain more from extra steps than from the last stage."""
        config, backbone = self.config, self.backbone
        if config.output_stride == 32 or (config.output_stride and not backbone.supports_dilation):
            self.choose("stages", 4 if config.output_stride == 32 else 3, "fits output_stride")
        if self.is_light and config.decoder and (config.steps or 0) < LONG_RUN_STEPS:
            self.choose("stages", 3, "thin classes on a small budget")
        strides = backbone.list_output_strides(self.choose("stages", 4, "the whole backbone"))
        stride = strides[-1] if self.is_light or 16 not in strides else 16
        self.choose("output_stride", stride, "fits the budget")
        step_pixels = (config.batch_size or 8) * self.estimate_affordable_crop() ** 2
        step_count = config.steps or self.estimate_pixel_budget() / step_pixels
        if self.can_freeze and self.is_light and step_count < backbone.min_fine_tuning_steps:
            self.choose("freeze", "backbone", "too few steps to improve its features")

    @property
    def can_freeze(self) -> bool:
        return self.config.weights != "none" and self.config.variant == "default"

    def choose_crop_size(self) -> None:
        """The crop ends on a cell of the last feature map, and holds every dilated kernel."""
        affordable, side = self.estimate_affordable_crop(), self.get_image_side()
        stride = self.network.output_stride
        unit, extra = max(stride, 16), int(not self.backbone.is_patch_grid)
        size = max(unit * round(min(affordable, side) / unit), 32) + extra
        size = self.choose(
            "crop_size", size, "the images' size" if side < size else "fits the budget"
        )
        # A tap that sees only padding in training would see features on whole images.
        is_classic, reason = self.config.variant == "classic", "fits the crop"
        rate = 6 if is_classic else min(max(6 * size // 512, stride // 16, 1), 6)
        self.choose("aspp_rates", (rate, 2 * rate, 3 * rate), reason)
        self.choose("multi_grid", (1, 2, 4) if rate > 2 and stride < 32 else (1, 1, 1), reason)
        self.choose("pool_size", 0 if is_classic else size, reason)

    def fit_working_size(self, crop: float) -> tuple[float | str, str]:
        fingerprint, side = self.fingerprint, self.get_image_side()
        low, high = (fraction * crop / fingerprint.thickness for fraction in THICKNESS_RANGE)
        factor = max(min(CROPS_PER_SIDE * crop / side, high), low, 1.1 * crop / side, 0.01)
        factor = 1.0 if factor > 0.8 else float(f"{factor:.2g}")
        reason = f"images of {side:.0f} px, and a thinnest class of {fingerprint.thickness:.0f} px"
        longest_side = max(round(factor * fingerprint.longest_side), 128)
        if fingerprint.has_mixed_resolutions and longest_side <= 4096:
            return f"{longest_side}px", f"{reason}, at mixed resolutions"
        # A large image is tiled at its own size, and each tile must still hold a crop.
        tile_side = math.sqrt(MAX_PASS_LOGITS / max(len(fingerprint.class_names), MIN_PIXEL_VALUES))
        min_factor = min(round(1.5 * crop / tile_side, 2), 1) if side > tile_side else 0
        return max(factor, min_factor), reason

    def choose_batch_size(self) -> None:
        config, hardware, batch_size = self.config, self.hardware, 8
        if hardware.gpu_count:
            cost = self.relative_cost * (2 if hardware.precision == "float32" else 1)
            # Narrow layers need more memory than their arithmetic suggests.
            pixel_bytes = GPU_BYTES_PER_PIXEL * max(cost, 0.5)
            pixel_bytes += GPU_BYTES_PER_LOGIT * len(self.fingerprint.class_names)
            capacity = (hardware.gpu_memory - GPU_RESERVED_BYTES) / pixel_bytes
            image_count = config.accumulate * capacity / (config.crop_size or MAX_CROP) ** 2
            max_images = 2 ** int(math.log2(max(image_count, 1)))
            batch_size = hardware.gpu_count * min(max_images, max(8, 16 // hardware.gpu_count))
        count = hardware.replica_count * config.accumulate
        batch_size = self.choose(
            "batch_size", count * math.ceil(batch_size / count), "fits the devices"
        )
        if batch_size % count:
            raise InputError(
                f"batch_size: {batch_size} is not divisible among {hardware.replica_count} "
                f"replicas and {config.accumulate} accumulation steps. Use a multiple of {count}."
            )

    def choose_length(self) -> int:
        """Return the step count, which for a run of `minutes` is an estimate."""
        step_count = math.ceil(self.estimate_pixel_budget() / self.step_pixels)
        step_count = min(step_count, MAX_DEFAULT_STEPS)
        if self.config.minutes:
            return step_count
        return int(self.choose("steps", step_count, f"{DEFAULT_EPOCHS} epochs, within limits"))

    def choose_input(self, step_count: int) -> None:
        config, sizes = self.config, self.fingerprint.train_sizes
        batch_size, areas = config.batch_size or 8, self.get_working_areas(sizes)
        # Decoding a large image costs more than a crop of it, so it yields several crops. They
        # cover at most its area, and are few enough that the run still sees every image.
        disjoint_crops = min(
            np.median(areas) * batch_size // self.step_pixels,
            np.median(sizes.prod(1)) // CHEAP_DECODING_PIXELS,
        )
        visits = step_count * batch_size // len(sizes)
        crop_count = int(max(min(disjoint_crops, visits, 16), 1))
        self.choose("crops_per_image", crop_count, "fits the cost of decoding")
        if config.flip is None:
            names = " and ".join(self.fingerprint.one_sided_classes)
            reason = f"the side matters for {names}" if names else "no class keeps to one side"
            self.choose("flip", not names, reason)

        epochs = step_count * self.step_pixels / areas.sum()
        is_short, reason = epochs < SHORT_RUN_EPOCHS, f"a run of {epochs:.0f} epochs"
        # A short run learns the mean width of a thin class, so its scales average about 1.
        narrow_range = (0.75, 1.5) if config.variant == "classic" else (0.7, 1.3)
        self.choose("scale", narrow_range if is_short else (0.5, 2.0), reason)
        is_frozen = self.can_freeze and (
            is_short or (self.is_light and step_count < LONG_RUN_STEPS)
        )
        self.choose("freeze", "stem" if is_frozen else "none", reason)

    def choose_update(self, step_count: int) -> None:
        config, hardware, batch_size = self.config, self.hardware, self.config.batch_size or 8
        # Scale by sqrt(TARGET_STEP_COUNT / step_count) and sqrt(batch_size / 8), each capped at 1.
        factor = math.sqrt(min(TARGET_STEP_COUNT / step_count, 1) * min(batch_size / 8, 1))
        adam_rate = round(max(self.backbone.learning_rate * factor, 3e-4), 5)
        rate = adam_rate if config.optimizer == "adam" else 0.007 * batch_size / 16
        reason = f"about {step_count} steps of {batch_size} crops"
        self.choose("learning_rate", rate, reason)
        is_narrow = config.head == "light" and config.optimizer == "adam"
        for key, multiplier in LIGHT_HEAD_RATES.items():
            self.choose(key, multiplier if is_narrow else 1.0, "fits the head's width")
        momentum = round(1 - 1 / min(max(step_count / 50, 10), 100), 3)
        self.choose("batch_norm_momentum", momentum, reason)
        self.choose("batch_norm", self.select_batch_norm(batch_size), reason)
        is_dense = hardware.gpu_count or config.decoder
        self.choose(
            "loss_stride",
            1 if is_dense else self.network.logits_stride // 4,
            "fits the logits' stride",
        )

    def select_batch_norm(self, batch_size: int) -> str:
        """Synchronizing prevents compilation, so it is only for batches too small to do without."""
        image_count, replica_count = (
            batch_size // self.config.accumulate,
            self.hardware.replica_count,
        )
        if image_count // replica_count >= MIN_BATCH_NORM_IMAGES:
            return "batch"
        if self.config.weights != "none" and image_count < MIN_BATCH_NORM_IMAGES:
            return "frozen"
        return "sync" if replica_count > 1 else "batch"

    def choose_validations(self, step_count: int) -> None:
        config, speed = self.config, self.pixels_per_second
        # A forward pass, and about a second for the checkpoints.
        val_pixels = float(self.get_working_areas(self.fingerprint.val_sizes).sum())
        cost = FORWARD_COST / (FROZEN_COST if config.freeze == "backbone" else 1)
        seconds = cost * val_pixels / speed + 1
        count = min(int(VALIDATION_FRACTION * step_count * self.step_pixels / speed / seconds), 29)
        count += 1
        if self.hardware.gpu_count and config.minutes:  # step_count is no estimate of the length
            count = min(count, math.ceil(config.minutes / 3))
        count = min(max(count, 3 * (config.patience or 0)), step_count)
        self.choose("validations", count, reason := "the estimated cost of a validation")
        if config.minutes:
            self.choose(
                "validation_seconds", 0 if self.hardware.gpu_count else round(seconds), reason
            )


def resolve_backbone_rate(config: Config, weights: Weights, specs: Specs) -> Config:
    """Adam's step size does not scale with the weights, so smaller kernels need a lower rate."""
    multiplier = 1.0
    if not config.backbone_rate and config.optimizer == "adam" and config.weights != "none":
        names = [n for n, s in specs.items() if s.role.part == "backbone" and s.kind == "kernel"]
        rms = np.median([np.sqrt(np.square(weights[name]).mean()) for name in names])
        backbone = get_backbone(config.backbone)
        ratio = backbone.backbone_rate * min(rms / backbone.tuned_kernel_rms, 1)
        multiplier = round(max(float(ratio), 0.02), 2)
    return config.model_copy(update={"backbone_rate": config.backbone_rate or multiplier})
