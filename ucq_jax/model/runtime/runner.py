"""Runs prefix trees through the decoder in packed batches, on every device."""

import collections
import concurrent.futures
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ucq_jax.model.decoder import Decoder
from ucq_jax.model.runtime import packing
from ucq_jax.model.runtime.compiled import CompiledFunctions
from ucq_jax.model.runtime.devices import SHARD_AXIS
from ucq_jax.model.runtime.memory import get_cache_specs
from ucq_jax.model.runtime.packing import (
    BatchConfig,
    CachedPrompt,
    PackedBatch,
    SequencePacker,
    Span,
)
from ucq_jax.model.runtime.prefix_tree import Targets, Tree


class LetterLogits(NamedTuple):
    """The next-token logits of the Q prompts that end in one batch.

    Attributes:
        prompt_indices: [Q].
        logits: [Q, number of letters].
        logsumexp: [Q] log-sum-exp over the vocabulary.
    """

    prompt_indices: np.ndarray
    logits: np.ndarray
    logsumexp: np.ndarray


class LogLikelihoods(NamedTuple):
    """The log-likelihoods of the sequences that end in one batch.

    Attributes:
        values: The summed log-probability of each sequence's continuation tokens.
    """

    sequence_indices: np.ndarray
    values: np.ndarray


class WorkerState(NamedTuple):
    """The buffers that a worker keeps between batches and calls. Batches update them in place.

    Attributes:
        cache: By layer index, the arrays of `get_cache_specs`, on each device.
        upcast_buffers: Buffers for one layer's upcast weights, by their shapes.
        cached_prompts: For each device, the prompt that the last call left in `cache`.
    """

    cache: dict[int, Any]
    upcast_buffers: dict[tuple[tuple[int, ...], ...], list[jax.Array]]
    cached_prompts: list[CachedPrompt | None]


# Dispatches a batch, given each device's spans, and returns a function that blocks for the result.
type _Dispatcher[Result] = Callable[
    [WorkerState, PackedBatch, list[list[Span]]], Callable[[], Result]
]


class ModelRunner:
    """Runs a decoder with one `BatchConfig`. Calls must not overlap."""

    def __init__(self, decoder: Decoder, mesh: Mesh, dtype: str, config: BatchConfig) -> None:
        self.decoder, self.mesh, self.dtype, self.config = decoder, mesh, dtype, config
        self.functions = CompiledFunctions(decoder, mesh, dtype, config.tiles)
        self._row_sharding = NamedSharding(mesh, PartitionSpec(SHARD_AXIS))
        self._idle_states: dict[int, WorkerState] = {}  # By worker index.

    def compute_letter_logits(
        self, prompts: Sequence[Tree], letter_ids: Sequence[int]
    ) -> Iterator[LetterLogits]:
        """Yields the logits of `letter_ids` after all `prompts`, by batch and in any order."""
        device_letter_ids = self._put_shards([np.array(letter_ids, np.int32)] * self.mesh.size)

        def dispatch_batch(state: WorkerState, batch: PackedBatch, spans: list[list[Span]]) -> Any:
            outputs = self.run_letter_batch(state, batch, device_letter_ids)
            finished = [[span.tree_index for span in shard if span.is_last] for shard in spans]

            def get_result() -> LetterLogits:
                logits, logsumexp = (self._gather_shards([x], finished) for x in outputs)
                indices = np.array([index for shard in finished for index in shard], int)
                return LetterLogits(indices, np.concatenate(logits), np.concatenate(logsumexp))

            return get_result

        return self._run_workers(prompts, dispatch_batch)

    def compute_log_likelihoods(
        self, trees: Sequence[Tree], targets: Sequence[Targets]
    ) -> Iterator[LogLikelihoods]:
        """Yields the log-likelihoods of all sequences in `targets`, by batch and in any order."""
        sums = np.zeros(1 + max(tree_targets.sequences.max() for tree_targets in targets))

        def dispatch_batch(state: WorkerState, batch: PackedBatch, spans: list[list[Span]]) -> Any:
            x = self._run_layers(state, batch, only_last_tokens=False)
            shard_targets = [_select_batch_targets(shard, targets) for shard in spans]
            rows = [shard.nodes for shard in shard_targets]
            token_ids = [shard.tokens for shard in shard_targets]
            unique_rows = [np.unique(shard) for shard in rows]  # One softmax for each node.
            logsumexp_chunks = self._run_in_chunks(self.functions.logsumexp, x, unique_rows)
            logit_chunks = self._run_in_chunks(self.functions.token_logits, x, rows, token_ids)

            def get_result() -> LogLikelihoods:
                for shard, logits, logsumexp, softmax_rows in zip(
                    shard_targets,
                    self._gather_shards(logit_chunks, rows),
                    self._gather_shards(logsumexp_chunks, unique_rows),
                    unique_rows,
                    strict=True,
                ):
                    logprobs = logits - logsumexp[np.searchsorted(softmax_rows, shard.nodes)]
                    np.add.at(sums, shard.sequences, np.minimum(logprobs, 0))
                finished = [targets[s.tree_index] for shard in spans for s in shard if s.is_last]
                indices = np.unique(_concatenate_targets(finished).sequences)
                return LogLikelihoods(indices, sums[indices])

            return get_result

        return self._run_workers(trees, dispatch_batch)

    def run_letter_batch(
        self, state: WorkerState, batch: PackedBatch, letter_ids: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns a batch's letter logits and log-sum-exps."""
        x = self._run_layers(state, batch, only_last_tokens=True)
        return self.functions.letter_logits(x, letter_ids)

    def create_state(self) -> WorkerState:
        """Returns the state of a worker before its first batch."""

        def make_zeros(shape: tuple[int, ...], dtype: Any = self.dtype) -> jax.Array:
            shape = shape[0] * self.mesh.size, *shape[1:]
            return jnp.zeros(shape, dtype, device=self._row_sharding)

        specs = get_cache_specs(self.decoder.config, self.dtype, self.config.num_slots)
        return WorkerState(
            cache=jax.tree.map(lambda spec: make_zeros(spec.shape, spec.dtype), specs),
            upcast_buffers={
                shapes: list(map(make_zeros, shapes))
                for shapes in dict.fromkeys(self.functions.upcast_shapes)
            },
            cached_prompts=[None] * self.mesh.size,
        )

    def _run_workers[Result](
        self, trees: Sequence[Tree], dispatch_batch: _Dispatcher[Result]
    ) -> Iterator[Result]:
        order = packing.sort_trees(trees)
        costs = packing.count_new_tokens([trees[index] for index in order])
        # A small job stays on the first worker, which has cached the previous small job's prefix.
        if self.config.num_workers == 1 or sum(costs) <= 2 * self.config.batch_lengths[-1]:
            shards = packing.split_evenly(order, costs, self.mesh.size)
            yield from self._run_worker(0, trees, shards, dispatch_batch)
            return
        count = self.config.num_workers
        shards = packing.split_evenly(order, costs, count * self.mesh.size)
        workers = [
            self._run_worker(i, trees, shards[i::count], dispatch_batch) for i in range(count)
        ]
        with concurrent.futures.ThreadPoolExecutor(count) as pool:
            while results := list(filter(None, pool.map(next, workers, [None] * count))):
                yield from results

    def _run_worker[Result](
        self,
        worker_index: int,
        trees: Sequence[Tree],
        shards: list[np.ndarray],
        dispatch_batch: _Dispatcher[Result],
    ) -> Iterator[Result]:
        """Runs one shard of `trees` on each device."""
        # The state is released only after the last batch, so a failed or abandoned call leaves
        # no partially written cache.
        state = self._idle_states.pop(worker_index, None) or self.create_state()
        packers = [
            SequencePacker(trees, shard, cached_prompt)
            for shard, cached_prompt in zip(shards, state.cached_prompts, strict=True)
        ]
        pending: collections.deque[Callable[[], Result]] = collections.deque()
        for batches, spans in packing.pack_batches(packers, self.config):
            if len(pending) > self.config.num_prefetched:  # Packing overlapped with the devices.
                yield pending.popleft()()
            pending.append(dispatch_batch(state, self._put_shards(batches), spans))
        results = [get_result() for get_result in pending]
        state.cached_prompts[:] = [packer.get_cached_prompt() for packer in packers]
        self._idle_states[worker_index] = state
        yield from results

    def _run_layers(
        self, state: WorkerState, batch: PackedBatch, only_last_tokens: bool
    ) -> jax.Array:
        """Returns the final hidden states of all tokens, or of those in `batch.last_queries`.

        In the latter case, the other tokens stop after the last layer that writes to the cache.
        """
        functions, (tokens, blocks, last_blocks) = self.functions, batch
        selection_index = max(state.cache) if only_last_tokens else None
        inputs = functions.embed_tokens(tokens)
        for index, layer in enumerate(self.decoder.config.layers):
            source = index if layer.key_value_source is None else layer.key_value_source
            blocks = last_blocks if index == selection_index else blocks
            rope_table = inputs.rope_tables[functions.rope_indices[index]]
            state.cache[source], attended = functions.attention[index](
                state.cache[source], inputs.x, rope_table, tokens, blocks
            )
            if index == selection_index:
                inputs, tokens, blocks = functions.select_last_tokens(inputs, tokens, blocks)
            buffers, shapes = state.upcast_buffers, functions.upcast_shapes[index]
            buffers[shapes], x = functions.feed_forward[index](
                buffers[shapes], inputs.x, attended, inputs.embeddings[index]
            )
            inputs = inputs._replace(x=x)
        return inputs.x

    def _run_in_chunks(
        self, function: Callable[..., jax.Array], x: jax.Array, *columns: list[np.ndarray]
    ) -> list[jax.Array]:
        """Calls `function` on `x` and fixed-size chunks of `columns`, which are per device."""
        size = min(len(x) // self.mesh.size, self.config.tiles.predictions)

        def put_chunk(column: list[np.ndarray], start: int) -> jax.Array:
            chunks = [shard[start : start + size] for shard in column]
            return self._put_shards([np.pad(chunk, (0, size - len(chunk))) for chunk in chunks])

        starts = range(0, max(1, *map(len, columns[0])), size)
        return [function(x, *(put_chunk(column, start) for column in columns)) for start in starts]

    def _put_shards(self, shards: Sequence[Any]) -> Any:
        """Transfers `shards[i]`, which is a pytree of arrays, to device i of the mesh."""
        devices = zip(shards, self.mesh.devices.flat, strict=True)
        local = [shard for shard, device in devices if device.process_index == jax.process_index()]
        arrays = jax.tree.map(lambda *parts: np.concatenate(parts), *local)
        return jax.make_array_from_process_local_data(self._row_sharding, arrays)

    def _gather_shards(self, chunks: list[jax.Array], inputs: Sequence[Any]) -> list[np.ndarray]:
        """Returns each device's concatenated `chunks`, truncated to the length of its `inputs`."""
        gathered = multihost_utils.process_allgather(chunks, tiled=True)
        shards = zip(*(np.split(chunk, self.mesh.size) for chunk in gathered), strict=True)
        pairs = zip(shards, inputs, strict=True)
        return [np.concatenate(parts)[: len(items)] for parts, items in pairs]


def _select_batch_targets(spans: list[Span], targets: Sequence[Targets]) -> Targets:
    """Returns the targets that a batch predicts, with rows of the batch as their nodes."""
    parts = []
    for span in spans:
        sequences, nodes, tokens = targets[span.tree_index]
        in_span = (span.start <= nodes) & (nodes < span.stop)
        rows = nodes[in_span] - span.start + span.row
        parts.append(Targets(sequences[in_span], rows, tokens[in_span]))
    return _concatenate_targets(parts)


def _concatenate_targets(parts: list[Targets]) -> Targets:
    empty = np.empty((len(Targets._fields), 0), np.int32)
    return Targets(*np.concatenate([empty, *parts], axis=1))
