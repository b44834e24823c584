"""Exports the compiled update as StableHLO, with the uncompiled float32 result on this CPU.

The update is the forward pass, the loss, the gradients, Adam and the moving statistics.
replay.py runs it without TensorFlow.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from replay import compute_fingerprint, create_batch, create_variables

from deeplab.checkpoints.checkpoint_file import Checkpoint
from deeplab.config import Config, extract_config
from deeplab.execution.distributed import Cluster
from deeplab.model.backbones import get_backbone
from deeplab.model.weights import collect_variable_specs
from deeplab.schemas import Architecture, TrainingState
from deeplab.tf_compat import tf
from deeplab.training.plan import Plan
from deeplab.training.setup import create_step
from deeplab.training.update import TrainingBranch

NUM_CLASSES = 21
SETTINGS = {
    **{"steps": 1000, "learning_rate": 1e-3, "warmup": 0, "backbone_rate": 1, "validations": 1},
    **{"scale": (1, 1), "crops_per_image": 1, "loss_stride": 1, "freeze": "none"},
    **{
        "batch_norm": "batch",
        "batch_norm_momentum": 0.99,
        "head_rate": 1,
        "logits_rate": 1,
        "resize": 1,
        "flip": True,
    },
}


def list_variables(branch: TrainingBranch) -> dict[str, tf.Variable]:
    return branch.variables | {"counters": branch.counters, "schedule": branch.schedule}


def create_branch(config: Config, precision: str, gpu_names: list[str]) -> TrainingBranch:
    convention = get_backbone(config.backbone).convention
    architecture = extract_config(
        config, Architecture, num_classes=NUM_CLASSES, convention=convention
    )
    specs = collect_variable_specs(architecture)
    arrays = {name: np.zeros(spec.shape, np.float32) for name, spec in specs.items()}
    cluster = Cluster(tf.distribute.get_strategy(), ["CPU:0"], gpu_names, precision)
    checkpoint, plan = Checkpoint(arrays, TrainingState()), Plan.from_config(config)
    return create_step(architecture, plan, cluster, checkpoint, [1] * NUM_CLASSES)[1]


def describe_variables(branch: TrainingBranch) -> dict[str, tuple]:
    """Return each variable's shape, dtype, mean and standard deviation."""
    descriptions = {}
    for name, variable in list_variables(branch).items():
        kind = spec.kind if (spec := branch.objective.specs.get(name)) else None
        # Small residual branches, as in a trained network, keep rounding errors from growing.
        gain = 0.1 if "/conv3/" in name else 1
        deviation = gain / np.sqrt(np.prod(spec.shape[:3])) if kind == "kernel" else 0
        mean = int(kind in ("scale", "variance"))
        descriptions[name] = [*variable.shape], variable.dtype.name, mean, deviation
    return descriptions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--backbone", default="resnet_v2_50")
    parser.add_argument("--crop", type=int, default=513)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--precision", default="bfloat16", choices=("bfloat16", "float32"))
    parser.add_argument("--no-check", action="store_true", help="skip the slow CPU result")
    arguments = parser.parse_args()
    sizes = {"crop_size": arguments.crop, "batch_size": arguments.batch}
    config = Config(
        backbone=arguments.backbone, accumulate=arguments.accumulate, **sizes | SETTINGS
    )

    branch = create_branch(config, arguments.precision, ["any GPU"])
    manifest = vars(arguments) | {"classes": NUM_CLASSES, "variables": describe_variables(branch)}
    batch = [*map(tf.constant, create_batch(manifest))]
    micro_batches, update = (
        branch.split_batch(*batch),
        branch.compile_if_enabled(branch.update_weights),
    )
    program = update.experimental_get_compiler_ir(*micro_batches)(stage="stablehlo")
    # XLA takes the variables in the order of capture, and returns those that change.
    names = {variable.handle.ref(): name for name, variable in list_variables(branch).items()}
    function = update.get_concrete_function(*micro_batches)
    inputs = [names[tensor.ref()] for tensor in function.captured_inputs]
    constants = {name for name, spec in branch.objective.specs.items() if spec.kind == "bias"}
    constants = constants - {*branch.objective.trained_names} | {"schedule"}
    manifest |= {"inputs": inputs, "outputs": [name for name in inputs if name not in constants]}

    manifest["expected"] = {}
    if not arguments.no_check:
        reference, initial = create_branch(config, "float32", []), create_variables(manifest)
        for name, variable in (variables := list_variables(reference)).items():
            variable.assign(initial[name])
        tf.function(reference.__call__, autograph=False)(*batch)
        updated = {name: variable.numpy() for name, variable in variables.items()}
        manifest["expected"] = compute_fingerprint(initial, updated)
    arguments.directory.mkdir(parents=True, exist_ok=True)
    (arguments.directory / "step.mlir").write_text(program)
    (arguments.directory / "step.json").write_text(json.dumps(manifest, default=str))


if __name__ == "__main__":
    main()
