"""The resolved settings. No field is optional, and each component takes only its own section."""

from typing import Self

from deeplab.config import (
    BatchNormMode,
    ClassWeights,
    Config,
    FreezeMode,
    OptimizerName,
    Settings,
    extract_config,
)
from deeplab.execution.augmentation import InputConfig


class LossConfig(Settings):
    l2: float
    dice: float
    class_weights: ClassWeights
    loss_stride: int


class UpdateConfig(Settings):
    batch_size: int
    crop_size: int
    accumulate: int
    freeze: FreezeMode
    batch_norm: BatchNormMode


class OptimizerConfig(Settings):
    optimizer: OptimizerName
    learning_rate: float
    backbone_rate: float
    head_rate: float
    logits_rate: float
    warmup: float
    batch_norm_momentum: float


class ScheduleConfig(Settings):
    length: float  # in seconds if is_timed, else in steps
    is_timed: bool
    validations: int
    patience: int
    log_every: int
    checkpoint_steps: int
    checkpoint_minutes: float


class Plan(Settings):
    input: InputConfig
    loss: LossConfig
    update: UpdateConfig
    optimizer: OptimizerConfig
    schedule: ScheduleConfig

    @classmethod
    def from_config(cls, resolved: Config) -> Self:
        return cls(
            input=extract_config(resolved, InputConfig),
            loss=extract_config(resolved, LossConfig),
            update=extract_config(resolved, UpdateConfig),
            optimizer=extract_config(resolved, OptimizerConfig),
            schedule=extract_config(
                resolved,
                ScheduleConfig,
                length=resolved.length,
                is_timed=bool(resolved.minutes),
                patience=resolved.patience or 2**62,
            ),
        )
