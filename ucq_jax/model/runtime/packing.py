"""Packs prefix trees into batches of tokens, without padding and with each shared prefix once.

In sorted order, each prompt shares a prefix with its predecessor and adds only the remaining
tokens. Each token writes its key and value to a slot of the KV cache. Between batches only the
latest tree's slots are in use, because no later token attends to any other.

Shapes: T tokens of a batch, S slots, P tokens of the largest tree, X blocks, B queries of a block.
"""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ucq_jax.model.runtime.prefix_tree import Tree, get_common_prefix_length

# A batch of T tokens holds at most max(_MIN_TREE_CAPACITY, T / _TOKENS_PER_TREE) trees.
_TOKENS_PER_TREE = 32
_MIN_TREE_CAPACITY = 8
_BLOCK_COUNT_MULTIPLE = 64  # Each distinct number of blocks is a separate compilation.


class TileConfig(NamedTuple):
    """The tile sizes of attention and of the softmax over the vocabulary.

    Attributes:
        queries: B, the number of queries in an attention block.
        keys: The number of keys in a tile, which is doubled for blocks larger than `queries`.
        predictions: The number of tokens in one call of the softmax over the vocabulary.
        vocabulary: The number of vocabulary entries that this softmax reduces at a time.
        gathered_keys: The maximum number of keys that a dense attention kernel gathers at a time,
            over all blocks. It is a power of two, or 0 to use the tiled kernel.
        single_tree_queries: The maximum B in a batch of one tree, where a large block has little
            padding, or 0 to use `queries` there too.
    """

    queries: int
    keys: int
    predictions: int
    vocabulary: int
    gathered_keys: int = 0
    single_tree_queries: int = 0

    @property
    def static_shapes(self) -> bool:
        """Whether attention uses dense kernels, whose work depends only on the shapes."""
        return self.gathered_keys > 0


class BatchConfig(NamedTuple):
    """The compiled shapes, and the concurrency with which batches run.

    Attributes:
        batch_lengths: The permitted values of T, ascending. Each is compiled on first use.
        max_tree_size: P, a power of two and at least twice `tiles.keys`.
        num_workers: The number of threads that dispatch batches to each device.
        num_prefetched: The number of further batches dispatched before a result is read.
    """

    batch_lengths: tuple[int, ...]
    max_tree_size: int
    tiles: TileConfig
    num_workers: int = 1
    num_prefetched: int = 0

    @property
    def num_slots(self) -> int:
        """S, which covers the latest tree and the longest batch."""
        return self.max_tree_size + self.batch_lengths[-1]


class QueryBlocks(NamedTuple):
    """Blocks of queries, each of which belongs to one tree.

    Attributes:
        rows: [X, B] rows of the batch. A block with fewer than B queries repeats its last.
        tree_indices: [X, B] the indices of the same tokens in their tree.
        key_lengths: [X] the number of the tree's keys that each block reads; 0 if it is unused.
        slot_mapping: [X, P] the cache slot of each index of the block's tree.
        output_indices: The index of each requested output among the X B queries.
    """

    rows: np.ndarray
    tree_indices: np.ndarray
    key_lengths: np.ndarray
    slot_mapping: np.ndarray
    output_indices: np.ndarray


class PackedTokens(NamedTuple):
    """The T tokens of a batch, and the contents of the KV cache after they are written.

    Attributes:
        ids: [T] token ids.
        positions: [T] token positions.
        is_long: [T] whether a token uses `Rope.long_frequencies`.
        slots: [T] the cache slot of each token.
        slot_positions: [S] the position of the token in each slot.
        slot_subtree_ends: [S] that token's entry in `Tree.ends`.
        slot_parents: [S] the slot of that token's parent, if it has one.
    """

    ids: np.ndarray
    positions: np.ndarray
    is_long: np.ndarray
    slots: np.ndarray
    slot_positions: np.ndarray
    slot_subtree_ends: np.ndarray
    slot_parents: np.ndarray


class PackedBatch(NamedTuple):
    """The input of one forward pass.

    Attributes:
        all_queries: Blocks with an output for each of the T tokens.
        last_queries: Blocks of one query, with an output for each tree that ends in this batch.
    """

    tokens: PackedTokens
    all_queries: QueryBlocks
    last_queries: QueryBlocks


class Span(NamedTuple):
    """Tokens `start` to `stop` of tree `tree_index`, which begin at `row` of a batch."""

    tree_index: int
    start: int
    stop: int
    row: int
    is_last: bool


class CachedPrompt(NamedTuple):
    """A prompt whose keys and values are in `slots` of the KV cache."""

    tree: Tree
    slots: np.ndarray


class SequencePacker:
    """The queue of trees of one worker on one device.

    Attributes:
        num_pending_tokens: The number of tokens that remain to be packed.
    """

    def __init__(
        self, trees: Sequence[Tree], tree_indices: np.ndarray, cached: CachedPrompt | None
    ) -> None:
        shard = [trees[index] for index in tree_indices]
        self._latest_tree = cached.tree if cached else None
        self._latest_slots = cached.slots if cached else np.empty(0, np.int32)
        token_counts = count_new_tokens(shard, self._latest_tree)
        # Each entry is a tree's index, the tree, and the index of its first pending token.
        self._queue = collections.deque(
            (int(index), tree, len(tree.tokens) - token_count)
            for index, tree, token_count in zip(tree_indices, shard, token_counts, strict=True)
        )
        self.num_pending_tokens = sum(token_counts)

    def get_cached_prompt(self) -> CachedPrompt | None:
        """Returns the prompt that a later packer can reuse after all batches have run."""
        return CachedPrompt(self._latest_tree, self._latest_slots) if self._latest_tree else None

    @property
    def num_pending_trees(self) -> int:
        """The number of trees with tokens that remain to be packed."""
        return len(self._queue)

    def can_finish(self, length: int) -> bool:
        """Returns whether one batch of `length` tokens would empty the queue."""
        return self.num_pending_tokens <= length and len(self._queue) <= get_tree_capacity(length)

    def pack_batch(self, length: int, config: BatchConfig) -> tuple[PackedBatch, list[Span]]:
        """Returns the next batch of `length` tokens, and the spans in it."""
        batch = self._allocate_batch(length, config)
        tokens, all_queries, last_queries = batch
        spans: list[Span] = []
        row = block_index = 0
        while self._queue and row < length and len(spans) < get_tree_capacity(length):
            tree_index, tree, start = self._queue.popleft()
            stop = min(len(tree.tokens), start + length - row)
            span = Span(tree_index, start, stop, row, is_last=stop == len(tree.tokens))
            rows, indices = np.arange(row, row + stop - start), np.arange(start, stop)
            slots = np.concatenate([self._latest_slots[:start], tokens.slots[rows]])
            self._latest_tree, self._latest_slots = tree, slots

            tokens.ids[rows] = tree.tokens[indices]
            tokens.positions[rows] = tree.positions[indices]
            tokens.is_long[rows] = tree.is_long
            tokens.slot_positions[slots] = tree.positions[:stop]
            tokens.slot_subtree_ends[slots] = tree.ends[:stop]
            tokens.slot_parents[slots] = slots[tree.parents[:stop]]
            for offset in range(0, len(rows), config.tiles.queries):
                block = slice(offset, offset + config.tiles.queries)
                all_queries.output_indices[rows[block]] = _fill_block(
                    all_queries, block_index, rows[block], indices[block], slots
                )
                block_index += 1
            if span.is_last:
                _fill_block(last_queries, len(spans), rows[-1:], indices[-1:], slots)
                last_queries.output_indices[len(spans)] = len(spans)
            else:
                self._queue.appendleft((tree_index, tree, stop))
            spans.append(span)
            row += len(rows)
        self.num_pending_tokens -= row
        return batch, spans

    def _allocate_batch(self, length: int, config: BatchConfig) -> PackedBatch:
        """Returns an empty batch whose slots are disjoint from the latest tree's."""
        batch = make_empty_batch(length, config)
        is_free = np.ones(config.num_slots, bool)
        is_free[self._latest_slots] = False
        batch.tokens.slots[:] = np.flatnonzero(is_free)[:length]
        return batch


def get_tree_capacity(length: int) -> int:
    """Returns the maximum number of trees with tokens in a batch of `length` tokens."""
    return max(_MIN_TREE_CAPACITY, length // _TOKENS_PER_TREE)


def get_block_capacity(length: int, tiles: TileConfig) -> int:
    """Returns the maximum number of blocks in a batch. Each tree has at most one partial block."""
    return length // tiles.queries + get_tree_capacity(length)


def make_empty_batch(length: int, config: BatchConfig) -> PackedBatch:
    """Returns a batch of `length` padding tokens."""

    def make_zeros(*shape: int) -> np.ndarray:
        return np.zeros(shape, np.int32)

    def make_blocks(num_blocks: int, block_size: int, num_outputs: int) -> QueryBlocks:
        return QueryBlocks(
            rows=make_zeros(num_blocks, block_size),
            tree_indices=make_zeros(num_blocks, block_size),
            key_lengths=make_zeros(num_blocks),
            slot_mapping=make_zeros(num_blocks, config.max_tree_size),
            output_indices=make_zeros(num_outputs),
        )

    tokens = PackedTokens(
        ids=make_zeros(length),
        positions=make_zeros(length),
        is_long=np.zeros(length, bool),
        slots=np.arange(length, dtype=np.int32),
        slot_positions=make_zeros(config.num_slots),
        slot_subtree_ends=make_zeros(config.num_slots),
        slot_parents=make_zeros(config.num_slots),
    )
    num_blocks, num_trees = get_block_capacity(length, config.tiles), get_tree_capacity(length)
    return PackedBatch(
        tokens,
        all_queries=make_blocks(num_blocks, config.tiles.queries, length),
        last_queries=make_blocks(num_trees, 1, num_trees),
    )


def sort_trees(trees: Sequence[Tree]) -> np.ndarray:
    """Returns the order that maximizes each prompt's common prefix with its predecessor."""
    keys = [(tree.is_long, tree.prompt.tobytes()) for tree in trees]
    return np.array(sorted(range(len(trees)), key=keys.__getitem__))


def split_evenly(order: np.ndarray, costs: Sequence[int], num_shards: int) -> list[np.ndarray]:
    """Splits `order` into `num_shards` contiguous shards of approximately equal cost."""
    cumulative_costs = np.cumsum(costs)
    boundaries = cumulative_costs[-1] * np.arange(1, num_shards) / num_shards
    return np.split(order, np.searchsorted(cumulative_costs, boundaries, "right"))


def count_new_tokens(trees: Sequence[Tree], previous: Tree | None = None) -> list[int]:
    """Returns the number of each tree's tokens that it does not share with its predecessor."""
    token_counts = []
    for tree in trees:
        prefix_length = 0
        if previous and previous.is_long == tree.is_long:
            # A prompt's last token is always computed, because its logits are read.
            prefix_length = get_common_prefix_length(previous.prompt, tree.prompt[:-1])
        token_counts.append(len(tree.tokens) - prefix_length)
        previous = tree
    return token_counts


def pack_batches(
    packers: Sequence[SequencePacker], config: BatchConfig
) -> Iterator[tuple[list[PackedBatch], list[list[Span]]]]:
    """Yields one batch per packer, of the shortest length that finishes all, else the longest."""
    while any(packer.num_pending_tokens for packer in packers):
        lengths = (n for n in config.batch_lengths if all(p.can_finish(n) for p in packers))
        length = next(lengths, config.batch_lengths[-1])
        tiles = config.tiles
        if tiles.single_tree_queries and all(p.num_pending_trees <= 1 for p in packers):
            num_blocks = math.ceil(length / tiles.single_tree_queries)
            tiles = tiles._replace(queries=math.ceil(length / num_blocks))
        packed = (packer.pack_batch(length, config._replace(tiles=tiles)) for packer in packers)
        batches, spans = zip(*packed, strict=True)
        yield _trim_blocks(batches, tiles), list(spans)


def _trim_blocks(batches: Sequence[PackedBatch], tiles: TileConfig) -> list[PackedBatch]:
    """Drops most of the unused blocks and keys, which a dense kernel would gather."""
    if not tiles.static_shapes:
        return list(batches)
    key_lengths = np.max([batch.all_queries.key_lengths for batch in batches], axis=0)
    num_blocks = -(-np.count_nonzero(key_lengths) // _BLOCK_COUNT_MULTIPLE) * _BLOCK_COUNT_MULTIPLE
    num_keys = max(tiles.keys, 1 << (int(key_lengths.max()) - 1).bit_length())

    def trim_blocks(blocks: QueryBlocks) -> QueryBlocks:
        return QueryBlocks(
            rows=blocks.rows[:num_blocks],
            tree_indices=blocks.tree_indices[:num_blocks],
            key_lengths=blocks.key_lengths[:num_blocks],
            slot_mapping=blocks.slot_mapping[:num_blocks, :num_keys],
            output_indices=blocks.output_indices,
        )

    return [batch._replace(all_queries=trim_blocks(batch.all_queries)) for batch in batches]


def _fill_block(
    blocks: QueryBlocks, index: int, rows: np.ndarray, tree_indices: np.ndarray, slots: np.ndarray
) -> np.ndarray:
    """Assigns tokens of one tree to block `index`, and returns their indices among all queries."""
    block_size = blocks.rows.shape[1]
    padded_columns = np.minimum(np.arange(block_size), len(rows) - 1)
    blocks.rows[index] = rows[padded_columns]
    blocks.tree_indices[index] = tree_indices[padded_columns]
    blocks.key_lengths[index] = tree_indices[-1] + 1
    blocks.slot_mapping[index, : len(slots)] = slots
    return index * block_size + np.arange(len(rows))
