"""Converts the log-probabilities of a reply's first token to logits of the options."""

import collections
import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from ucq_jax.inference.backend import Prompt, PromptResult
from ucq_jax.inference.endpoint import first_tokens
from ucq_jax.inference.endpoint.collectors.base import PromptCollector
from ucq_jax.inference.label_codes import get_codes
from ucq_jax.records import LETTERS, InferenceConfig, hash_json
from ucq_jax.records.evidence import LOW_LETTER_MASS_THRESHOLD
from ucq_jax.storage.reply_cache import ReplyCacheEntry

_MIN_LETTER_MASS = 0.01  # A response with less is not counted as evidence.
_MIN_RESIDUAL_MASS = 1e-6  # The rounding error of 1 minus the sum of the returned probabilities.
_MAX_TOTAL_PROBABILITY = 1.5  # Format version 2 stored each positive logit as a probability of 1.
_MIN_PROMPTS_FOR_PRONOUN_WARNING = 4
_MAX_PRONOUN_SHARE = 0.8
_LOW_LETTER_MASS_HINT = (
    "--logprobs reads only the first token. Request only the letter with --prompt or --system, "
    "disable reasoning with --request, or remove --logprobs."
)


class LogprobCollector(PromptCollector):
    """Collects the option probabilities of one prompt, with a single request.

    A "letter" is the token that selects an option: its letter, its code or the start of its label.
    """

    def __init__(self, prompt: Prompt, config: InferenceConfig) -> None:
        super().__init__(prompt, config)
        self.cache_key = hash_json(prompt.text)
        # [K], with 0 for a letter that is not among the top tokens.
        self._letter_probabilities = np.zeros(len(prompt.options))
        self._upper_bound = 0.0
        self._num_top_tokens = 0
        self._top_token = ""

    def add_entry(self, entry: ReplyCacheEntry) -> None:
        if self._num_top_tokens or not entry.top_logprobs:
            return
        probabilities = [math.exp(logprob) for _, logprob in entry.top_logprobs]
        if sum(probabilities) > _MAX_TOTAL_PROBABILITY:
            return
        prose_shares: dict[str, float] = collections.defaultdict(float)
        for text, logprob in entry.continuations:
            prose_shares[first_tokens.get_prose_word(text)] += math.exp(logprob)
        prose_shares.pop("", None)
        for (token, _), probability in zip(entry.top_logprobs, probabilities, strict=True):
            indices = self._match_token(token)
            answer_probability = probability * max(1 - prose_shares[token.strip().upper()], 0)
            for index in indices:  # A prefix of several labels is divided equally between them.
                self._letter_probabilities[index] += answer_probability / len(indices)
        # Any other token's probability is at most the smallest one returned, and the residual mass.
        # The first entry is excluded, because vLLM lists the sampled token there, at any rank.
        residual_mass = max(1 - sum(probabilities), _MIN_RESIDUAL_MASS)
        self._upper_bound = min(*(probabilities[1:] or probabilities), residual_mass)
        self._num_top_tokens = len(probabilities)
        self._top_token, _ = max(entry.top_logprobs, key=lambda pair: pair[1])
        self.served_models.add(entry.served_model)

    def plan_requests(self, max_n: int) -> list[range]:
        return [] if self._num_top_tokens else [range(1)]

    @property
    def has_evidence(self) -> bool:
        return self._letter_mass >= _MIN_LETTER_MASS

    def get_result(self) -> PromptResult:
        if self.error_message:
            return PromptResult(error_message=self.error_message)
        is_listed = self._letter_probabilities > 0
        probabilities = np.where(is_listed, self._letter_probabilities, self._upper_bound)
        return PromptResult(logits=np.log(probabilities), letter_mass=self._letter_mass)

    @classmethod
    def diagnose_quality(cls, collectors: Sequence[Self]) -> str:
        completed = [collector for collector in collectors if collector._num_top_tokens]
        if not completed:
            return ""
        mean_mass = np.mean([collector._letter_mass for collector in completed])
        if mean_mass >= LOW_LETTER_MASS_THRESHOLD:
            return cls._diagnose_pronoun(completed)
        token_counts = collections.Counter(collector._top_token for collector in completed)
        [(top_token, _)] = token_counts.most_common(1)
        return (
            f"The answer letters have only {100 * mean_mass:.1f} % of the probability, and the "
            f"most frequent first token is {top_token[:20]!r}. {_LOW_LETTER_MASS_HINT}"
        )

    @classmethod
    def build_notes(cls, collectors: Sequence[Self]) -> list[str]:
        bounded = [c for c in collectors if c._num_top_tokens and not c._letter_probabilities.all()]
        notes = list(filter(None, [cls._diagnose_pronoun(collectors)]))
        if not bounded:
            return notes
        return [
            *notes,
            f"For {len(bounded):,} of {len(collectors):,} prompts, a letter was not among the top "
            f"{max(c._num_top_tokens for c in bounded)} tokens that the server returned. Such a "
            "letter is assigned an upper bound: the smallest returned probability, or 1 minus the "
            "sum of the returned probabilities if that is less. The largest bound was "
            f"{max(c._upper_bound for c in bounded):.2g}.",
        ]

    @classmethod
    def _diagnose_pronoun(cls, collectors: Sequence[Self]) -> str:
        """Returns a warning if most prompts select "I", as when a server omits the second token."""
        num_selected = sum(
            c._top_token.strip() == "I" and c._letter_mass >= LOW_LETTER_MASS_THRESHOLD
            for c in collectors
        )
        min_count = max(_MIN_PROMPTS_FOR_PRONOUN_WARNING, _MAX_PRONOUN_SHARE * len(collectors))
        if num_selected < min_count:
            return ""
        return (
            f"The most probable first token is 'I' for {num_selected:,} of {len(collectors):,} "
            f"prompts, so it is probably the pronoun. {_LOW_LETTER_MASS_HINT}"
        )

    def _match_token(self, token: str) -> list[int]:
        """Returns the indices of the options that a reply starting with `token` may select."""
        config, options = self.inference_config, self.prompt.options
        if config.labels and not config.label_codes:
            return first_tokens.match_labels(token, options)
        if len(options) > len(LETTERS):
            return first_tokens.match_code(token, get_codes(len(options)))
        return first_tokens.match_letter(token, len(options))

    @property
    def _letter_mass(self) -> float:
        return min(float(self._letter_probabilities.sum()), 1.0)
