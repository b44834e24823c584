"""The state of one forward pass: its weights, its kernels, and the variables that it declares."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from deeplab.model import convolution, normalization
from deeplab.tf_compat import tf

type Weights = dict[str, np.ndarray]
type Kind = Literal["kernel", "bias", "scale", "offset", "mean", "variance"]


@dataclass(frozen=True)
class Role:
    """What the layers of one part of the network have in common."""

    part: Literal["backbone", "head", "logits"] = "head"
    stage: int = 0  # in a backbone, 0 is the stem
    trains_biases: bool = True
    is_depthwise: bool = False
    zero_outer_taps: bool = False  # initialize only the center of each kernel


@dataclass(frozen=True)
class VariableSpec:
    shape: tuple[int, ...]
    kind: Kind
    layer: str  # the scope of the convolution that the variable belongs to or follows
    role: Role

    @property
    def is_trainable(self) -> bool:
        is_statistic = self.kind in ("mean", "variance")
        return not is_statistic and (self.kind != "bias" or self.role.trains_biases)


@dataclass
class ForwardContext:
    """Each target (CPU, XLA, an export format) chooses these functions once."""

    weights: Mapping[str, Any] | None  # None traces the network only to collect `specs`
    dtype: tf.DType = tf.float32
    is_folded: bool = False  # `weights` has each batch norm merged into its convolution
    # Runs dilated convolutions, and other stride-1 ones with at least `min_convolve_channels`.
    convolve: convolution.Convolve = convolution.convolve_natively
    min_convolve_channels: float = math.inf
    convolve_plain: Callable[..., tf.Tensor] | None = None  # replaces slim.conv2d for the others
    normalize: normalization.Normalize = normalization.normalize_fused
    normalize_batch: normalization.NormalizeBatch = normalization.normalize_batch_fused
    uses_batch_statistics: Callable[[Role, tf.TensorShape], bool] = lambda role, shape: False

    role: Role = field(default_factory=Role)
    specs: dict[str, VariableSpec] = field(default_factory=dict)
    batch_statistics: dict[str, tf.Tensor] = field(default_factory=dict)


# Not an arg_scope: replicas are traced in threads, which share slim's scope stack.
current_context: ContextVar[ForwardContext] = ContextVar("current_context")


@contextmanager
def bind_variables(context: ForwardContext) -> Iterator[None]:
    """Make get_variable return entries of `context.weights`, cast to the requested dtype."""

    def get_weight(getter: object, name: str, shape: Any, dtype: tf.DType, **_: Any) -> tf.Tensor:
        if context.weights is None:
            return tf.compat.v1.placeholder(dtype, shape)
        if isinstance(value := context.weights[name], np.ndarray):
            return tf.constant(value.astype(dtype.as_numpy_dtype, copy=False))
        return tf.cast(value, dtype)

    token = current_context.set(context)
    try:
        with tf.compat.v1.variable_scope("", custom_getter=get_weight):
            yield
    finally:
        current_context.reset(token)


@contextmanager
def declare_role(**attributes: Any) -> Iterator[None]:
    """Set attributes of the Role of every variable that is declared in the block."""
    context = current_context.get()
    outer_role, context.role = context.role, replace(context.role, **attributes)
    yield
    context.role = outer_role


def declare_variable(name: str, shape: Sequence[int], kind: Kind) -> str:
    """Record a variable of the current scope, and return its full name."""
    context, layer = current_context.get(), tf.compat.v1.get_variable_scope().name
    context.specs[f"{layer}/{name}"] = VariableSpec(tuple(shape), kind, layer, context.role)
    return f"{layer}/{name}"


def get_variable(name: str, shape: Sequence[int], kind: Kind, dtype: tf.DType) -> tf.Tensor:
    """Declare a variable of the current scope, and return its value."""
    declare_variable(name, shape, kind)
    return tf.compat.v1.get_variable(name, shape, dtype)
