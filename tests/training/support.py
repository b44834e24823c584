import numpy as np

from deeplab.checkpoints.checkpoint_file import Checkpoint
from deeplab.config import Config
from deeplab.execution.distributed import Cluster
from deeplab.schemas import TrainingState
from deeplab.tf_compat import tf
from deeplab.training.plan import Plan
from deeplab.training.setup import create_step
from tests.model.support import load_initial_weights
from tests.support import SMALL_MODEL, create_random_image

TINY_RUN = (*SMALL_MODEL, "--crop-size", 33, "--batch-size", 4)
SETTINGS = {
    **{"backbone": "resnet_v1_18", "weights": "none", "batch_size": 4, "crop_size": 33},
    **{
        "loss_stride": 1,
        "backbone_rate": 1,
        "head_rate": 1,
        "logits_rate": 1,
        "batch_norm_momentum": 0.9,
        "optimizer": "sgd",
    },
    **{"steps": 10, "learning_rate": 0.01, "warmup": 0, "validations": 1, "freeze": "none"},
    **{"batch_norm": "batch", "scale": (1, 1), "crops_per_image": 1, "resize": 1, "flip": True},
}
IMAGES = np.stack([create_random_image(seed, 33, 33) for seed in range(4)])
LABELS = np.where(IMAGES[..., 1] > 200, 255, IMAGES[..., 0] // 86).astype(np.uint8)


class StepHarness:
    """A step on fixed data. `as_gpu` builds the graph that a GPU gets, and runs it on the CPU."""

    def __init__(self, as_gpu=False, precision="float32", strategy=None, **settings):
        config = Config(**SETTINGS | settings)
        architecture, weights = load_initial_weights(config, list("abc"))
        devices = [*strategy.extended.worker_devices] if strategy else ["CPU:0"]
        strategy = strategy or tf.distribute.get_strategy()
        cluster = Cluster(strategy, devices, ["a GPU"] * as_gpu, precision)
        checkpoint, plan = Checkpoint(weights, TrainingState()), Plan.from_config(config)
        self.step, self.branch, _ = create_step(architecture, plan, cluster, checkpoint, [1] * 3)

    def create_iterators(self, images=IMAGES, labels=LABELS):
        count = len(self.step.cluster.local_devices)
        shards = zip(np.split(images, count), np.split(labels, count), strict=True)
        return self.step.create_iterators(tf.data.Dataset.from_tensors(s).repeat() for s in shards)

    def train(self, step_count=1, labels=LABELS):
        iterators = self.create_iterators(labels=labels)
        for _ in range(step_count):
            self.step.train(iterators)
        return self.copy_arrays()

    def copy_arrays(self):
        return {name: value.copy() for name, value in self.branch.read_arrays().items()}

    def compute_first_gradients(self, labels=LABELS):
        """Return the loss and the gradients. After SGD's first step, the momentum is the latter."""
        arrays = self.train(labels=labels)
        gradients = {k.removesuffix("/Momentum"): v for k, v in arrays.items() if "Momentum" in k}
        return self.branch.read_counters().loss_sum, gradients
