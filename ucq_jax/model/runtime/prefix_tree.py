"""Merges a prompt and its continuations into a prefix tree, which stores each prefix once."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

_NO_END = np.iinfo(np.int32).max
# Continuations beyond this many nodes start another tree, which bounds the KV cache.
_MAX_NODES = 384


class Tree(NamedTuple):
    """N tokens in depth-first order: a prompt, then the nodes of its continuations, if any.

    Attributes:
        tokens: [N] token ids.
        positions: [N] each token's depth in the tree, which is its position for the model.
        ends: [N] the index past each token's descendants. Token i attends to j if
            j <= i < ends[j].
        parents: [N] the index of each token's parent, which is -1 for the first.
        prompt_length: The number of prompt tokens.
        is_long: Whether the tokens use `Rope.long_frequencies`.
    """

    tokens: np.ndarray
    positions: np.ndarray
    ends: np.ndarray
    parents: np.ndarray
    prompt_length: int
    is_long: bool

    @property
    def prompt(self) -> np.ndarray:
        """The tokens that another tree may share."""
        return self.tokens[: self.prompt_length]


class Targets(NamedTuple):
    """One entry for each token of each continuation in a tree.

    Attributes:
        sequences: The index of the token's sequence.
        nodes: The index of the node whose output predicts the token.
        tokens: The token id.
    """

    sequences: np.ndarray
    nodes: np.ndarray
    tokens: np.ndarray


def build_linear_trees(prompts: Sequence[np.ndarray], max_short_length: int) -> list[Tree]:
    """Returns each prompt as a tree without branches."""
    max_length = max(map(len, prompts))
    positions, ends = np.arange(max_length), np.full(max_length, _NO_END)
    parents = positions - 1
    return [
        Tree(
            tokens=np.asarray(prompt, np.int32),
            positions=positions[: len(prompt)],
            ends=ends[: len(prompt)],
            parents=parents[: len(prompt)],
            prompt_length=len(prompt),
            is_long=len(prompt) > max_short_length,
        )
        for prompt in prompts
    ]


def build_continuation_trees(
    sequences: Sequence[np.ndarray], starts: Sequence[int], max_short_length: int
) -> Iterator[tuple[Tree, Targets]]:
    """Yields trees of the sequences that share a prompt, which is `sequence[:start]`."""
    continuations_by_prompt: dict[tuple[bytes, bool], dict[int, list[int]]] = (
        collections.defaultdict(dict)
    )
    for sequence_index, (sequence, start) in enumerate(zip(sequences, starts, strict=True)):
        if not 0 < start < len(sequence):
            raise ValueError(
                f"starts[{sequence_index}]={start} must be between 1 and {len(sequence) - 1}, so "
                "that both the prompt and the continuation have a token."
            )
        tokens = np.asarray(sequence, np.int32)
        is_long = len(tokens) - 1 > max_short_length
        continuations_by_prompt[tokens[:start].tobytes(), is_long][sequence_index] = tokens[
            start:
        ].tolist()

    for (prompt, is_long), continuations in continuations_by_prompt.items():
        # A last token is only predicted, so it needs no node. Sorting by the other tokens
        # maximizes each continuation's common prefix with its predecessor.
        order = sorted(continuations, key=lambda sequence_index: continuations[sequence_index][:-1])
        pending = collections.deque(
            (sequence_index, continuations[sequence_index]) for sequence_index in order
        )
        while pending:
            yield _build_tree(np.frombuffer(prompt, np.int32), is_long, pending)


def get_common_prefix_length(
    first: Sequence[int] | np.ndarray, second: Sequence[int] | np.ndarray
) -> int:
    """Returns the length of the longest common prefix of two token sequences."""
    max_length = min(len(first), len(second))
    differences = np.flatnonzero(np.not_equal(first[:max_length], second[:max_length]))
    return int(differences[0]) if len(differences) else max_length


def _build_tree(
    prompt: np.ndarray, is_long: bool, pending: collections.deque[tuple[int, list[int]]]
) -> tuple[Tree, Targets]:
    """Pops (sequence index, continuation) pairs from `pending` until the tree is full."""
    root = len(prompt) - 1
    tokens, positions, ends = prompt.tolist(), list(range(len(prompt))), [_NO_END] * len(prompt)
    parents = list(range(-1, root))
    path: list[int] = []  # The latest continuation's nodes.
    targets: list[tuple[int, int, int]] = []
    while pending and len(tokens) - len(prompt) < _MAX_NODES:
        sequence_index, continuation = pending.popleft()
        inputs = continuation[:-1]
        path = path[: get_common_prefix_length([tokens[node] for node in path], inputs)]
        for token in inputs[len(path) :]:
            parents.append(path[-1] if path else root)
            path.append(len(tokens))
            tokens.append(token)
            positions.append(root + len(path))
            ends.append(0)
        for node in path:
            ends[node] = len(tokens)
        for node, token in zip([root, *path], continuation, strict=True):
            targets.append((sequence_index, node, token))
    tree = Tree(
        tokens=np.array(tokens, np.int32),
        positions=np.array(positions, np.int32),
        ends=np.array(ends, np.int32),
        parents=np.array(parents, np.int32),
        prompt_length=len(prompt),
        is_long=is_long,
    )
    return tree, Targets(*np.array(targets, np.int32).T)
