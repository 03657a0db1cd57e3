"""A mixture of experts, whose work follows the active experts and which drops no token.

Each token is assigned to A of the N experts. The T A assignments are sorted by expert, and each
expert's are cut into blocks, so that a block is a dense matmul with one expert's weights.
`lax.ragged_dot` is not used, because XLA computes it for all N experts, on CPUs and GPUs.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from ucq_jax.model.config import ExpertConfig
from ucq_jax.model.layers.builder import LayerBuilder
from ucq_jax.model.layers.primitives import (
    ACTIVATIONS,
    RMSNorm,
    project_columns,
    transpose_matrix,
)

# On a CPU, an expert's last block has the smallest of these sizes that holds its assignments.
_CPU_BLOCK_SIZES = 16, 32, 64, 96, 128, 160, 192, 256
# On an accelerator, gathering an expert's weights takes about as long as this many rows' matmuls.
_GATHER_COST_IN_ROWS = 512
# The maximum number of gathered weights and of activations that static blocks hold at a time.
_MAX_STATIC_ELEMENTS = 2**28


class _Blocks(NamedTuple):
    """X blocks of at most M assignments.

    Attributes:
        experts: [X] the expert of each block.
        sizes: [X] the number of its assignments, which is 0 for the unused blocks at the end.
        assignments: [X, M] their indices among the T A, padded with T A.
    """

    experts: jax.Array
    sizes: jax.Array
    assignments: jax.Array


class MixtureOfExperts(nnx.Module):
    """A router and N gated multilayer perceptrons."""

    def __init__(self, builder: LayerBuilder, config: ExpertConfig) -> None:
        width, count, size = builder.config.width, config.num_experts, config.intermediate_size
        self.config, self.activation = nnx.static(config), builder.config.activation
        self.input_norm = builder.build_norm("norm_before_experts", width)
        weight = builder.build_optional_parameter("router_norm", width)
        epsilon = builder.config.rms_norm_eps
        self.router_norm = None if weight is None else RMSNorm(weight.get_value(), 0.0, epsilon)
        self.router = builder.build_linear("router", width, count)
        self.expert_scales = builder.build_optional_parameter("expert_scales", count)
        self.gate_up = builder.build_expert_weights("expert_gate_up", (count, 2 * size, width))
        self.gate_up_bias = builder.build_optional_parameter("expert_gate_up_bias", count, 2 * size)
        self.down = builder.build_expert_weights("expert_down", (count, width, size))
        self.down_bias = builder.build_optional_parameter("expert_down_bias", count, width)
        self.output_norm = builder.build_norm("norm_after_experts", width)

    def __call__(self, x: jax.Array, static_shapes: bool) -> jax.Array:
        """Returns the weighted sum of the active experts' outputs for [T, D] hidden states.

        Args:
            static_shapes: Whether to compute a fixed number of equal blocks, which is
                differentiable and suits an accelerator. Otherwise only the used blocks are
                computed, with less padding, in loops whose trip counts depend on the routing.
        """
        inputs = self.input_norm(x)
        if self.router_norm is None:
            weights, experts = self._route(inputs)
        else:
            weights, experts = self._route(self.router_norm(x) * x.shape[1] ** -0.5)
        run_experts = self._run_static_blocks if static_shapes else self._run_dynamic_blocks
        return self.output_norm(run_experts(inputs, weights, experts).astype(x.dtype))

    def _route(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the [T, A] float32 weights and indices of each token's active experts."""
        logits = self.router(x).astype(jnp.float32)
        top_logits, experts = lax.top_k(logits, self.config.num_active)
        competitors = top_logits if self.config.renormalize else logits
        weights = jnp.exp(top_logits - jax.nn.logsumexp(competitors, axis=1, keepdims=True))
        if self.expert_scales is not None:
            weights *= self.expert_scales[...][experts]
        return weights, experts

    def _run_static_blocks(self, x: jax.Array, weights: jax.Array, experts: jax.Array) -> jax.Array:
        num_blocks, block_size, group_size = plan_static_blocks(len(x), x.shape[1], self.config)
        blocks = _make_blocks(experts, self.config.num_experts, num_blocks, block_size)

        @jax.checkpoint  # Otherwise a gradient would keep a copy of the weights for each block.
        def run_block(block: _Blocks) -> jax.Array:
            inputs = x.at[block.assignments // self.config.num_active].get(mode="clip")
            return self._run_expert(block.experts, inputs.T).T

        outputs = lax.map(run_block, blocks, batch_size=group_size).reshape(-1, x.shape[1])
        # A gather has a deterministic sum, which a scatter-add on a GPU does not.
        rows = jnp.zeros(experts.size, jnp.int32)
        rows = rows.at[blocks.assignments.ravel()].set(jnp.arange(len(outputs)), mode="drop")
        return (weights[:, :, None] * outputs[rows.reshape(experts.shape)]).sum(1)

    def _run_dynamic_blocks(
        self, x: jax.Array, weights: jax.Array, experts: jax.Array
    ) -> jax.Array:
        # An expert has at most one assignment from each token.
        num_sizes = 1 + sum(size < len(x) for size in _CPU_BLOCK_SIZES[:-1])
        sizes = _CPU_BLOCK_SIZES[:num_sizes]
        num_blocks = _count_blocks(len(x), self.config, sizes[-1])
        blocks = _make_blocks(experts, self.config.num_experts, num_blocks, sizes[-1])

        def run_block(size: int, index: jax.Array) -> jax.Array:
            rows = blocks.assignments[index, :size] // self.config.num_active
            columns = transpose_matrix(x.at[rows].get(mode="clip"))
            outputs = transpose_matrix(self._run_expert(blocks.experts[index], columns))
            return jnp.pad(outputs, ((0, sizes[-1] - size), (0, 0)))

        def add_block(index: jax.Array, sums: jax.Array) -> jax.Array:
            size_index = (jnp.array(sizes) < blocks.sizes[index]).sum()
            outputs = lax.switch(
                size_index, [functools.partial(run_block, n) for n in sizes], index
            )
            assignments = blocks.assignments[index]
            outputs = weights.ravel().at[assignments].get(mode="clip")[:, None] * outputs
            return sums.at[assignments // self.config.num_active].add(outputs, mode="drop")

        sums = jnp.zeros(x.shape, jnp.float32)
        return lax.fori_loop(0, jnp.count_nonzero(blocks.sizes), add_block, sums)

    def _run_expert(self, expert: jax.Array, columns: jax.Array) -> jax.Array:
        """Returns one expert's [D, M] outputs for [D, M] inputs."""

        def apply_linear(weights: nnx.Param, biases: nnx.Param | None, x: jax.Array) -> jax.Array:
            bias = None if biases is None else biases[...][expert]
            return project_columns(weights[...][expert], bias, x)

        hidden = apply_linear(self.gate_up, self.gate_up_bias, columns)
        if self.config.clipped_swiglu is None:
            gate, up = jnp.split(hidden, 2)
            hidden = ACTIVATIONS[self.activation](gate) * up
        else:
            alpha, limit = self.config.clipped_swiglu
            gate, up = jnp.minimum(hidden[::2], limit), jnp.clip(hidden[1::2], -limit, limit)
            hidden = (up + 1) * gate * jax.nn.sigmoid(alpha * gate)
        return apply_linear(self.down, self.down_bias, hidden)


def plan_static_blocks(num_tokens: int, width: int, config: ExpertConfig) -> tuple[int, int, int]:
    """Returns the number of blocks, their size M, and the number that is computed at a time."""
    # This minimizes the cost of T A / M + N blocks, each of which gathers an expert's weights.
    best_size = math.sqrt(
        _GATHER_COST_IN_ROWS * num_tokens * config.num_active / config.num_experts
    )
    block_size = min(2 ** round(math.log2(best_size)), num_tokens)
    num_blocks = _count_blocks(num_tokens, config, block_size)
    max_group_size = max(1, _MAX_STATIC_ELEMENTS // count_block_elements(block_size, width, config))
    num_groups = math.ceil(num_blocks / max_group_size)
    group_size = math.ceil(num_blocks / num_groups)
    return num_groups * group_size, block_size, group_size


def count_block_elements(block_size: int, width: int, config: ExpertConfig) -> int:
    """Returns the number of one block's weights and activations."""
    size = config.intermediate_size
    return 3 * width * size + block_size * (2 * width + 3 * size)


def _count_blocks(num_tokens: int, config: ExpertConfig, block_size: int) -> int:
    """Returns the number of blocks that suffices for any routing."""
    num_assignments = num_tokens * config.num_active
    return min(
        num_assignments,
        (num_assignments + config.num_experts * (block_size - 1)) // block_size,
        config.num_experts * math.ceil(num_tokens / block_size),
    )


def _make_blocks(experts: jax.Array, num_experts: int, num_blocks: int, block_size: int) -> _Blocks:
    """Groups the assignments of [T, A] `experts`."""
    counts = jnp.bincount(experts.ravel(), length=num_experts)
    block_counts = -(-counts // block_size)
    block_ends, indices = block_counts.cumsum(), jnp.arange(block_size)
    block_indices = jnp.arange(num_blocks)
    block_experts = (block_ends[:-1] <= block_indices[:, None]).sum(1)
    offsets = block_size * (block_indices - (block_ends - block_counts)[block_experts])
    sizes = jnp.clip(counts[block_experts] - offsets, 0, block_size)
    starts = (counts.cumsum() - counts)[block_experts] + offsets
    assignments = jnp.argsort(experts.ravel()).at[starts[:, None] + indices].get(mode="clip")
    return _Blocks(
        block_experts, sizes, jnp.where(indices < sizes[:, None], assignments, experts.size)
    )
