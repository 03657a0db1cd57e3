"""Computes letter logits and log-likelihoods from a checkpoint and token ids."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from ucq_jax.errors import InputError
from ucq_jax.model.decoder import Decoder
from ucq_jax.model.loading.checkpoint import Checkpoint
from ucq_jax.model.loading.load import load_weights, read_checkpoint_config
from ucq_jax.model.runtime import devices
from ucq_jax.model.runtime.prefix_tree import Tree, build_continuation_trees, build_linear_trees
from ucq_jax.model.runtime.runner import LetterLogits, LogLikelihoods, ModelRunner

__all__ = ["LanguageModel", "LetterLogits", "LogLikelihoods"]


class LanguageModel:
    """A model that reads its config eagerly and its weights lazily.

    Calls can come from any thread but must not overlap. The KV cache of the latest prompt is kept
    between calls, so the next call computes only the tokens after the common prefix.
    """

    def __init__(self, checkpoint: Checkpoint, dtype: str, letter_ids: Sequence[int]) -> None:
        self.config = read_checkpoint_config(checkpoint)
        self._checkpoint, self._dtype, self._letter_ids = checkpoint, dtype, letter_ids
        self._runner: ModelRunner | None = None

    def compute_letter_logits(self, prompts: Sequence[np.ndarray]) -> Iterator[LetterLogits]:
        """Yields the letter logits after tokenized `prompts`, which must fit the context length."""
        if not len(prompts):
            return iter(())
        self._validate_token_ids([*prompts, np.array(self._letter_ids)])
        trees = build_linear_trees(prompts, self.config.original_max_position_embeddings)
        return self._get_runner(trees).compute_letter_logits(trees, self._letter_ids)

    def compute_log_likelihoods(
        self, sequences: Sequence[np.ndarray], starts: Sequence[int]
    ) -> Iterator[LogLikelihoods]:
        """Yields the log-likelihood of `sequences[i][starts[i]:]` for each i, by batch.

        Sequences with the same prompt are computed as one prefix tree.
        """
        if not len(sequences):
            return iter(())
        self._validate_token_ids(sequences)
        pairs = build_continuation_trees(
            sequences, starts, self.config.original_max_position_embeddings
        )
        trees, targets = zip(*pairs, strict=True)
        return self._get_runner(trees).compute_log_likelihoods(trees, targets)

    def _validate_token_ids(self, sequences: Sequence[np.ndarray]) -> None:
        max_token_id = max(np.max(tokens, initial=0) for tokens in sequences)
        if max_token_id >= self.config.vocab_size:
            raise InputError(
                f"{self._checkpoint.name}: the tokenizer produced token id {max_token_id}, but "
                f"vocab_size={self.config.vocab_size}. Use the model's own tokenizer."
            )

    def _get_runner(self, trees: Sequence[Tree]) -> ModelRunner:
        """Returns the current runner, or a new one if its KV cache is too small for `trees`."""
        tree_size = max(len(tree.tokens) for tree in trees)
        if self._runner is None or tree_size > self._runner.config.max_tree_size:
            placement, decoder = self._loaded
            batch_config = devices.choose_batch_config(
                self.config, self._dtype, placement.free_bytes, tree_size
            )
            self._runner = ModelRunner(decoder, placement.mesh, self._dtype, batch_config)
        return self._runner

    @functools.cached_property
    def _loaded(self) -> tuple[devices.Placement, Decoder]:
        return load_weights(self._checkpoint, self.config, self._dtype, devices.MAX_UPCAST_BYTES)
