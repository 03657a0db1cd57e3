"""The base class of the per-prompt state, for both sampling and log-probabilities."""

import abc
import sys
from collections.abc import Iterable, Sequence
from typing import Self

from ucq_jax.inference.backend import Prompt, PromptResult
from ucq_jax.records import InferenceConfig
from ucq_jax.storage.reply_cache import ReplyCacheEntry


class PromptCollector(abc.ABC):
    """Accumulates the responses to one prompt, and plans its remaining requests.

    Attributes:
        cache_key: Identifies the prompt in the reply cache.
        seed: The seed of sample 0.
        error_message: Why the server rejected the prompt, or "". Rejections are not cached.
        served_models: The model names in the responses that contribute to the result.
    """

    cache_key: str
    seed = 0

    def __init__(self, prompt: Prompt, config: InferenceConfig) -> None:
        self.prompt = prompt
        self.inference_config = config
        self.error_message = ""
        self.served_models: set[str] = set()

    @abc.abstractmethod
    def add_entry(self, entry: ReplyCacheEntry) -> None:
        """Adds the response to one request, without overwriting previously added results."""

    @abc.abstractmethod
    def plan_requests(self, max_n: int) -> list[range]:
        """Returns up to `max_n` sample indices for each request to send now; [] when complete."""

    @property
    def is_pending(self) -> bool:
        """Whether the prompt needs another request."""
        return not self.error_message and bool(self.plan_requests(sys.maxsize))

    def disable_batching(self) -> None:  # noqa: B027
        """Limits each later request to one sample."""

    @property
    @abc.abstractmethod
    def has_evidence(self) -> bool:
        """Whether the responses so far contain any information about the options."""

    @abc.abstractmethod
    def get_result(self) -> PromptResult:
        """Returns the result. Requires that no request remains or that `error_message` is set."""

    @classmethod
    def diagnose_failure(cls, collectors: Sequence[Self]) -> str:
        """Returns the cause and fix if a setting leaves `collectors` without evidence, else ""."""
        return cls.diagnose_quality(collectors)

    @classmethod
    def diagnose_quality(cls, collectors: Sequence[Self]) -> str:
        """Returns a warning if the finished `collectors` suggest a misconfiguration, else ""."""
        return ""

    @classmethod
    @abc.abstractmethod
    def build_notes(cls, collectors: Sequence[Self]) -> list[str]:
        """Returns the report's notes about the finished `collectors`."""


def count_questions(collectors: Iterable[PromptCollector]) -> int:
    """Returns the number of distinct questions. With rotations, each has several prompts."""
    return len({collector.prompt.location for collector in collectors})
