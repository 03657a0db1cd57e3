"""Compiles the decoder and the statistics for an H100, without a GPU, and prints XLA's figures.

    make cuda-compiler
    PYTHONPATH=.venv/cuda-compiler python -m benchmarks.compile_h100

The results are the real optimized programs, but they give no timing. cuDNN needs a device to
compile, so attention uses XLA's kernel, which needs more memory. A second table compares the
matmul FLOPs of realistic batches with the minimum. `--json` prints only the first table, as JSON.
"""

import itertools
import json
import os
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

os.environ["JAX_PLATFORMS"] = "cpu"  # The CUDA plugin crashes if it is initialized without a GPU.

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import ucq_jax
from benchmarks import flops
from benchmarks.synthetic import ALL_SHAPES, EXPERT_SHAPES, SHAPES
from ucq_jax.model.config import DecoderConfig
from ucq_jax.model.decoder import Decoder
from ucq_jax.model.families import parse_config
from ucq_jax.model.layers.builder import LoadedParameter
from ucq_jax.model.layers.self_attention import RopeTable
from ucq_jax.model.runtime import devices, memory, packing
from ucq_jax.model.runtime.compiled import CompiledFunctions

# The values are those of XLA's description of the H100 SXM.
H100 = """
gpu_device_info {
  threads_per_block_limit: 1024  threads_per_warp: 32  threads_per_core_limit: 2048
  shared_memory_per_block: 49152  shared_memory_per_core: 233472
  shared_memory_per_block_optin: 232448
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
  memory_bandwidth: 3352320000000  l2_cache_size: 52428800  device_memory_size: 84942979072
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  cuda_compute_capability { major: 9  feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0"  runtime_version: "13.0.0"  compile_time_toolkit_version: "13.0.0"
}
platform_name: "CUDA"
dnn_version_info { major: 9  minor: 10 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""


class ProgramRow(NamedTuple):
    """XLA's figures for one program.

    Attributes:
        num_dynamic_loops: The loops whose predicate the host must read at each iteration.
        working_bytes: Temporaries, outputs, and the KV caches of all layers.
        estimated_bytes: `estimate_working_bytes`, or None for the statistics.
    """

    name: str
    num_kernels: int
    num_dynamic_loops: int
    temporary_bytes: int
    working_bytes: int
    estimated_bytes: int | None


def describe_program(
    name: str, compiled: Any, cache_bytes: int = 0, estimated_bytes: int | None = None
) -> ProgramRow:
    """Returns the row of a compiled program."""
    lines, sizes = compiled.as_text().splitlines(), compiled.memory_analysis()
    output_bytes = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return ProgramRow(
        name=name,
        num_kernels=sum(bool(re.search(r" (fusion|custom-call)\(", line)) for line in lines),
        num_dynamic_loops=sum(" while(" in x and "known_trip_count" not in x for x in lines),
        temporary_bytes=sizes.temp_size_in_bytes,
        working_bytes=sizes.temp_size_in_bytes + output_bytes + cache_bytes,
        estimated_bytes=estimated_bytes,
    )


def compile_decoder(
    config: DecoderConfig, batch_config: packing.BatchConfig, batch: packing.PackedBatch, mesh: Mesh
) -> dict[str, Any]:
    """Returns the compiled programs for the shapes of `batch`, by name."""
    length, tiles = len(batch.tokens.ids), batch_config.tiles

    def make_spec(*shape: int, dtype: Any = jnp.bfloat16) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, PartitionSpec()))

    decoder = Decoder(lambda spec: LoadedParameter(make_spec(*spec.shape)), config)
    functions = CompiledFunctions(decoder, mesh, "bfloat16", tiles)
    caches = memory.get_cache_specs(config, "bfloat16", batch_config.num_slots)
    (tokens, all_queries, last_queries), caches = jax.tree.map(
        lambda x: make_spec(*x.shape, dtype=x.dtype), (batch, caches)
    )

    def make_attention_call(index: int, blocks: packing.QueryBlocks) -> tuple[Any, ...]:
        rope, rope_table = config.layers[index].rope, None
        if rope:
            angles = make_spec(length, 1, len(rope.frequencies), dtype=jnp.float32)
            rope_table = RopeTable(angles, angles, None)
        x = make_spec(length, config.width)
        return functions.attention[index], caches[index], x, rope_table, tokens, blocks

    def make_feed_forward_call(index: int, num_rows: int) -> tuple[Any, ...]:
        attended = make_spec(num_rows, decoder.layers[index].attention.output_size)
        return functions.feed_forward[index], [], make_spec(num_rows, config.width), attended, None

    num_outputs = packing.get_tree_capacity(length)
    letter_ids = make_spec(26, dtype="i4")
    calls = {
        "attention": make_attention_call(0, all_queries),
        "last attention": make_attention_call(max(caches), last_queries),
        "feed-forward": make_feed_forward_call(0, length),
        "last feed-forward": make_feed_forward_call(-1, num_outputs),
        "head": (functions.letter_logits, make_spec(num_outputs, config.width), letter_ids),
    }
    return {
        program: function.func.lower(*function.args, *arguments).compile()
        for program, (function, *arguments) in calls.items()
    }


def describe_decoder(name: str, mesh: Mesh) -> Iterator[ProgramRow]:
    """Yields the programs of a model's longest batch, with the maximum number of blocks."""
    config = parse_config(ALL_SHAPES[name])
    batch_config = devices.make_accelerator_batch_config(1024)
    batch = packing.make_empty_batch(batch_config.batch_lengths[-1], batch_config)
    cache_bytes = memory.count_cache_bytes(config, "bfloat16", batch_config.num_slots)
    estimated_bytes = memory.estimate_working_bytes(config, "bfloat16", batch_config)
    for program, compiled in compile_decoder(config, batch_config, batch, mesh).items():
        yield describe_program(f"{name}, {program}", compiled, cache_bytes, estimated_bytes)


def print_flops(name: str, num_shots: int, mesh: Mesh) -> None:
    """Prints a row for each program of the first batch of MMLU-like prompts, and their total."""
    config, trees = parse_config(ALL_SHAPES[name]), flops.make_prompt_trees(num_shots)
    max_tree_size = max(1024, 1 << (max(len(tree.tokens) for tree in trees) - 1).bit_length())
    batch_config = devices.make_accelerator_batch_config(max_tree_size)
    packer = packing.SequencePacker(trees, packing.sort_trees(trees), None)
    [batch], [spans] = next(packing.pack_batches([packer], batch_config))
    programs = compile_decoder(config, batch_config, batch, mesh)
    actual = {program: flops.count_matmul_flops(x.as_text()) for program, x in programs.items()}
    minimum = flops.count_min_flops(config, spans)
    for counts in actual, minimum:
        layer_flops = counts["attention"] + counts["feed-forward"]
        last_layer_flops = counts["last attention"] + counts["last feed-forward"] + counts["head"]
        counts["all layers"] = (len(config.layers) - 1) * layer_flops + last_layer_flops
    for program, count in actual.items():
        cells = (
            f"{count / 1e9:,.1f} | {minimum[program] / 1e9:,.1f} | {count / minimum[program]:.3f}"
        )
        print(f"| {name}, {program} | {num_shots} | {cells} |", flush=True)


def compile_statistics(mesh: Mesh) -> Iterator[ProgramRow]:
    """Yields `resample` and `simulate` for MMLU's size and 100,000 splits."""
    sharding = NamedSharding(mesh, PartitionSpec())
    scores = jax.ShapeDtypeStruct((14_042, 4), jnp.float32, sharding=sharding)
    answers = jax.ShapeDtypeStruct((14_042,), jnp.int32, sharding=sharding)
    for function in ucq_jax.resample, ucq_jax.simulate:

        def compute_set_sizes(*arrays: jax.Array, function: Any = function) -> jax.Array:
            return function(jax.random.key(0), *arrays, [0.05, 0.1], 100_000).set_size

        lowered = jax.jit(compute_set_sizes).lower(scores, answers)
        yield describe_program(function.__name__, lowered.compile({"xla_gpu_autotune_level": 0}))


def main() -> None:
    jax.devices()  # Discovers the plugin.
    topology = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1")
    mesh = Mesh(np.array(topology.devices), devices.SHARD_AXIS)
    rows = [row for name in ALL_SHAPES for row in describe_decoder(name, mesh)]
    rows += compile_statistics(mesh)
    if "--json" in sys.argv:
        print(json.dumps([row._asdict() for row in rows]))
        return
    print("| Program | Kernels | Data-dependent loops | Temporaries | Working memory | Estimate |")
    print("|---" * 6 + "|")
    for row in rows:
        sizes = (f"{size / 1e6:,.0f} MB" if size else "" for size in row[3:])
        print("|", " | ".join(map(str, [*row[:3], *sizes])), "|")
    print("\n| Program | Shots | Matmul GFLOPs | Minimum | Ratio |\n" + "|---" * 5 + "|")
    for name, num_shots in itertools.product(SHAPES | EXPERT_SHAPES, (0, 5)):
        print_flops(name, num_shots, mesh)


if __name__ == "__main__":
    main()
