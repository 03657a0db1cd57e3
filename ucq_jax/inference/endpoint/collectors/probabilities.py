"""Converts the rounded probabilities of a decision API to logits without zeros or ties.

Shapes: K options.
"""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from ucq_jax.inference.backend import Prompt, PromptResult
from ucq_jax.inference.endpoint.collectors.base import PromptCollector
from ucq_jax.inference.endpoint.constraint import get_answer_names
from ucq_jax.inference.endpoint.protocols.choice_api import MAX_ROUNDING_ERROR
from ucq_jax.records import InferenceConfig, hash_json
from ucq_jax.storage.reply_cache import ReplyCacheEntry

_MAX_IMPUTED_PROBABILITY = 0.002
_IMPUTED_SHARE = 0.2  # Of the probability outside the top option.
_MAX_SATURATED_SHARE = 0.1  # With more one-hot responses, the report has a note.
# Relative perturbations. The imputed probabilities are small, so they need the larger one to
# remain distinct in float32 scores of the form 1 - p.
_JITTER, _IMPUTED_JITTER = 1e-3, 0.1


def compute_logits(probabilities: np.ndarray, choice: int, fingerprint: int) -> np.ndarray:
    """Returns [K] finite log-probabilities whose ties are broken at random.

    A threshold that falls on a tied score admits every option with that score, so the sets would be
    larger than the coverage requires. Zeros are imputed from the top probability, because a
    confident answer leaves less for them.

    Args:
        probabilities: [K] the rounded probabilities, whose sum may differ from 1.
        choice: The index of the server's choice, which wins a tie.
        fingerprint: Seeds the perturbation, so that it depends on the question alone.
    """
    variates = np.random.default_rng(fingerprint).random(len(probabilities))
    variates[choice] += 1
    is_zero = probabilities == 0
    remainder = 1 + MAX_ROUNDING_ERROR - probabilities.max()
    imputed = min(
        _IMPUTED_SHARE * remainder / max(is_zero.sum(), 1),
        _MAX_IMPUTED_PROBABILITY,
        probabilities[~is_zero].min() / 2,  # For a server that does not round.
    )
    perturbed = np.where(
        is_zero,
        imputed * (1 + _IMPUTED_JITTER * variates),
        probabilities * (1 + _JITTER * variates),
    )
    return np.log(perturbed / perturbed.sum())


class ProbabilityCollector(PromptCollector):
    """Collects the option probabilities of one prompt, with a single request."""

    def __init__(self, prompt: Prompt, config: InferenceConfig) -> None:
        super().__init__(prompt, config)
        self.cache_key = hash_json([prompt.text, prompt.options])
        self._probabilities: np.ndarray | None = None
        self._choice = 0

    def add_entry(self, entry: ReplyCacheEntry) -> None:
        if self._probabilities is not None or not entry.top_logprobs:
            return
        logprobs = dict(entry.top_logprobs)
        names = get_answer_names(self.prompt.options, self.inference_config)
        if not logprobs.keys() <= set(names):
            self.error_message = "The server's answer names an option that was not in the request."
            return
        self._probabilities = np.exp([logprobs.get(name, -math.inf) for name in names])
        self._choice = names.index(next(iter(logprobs)))
        self.served_models.add(entry.served_model)

    def plan_requests(self, max_n: int) -> list[range]:
        return [] if self.has_evidence or self.error_message else [range(1)]

    @property
    def has_evidence(self) -> bool:
        return self._probabilities is not None

    def get_result(self) -> PromptResult:
        if self._probabilities is None:
            return PromptResult(error_message=self.error_message)
        logits = compute_logits(self._probabilities, self._choice, self.prompt.fingerprint)
        return PromptResult(logits=logits)

    @classmethod
    def build_notes(cls, collectors: Sequence[Self]) -> list[str]:
        rows = [c._probabilities for c in collectors if c._probabilities is not None]
        num_saturated = sum(np.count_nonzero(row) == 1 for row in rows)
        if num_saturated <= _MAX_SATURATED_SHARE * len(rows):
            return []
        return [
            f"For {num_saturated:,} of {len(rows):,} prompts, the server rounded all probabilities "
            "but one to 0, so the other options are ranked at random. Coverage is unaffected, but "
            "sets are large if the model is certain and wrong on more than alpha of the questions."
        ]
