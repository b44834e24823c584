"""Adam and momentum SGD, the learning-rate schedule, and the moving batch-norm statistics."""

from collections.abc import Mapping
from dataclasses import dataclass

from deeplab.model.weights import Specs
from deeplab.tf_compat import tf
from deeplab.training.plan import OptimizerConfig

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8
SLOT_NAMES = {"adam": ("Adam", "Adam_1"), "sgd": ("Momentum",)}  # slim's names


def compute_learning_rate(config: OptimizerConfig, progress: tf.Tensor) -> tf.Tensor:
    """Linear warm-up, and the paper's polynomial decay. `progress` runs from 0 to 1."""
    warmup = tf.clip_by_value(progress / config.warmup, 0.01, 1) if config.warmup else 1
    return config.learning_rate * warmup * tf.maximum(1 - progress, 0) ** 0.9


@dataclass
class Optimizer:
    """Updates in place. A step whose `is_finite` is false changes nothing, without a branch."""

    config: OptimizerConfig
    specs: Specs
    variables: Mapping[str, tf.Variable]

    def apply_gradients(
        self,
        gradients: Mapping[str, tf.Tensor],
        learning_rate: tf.Tensor,
        step_number: tf.Tensor,
        is_finite: tf.Tensor,
    ) -> None:
        """`gradients` must be zero unless `is_finite`. Each fused op reads its memory once."""
        learning_rate = tf.where(is_finite, learning_rate, 0.0)
        multipliers = {
            "backbone": self.config.backbone_rate,
            "head": self.config.head_rate,
            "logits": self.config.logits_rate,
        }
        rates = {part: learning_rate * multiplier for part, multiplier in multipliers.items()}
        beta1, beta2 = (tf.where(is_finite, beta, 1.0) for beta in (BETA_1, BETA_2))
        adam_options = {"beta1": beta1, "beta2": beta2, "epsilon": tf.constant(EPSILON)}
        adam_options |= {"beta1_power": BETA_1**step_number, "beta2_power": BETA_2**step_number}
        for name, gradient in gradients.items():
            slots = [
                self.variables[f"{name}/{s}"].handle for s in SLOT_NAMES[self.config.optimizer]
            ]
            rate = rates[self.specs[name].role.part]
            operands = {"var": self.variables[name].handle, "lr": rate, "grad": gradient}
            if self.config.optimizer == "adam":
                tf.raw_ops.ResourceApplyAdam(m=slots[0], v=slots[1], **adam_options, **operands)
            else:
                tf.raw_ops.ResourceApplyMomentum(accum=slots[0], momentum=beta1, **operands)

    def update_statistics(
        self, statistics: Mapping[str, tf.Tensor], step_number: tf.Tensor, is_finite: tf.Tensor
    ) -> None:
        """The first steps get more weight, so that even a short run forgets the initial values."""
        rate = tf.maximum(1 - self.config.batch_norm_momentum, 4 / (step_number + 3))
        rate = tf.where(is_finite, rate, 0.0)
        for name, value in statistics.items():
            self.variables[name].assign_sub(rate * (self.variables[name] - value))
