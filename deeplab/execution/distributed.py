"""The replicas on this machine and on other workers, and the communication between them."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from deeplab.config import Precision
from deeplab.errors import InputError
from deeplab.execution.devices import configure_devices, select_precision
from deeplab.progress import suppress_stderr
from deeplab.system import get_cpu_count
from deeplab.tf_compat import tf

MAX_BROADCAST_BYTES = 16384


def sum_over_replicas(values: Any) -> Any:
    return tf.distribute.get_replica_context().all_reduce("sum", values)


@dataclass
class Cluster:
    strategy: tf.distribute.Strategy
    local_devices: list[str]  # one for each replica of this worker
    gpu_names: list[str]
    precision: Precision
    rank: int = 0
    world_size: int = 1

    @property
    def replica_count(self) -> int:
        return len(self.local_devices) * self.world_size

    @property
    def replica_ids(self) -> range:
        """This worker's replicas, among those of all workers."""
        return range(self.rank * len(self.local_devices), (self.rank + 1) * len(self.local_devices))

    def __str__(self) -> str:
        hardware = ", ".join(self.gpu_names) or f"{get_cpu_count()} CPU cores"
        replicas = f", {self.replica_count} replicas" if self.replica_count > 1 else ""
        worker = f", worker {self.rank + 1} of {self.world_size}" if self.world_size > 1 else ""
        return f"Devices: {hardware}, {self.precision}{replicas}{worker}"

    def create_variables(self, values: Mapping[str, Any]) -> dict[str, tf.Variable]:
        """Each replica updates its own copy with the same all-reduced gradients."""
        with self.strategy.scope():
            return {
                name: tf.Variable(
                    value,
                    trainable=False,
                    synchronization=tf.VariableSynchronization.ON_READ,
                    aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
                )
                for name, value in values.items()
            }

    @cached_property
    def all_reduce(self) -> Any:
        def sum_values(values: tf.Tensor) -> tf.Tensor:
            return self.strategy.run(lambda: sum_over_replicas(tf.identity(values)))

        return tf.function(sum_values, autograph=False)

    def sum_over_workers(self, values: Any) -> np.ndarray:
        """Every worker must call this at the same point, with the same shape."""
        values = np.asarray(values, np.float64)
        if self.world_size == 1:
            return np.asarray(values)
        copies = self.strategy.experimental_local_results(self.all_reduce(tf.constant(values)))
        return np.asarray(copies[0].numpy() / len(copies))

    def broadcast_text(self, text: str) -> str:
        """Return the chief's `text` on every worker."""
        if self.world_size == 1:
            return text
        payload = (text.encode() if self.rank == 0 else b"").ljust(MAX_BROADCAST_BYTES, b"\0")
        received = self.sum_over_workers(np.frombuffer(payload, np.uint8))
        return received.astype(np.uint8).tobytes().rstrip(b"\0").decode()


def get_rank_and_world_size() -> tuple[int, int]:
    try:
        tf_config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        if not tf_config:
            return 0, 1
        tasks = [
            (job, index)
            for job in ("chief", "worker")
            for index in range(len(tf_config["cluster"].get(job, [])))
        ]
        return tasks.index((tf_config["task"]["type"], int(tf_config["task"]["index"]))), len(tasks)
    except ValueError, KeyError, TypeError, AttributeError:
        raise InputError(
            'TF_CONFIG: must have the form {"cluster": {"worker": ["a:2222", "b:2222"]}, '
            '"task": {"type": "worker", "index": 0}}, with this task among the workers.'
        ) from None


def create_cluster(choice: str | None, precision: Precision | None, is_training: bool) -> Cluster:
    """Use every chosen device, and in training every worker. Call this before any TensorFlow op."""
    gpus = configure_devices(choice, requires_usable_gpu=is_training)
    rank, world_size = get_rank_and_world_size() if is_training else (0, 1)
    strategy, devices = tf.distribute.get_strategy(), ["/device:GPU:0" if gpus else "/device:CPU:0"]
    with suppress_stderr():
        if world_size > 1:
            # No timeout_seconds: it starts a thread for each collective, which lives for the whole
            # timeout. The coordination service's heartbeat detects a lost worker.
            implementations = tf.distribute.experimental.CommunicationImplementation
            options = tf.distribute.experimental.CommunicationOptions(
                implementation=implementations.NCCL if gpus else implementations.AUTO
            )
            strategy = tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
        elif len(gpus) > 1 or (not gpus and "," in (choice or "")):
            logical_devices = tf.config.list_logical_devices("GPU" if gpus else "CPU")
            strategy = tf.distribute.MirroredStrategy(logical_devices)
    if strategy.num_replicas_in_sync > 1:
        devices = [*strategy.extended.worker_devices]
    names = [tf.config.experimental.get_device_details(g).get("device_name", g.name) for g in gpus]
    cluster = Cluster(
        strategy, devices, names, precision or select_precision(gpus), rank, world_size
    )
    # Only float16 scales its gradients, so either all workers use it or none does.
    if cluster.sum_over_workers(cluster.precision == "float16") not in (0, world_size):
        cluster.precision = "float32" if cluster.precision == "float16" else cluster.precision
    return cluster
