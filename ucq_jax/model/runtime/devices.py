"""Chooses the compute dtype, the sharding of the weights and the batch shapes for the devices."""

from pathlib import Path
from typing import NamedTuple

import jax
import psutil
from jax.sharding import Mesh, NamedSharding, PartitionSpec
lazy import joblib

from ucq_jax.errors import InputError
from ucq_jax.model.config import DecoderConfig
from ucq_jax.model.runtime.memory import count_flops_per_token, estimate_working_bytes
from ucq_jax.model.runtime.packing import BatchConfig, TileConfig

SHARD_AXIS = "shards"  # The only mesh axis: each device runs its own shard of the prompts.

# On a CPU, an attention tile and a vocabulary tile should fit in the processor's cache.
CPU_TILES = TileConfig(
    queries=32, keys=64, predictions=256, vocabulary=2048, single_tree_queries=128
)
# A CPU's time is proportional to the batch length, so the lengths are closely spaced.
CPU_BATCH_LENGTHS = 32, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 448, 512, 1024
# An accelerator needs few, large kernels, and no loop whose trip count the host must read back.
ACCELERATOR_TILES = TileConfig(
    queries=64, keys=256, predictions=2048, vocabulary=32768, gathered_keys=2**16
)
ACCELERATOR_BATCH_LENGTHS = 128, 512, 2048, 4096, 8192
# Weights are upcast at load time if that takes at most this much additional memory. Upcasting in
# each batch saves memory, but its cost is independent of the batch length.
MAX_UPCAST_BYTES = 400 * 10**6

_MIN_CPU_BATCH_LIMIT = 256
_MAX_IN_FLIGHT_FLOPS_PER_CORE = 2 * 10**12  # About 25 s, which bounds the loss from an interrupt.
_MIN_TREE_SIZE = 1024  # Prompts up to this length share one compiled shape.
_CGROUP_ROOT, _PROCESS_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


class Placement(NamedTuple):
    """The distribution of a model's weights over the devices.

    Attributes:
        is_sharded: Whether each device holds a slice of each weight, and gathers one layer at a
            time. Otherwise the weights are replicated.
        free_bytes: The memory of a device that the weights do not use.
    """

    mesh: Mesh
    is_sharded: bool
    free_bytes: int

    def get_sharding(self, shape: tuple[int, ...]) -> NamedSharding:
        """Returns the sharding of a weight of `shape`."""
        divisible_axes = [axis for axis, size in enumerate(shape) if size % self.mesh.size == 0]
        if not (self.is_sharded and divisible_axes):
            return NamedSharding(self.mesh, PartitionSpec())
        return NamedSharding(self.mesh, PartitionSpec(*[None] * divisible_axes[0], SHARD_AXIS))


def get_default_dtype() -> str:
    """Returns bfloat16 on an accelerator, and float32 on a CPU, where it is often emulated."""
    return "float32" if jax.default_backend() == "cpu" else "bfloat16"


def get_device_bytes() -> int:
    """Returns the memory of one device. CPU devices share the host's memory equally."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"]
    return min([psutil.virtual_memory().total, *_read_cgroup_limits()]) // jax.local_device_count()


def choose_placement(weight_bytes: int) -> Placement:
    """Replicates the weights if they take at most 70 % of a device, and otherwise shards them."""
    mesh, device_bytes = Mesh(jax.devices(), SHARD_AXIS), get_device_bytes()
    is_sharded = weight_bytes > 0.7 * device_bytes
    bytes_per_device = weight_bytes // mesh.size if is_sharded else weight_bytes
    if bytes_per_device > 0.95 * device_bytes:
        gpu_hint = " XLA_CLIENT_MEM_FRACTION=0.95 lets JAX use 95 % of each GPU."
        raise InputError(
            f"The weights take {weight_bytes / 1e9:.1f} GB, but there is {mesh.size} device(s) of "
            f"{device_bytes / 1e9:.1f} GB. Use more devices, a smaller model, or --endpoint."
            + (gpu_hint if jax.default_backend() == "gpu" else "")
        )
    return Placement(mesh, is_sharded, device_bytes - bytes_per_device)


def choose_batch_config(
    model_config: DecoderConfig, dtype: str, free_bytes: int, largest_tree_size: int
) -> BatchConfig:
    """Returns the longest batches that fit in `free_bytes`, for trees of `largest_tree_size`."""
    max_tree_size = max(_MIN_TREE_SIZE, 1 << (largest_tree_size - 1).bit_length())
    config = _make_default_batch_config(model_config, max_tree_size)
    while (required_bytes := estimate_working_bytes(model_config, dtype, config)) > free_bytes:
        if len(config.batch_lengths) == 1:
            raise InputError(
                f"Prompts of {largest_tree_size:,} tokens need {required_bytes / 1e9:.1f} GB in "
                f"addition to the weights, but {free_bytes / 1e9:.1f} GB is free. "
                "Use fewer shots (--shots), or a device with more memory."
            )
        config = config._replace(batch_lengths=config.batch_lengths[:-1], num_workers=1)
    return config


def make_accelerator_batch_config(max_tree_size: int) -> BatchConfig:
    """Returns the batch shapes of a GPU or TPU with sufficient memory."""
    return BatchConfig(
        ACCELERATOR_BATCH_LENGTHS, max_tree_size, ACCELERATOR_TILES, num_prefetched=1
    )


def _make_default_batch_config(model_config: DecoderConfig, max_tree_size: int) -> BatchConfig:
    if jax.default_backend() != "cpu":
        return make_accelerator_batch_config(max_tree_size)
    flops_per_token = count_flops_per_token(model_config)
    num_cores = joblib.cpu_count()  # It respects the process's affinity and its cgroup's quota.
    max_tokens = _MAX_IN_FLIGHT_FLOPS_PER_CORE * num_cores // flops_per_token
    lengths = tuple(n for n in CPU_BATCH_LENGTHS if n <= max(max_tokens, _MIN_CPU_BATCH_LIMIT))
    # The tiled attention kernel uses one core, so a second worker keeps the other cores busy.
    uses_two_workers = num_cores > 1 and max_tokens >= 2 * lengths[-1] and jax.device_count() == 1
    return BatchConfig(lengths, max_tree_size, CPU_TILES, num_workers=2 if uses_two_workers else 1)


def _read_cgroup_limits() -> list[int]:
    """Returns the memory limits in bytes that a container or a batch system has set."""
    paths = []
    for line in _PROCESS_CGROUPS.read_text().splitlines() if _PROCESS_CGROUPS.exists() else ():
        _, controller, group = line.split(":", 2)
        # Version 2 of cgroups names no controller. The limits of all ancestor groups apply.
        filename = "memory.limit_in_bytes" if controller else "memory.max"
        group_path = Path(group.lstrip("/"))
        directories = group_path, *group_path.parents
        paths += [_CGROUP_ROOT / controller / directory / filename for directory in directories]
    limits = [path.read_text().strip() for path in paths if path.exists()]
    return [int(limit) for limit in limits if limit != "max"]
