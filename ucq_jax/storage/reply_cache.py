"""Caches an endpoint's replies as they arrive, so that no request is repeated."""

import contextlib
import json
from collections.abc import Callable, Iterator, Set
from pathlib import Path
from typing import Any, NamedTuple

from ucq_jax.records import InferenceConfig, hash_json
from ucq_jax.storage.claims import claim_keys
from ucq_jax.storage.files import make_file_stem
from ucq_jax.storage.jsonl import JsonlLog, read_log_version

_FORMAT = "ucq_jax replies"
FORMAT_VERSION = 3


class CachedReply(NamedTuple):
    """One sampled reply.

    Attributes:
        text: The reply's content, or None for a refusal or a reply that a content filter removed.
        truncated: Whether it reached the token limit.
        only_reasoning: Whether it has reasoning but no content.
    """

    text: str | None
    truncated: bool
    only_reasoning: bool = False


class ReplyCacheEntry(NamedTuple):
    """The result of one request: consecutive samples, or log-probabilities.

    Attributes:
        key: The cache key of the prompt.
        served_model: The model name that the server reported; empty in format version 1.
        first_sample_index: The zero-based sample index of `replies[0]`.
        top_logprobs: (token, log-probability) pairs of the most probable first tokens.
        continuations: If the sampled first token is one letter, that token followed by each
            probable second token, with the log-probability of the second.
    """

    key: str
    served_model: str = ""
    first_sample_index: int = 0
    replies: tuple[CachedReply, ...] = ()
    top_logprobs: tuple[tuple[str, float], ...] = ()
    continuations: tuple[tuple[str, float], ...] = ()


class ReplyCache:
    """The replies for one URL and inference config. A format version 1 file is read-only."""

    def __init__(self, directory: Path, url: str, config: InferenceConfig) -> None:
        server_settings = {"endpoint": url, "model": config.model, "request": config.request}
        sampling_settings = {
            "temperature": float(config.temperature),
            "top_p": float(config.top_p),
            "max_tokens": config.max_tokens,
            "seed": config.seed,
        }
        settings = {**server_settings, "system": config.system, "logprobs": config.logprobs}
        if not config.samples_from_logits:
            settings |= sampling_settings
        if config.protocol != "chat":
            settings["protocol"] = config.protocol
        if config.constraint == "on":
            settings["constraint"] = config.constraint
        header = {"format": _FORMAT, "version": FORMAT_VERSION, **settings}
        self._log = JsonlLog(directory / _make_file_name(settings), header)
        self._logs_oldest_first = [self._log]
        if not (config.system or config.samples_from_logits or config.constraint == "on"):
            v1_path = directory / _make_file_name(server_settings | sampling_settings)
            self._logs_oldest_first.insert(0, JsonlLog(v1_path, header))

    def read(self) -> Iterator[ReplyCacheEntry]:
        """Yields the stored entries, oldest first."""
        for log in self._logs_oldest_first:
            yield from log.read(_decode_row)

    def get_size(self) -> int:
        """Returns the file's size in bytes, which changes whenever any run appends to it."""
        return self._log.path.stat().st_size if self._log.path.exists() else 0

    def is_before_v3(self) -> bool:
        """Returns whether a release of format version 1 or 2 stored replies for these settings."""
        return any(read_log_version(log.path) in (1, 2) for log in self._logs_oldest_first)

    def claim(
        self, keys: Set[str], on_wait: Callable[[], object]
    ) -> contextlib.AbstractContextManager[None]:
        """Returns `claim_keys` for the prompts with `keys` under this cache's settings."""
        path = self._log.path
        return claim_keys(path.parent.with_name(".claims") / path.stem, keys, on_wait)

    def append(self, entry: ReplyCacheEntry) -> None:
        """Appends `entry`. After this returns, it survives a process crash."""
        row: dict[str, Any] = {"question": entry.key, "served_model": entry.served_model}
        if entry.replies:
            replies = [
                [reply.text, reply.truncated, reply.only_reasoning] for reply in entry.replies
            ]
            row |= {"first": entry.first_sample_index, "replies": replies}
        else:
            row |= {"top_logprobs": entry.top_logprobs}
        if entry.continuations:
            row |= {"continuations": entry.continuations}
        self._log.append([row])


def _make_file_name(settings: dict[str, Any]) -> str:
    settings_hash = hash_json(json.dumps(settings, sort_keys=True))
    return f"{make_file_stem(settings['model'])}-{settings_hash}.jsonl"


def _decode_row(row: Any) -> ReplyCacheEntry:
    key, served_model = str(row["question"]), str(row.get("served_model", ""))
    if "top_logprobs" in row:
        tokens, continuations = (
            tuple((str(text), float(logprob)) for text, logprob in row.get(name, ()))
            for name in ("top_logprobs", "continuations")
        )
        return ReplyCacheEntry(key, served_model, top_logprobs=tokens, continuations=continuations)
    replies = tuple(_decode_reply(*values) for values in row["replies"])
    return ReplyCacheEntry(key, served_model, first_sample_index=int(row["first"]), replies=replies)


def _decode_reply(text: object, truncated: object, only_reasoning: object = False) -> CachedReply:
    """Takes the items of a stored reply, in their stored order. Version 1 stored the first two."""
    if not isinstance(text, str | None):
        raise TypeError("The text of a reply must be a string or null.")
    return CachedReply(text=text, truncated=bool(truncated), only_reasoning=bool(only_reasoning))
