"""Request bodies and response parsing for OpenAI's Chat Completions API."""

import copy
import math
import re
from typing import Any

import numpy as np

from ucq_jax.inference.backend import Prompt
from ucq_jax.inference.endpoint import constraint
from ucq_jax.inference.endpoint.errors import NO_STATUS, RequestError
from ucq_jax.inference.endpoint.protocols.base import Completion, RequestBody, ServerCapabilities
from ucq_jax.inference.endpoint.protocols.json_body import decode_response, validate_extra_fields
from ucq_jax.records import InferenceConfig
from ucq_jax.storage.reply_cache import CachedReply

_DEFAULT_CAPABILITIES = ServerCapabilities(
    max_n=128,  # OpenAI's limit.
    num_top_logprobs=20,  # The limit of most servers.
    max_tokens_field="max_tokens",  # Ollama silently ignores the newer `max_completion_tokens`.
)
_HINTS_BY_RESERVED_FIELD = frozendict(
    model="use --models",
    messages="use --prompt and --system",
    n='use --samples. Only "n": 1 is allowed, which sends one request per sample',
    seed="use --seed",
    temperature="use --temperature",
    top_p="use --top_p",
    max_tokens="use --max_tokens",
    max_completion_tokens="use --max_tokens",
    stream="streaming is not supported",
)
_MIN_LOGPROB = -100.0  # Servers encode probability 0 as null, -9999 or the minimum float.
_MAX_TOTAL_PROBABILITY = 1.05  # Allows for rounding.
_LOGPROBS_MAX_TOKENS = 2  # The second token distinguishes the letters A and I from the words.
_MIN_LONG_REPLY_TOKENS = 16  # The minimum of OpenAI's Responses API, which some gateways call.
_LENGTH_LIMIT_PATTERN = re.compile(r"max_(output_|completion_)?tokens", re.I)

_N_ERROR_PATTERN = re.compile(r"(?<![\w\\])n\b|n_cmpl|candidate|choices|best_of", re.I)
_UNSUPPORTED_PATTERN = re.compile(r"support|unknown|unrecogni|not (allow|enabl|avail|permit)", re.I)
# Values of `finish_reason`. Any other value is a normal stop, whose name varies between servers.
_FAILURE_PATTERN = re.compile(r"error|abort|cancel|time.?(out|limit)|insufficient|overload", re.I)
_TRUNCATION_PATTERN = re.compile(r"length|max_\w*tokens|token_limit|context_window", re.I)


class ChatCompletions:
    """The `ApiProtocol` of `POST /chat/completions`.

    Raises:
        InputError: `config.request` is not a JSON object, or sets a reserved field.
    """

    path = "/chat/completions"

    def __init__(self, config: InferenceConfig) -> None:
        self._config = config
        self._extra_fields = validate_extra_fields(config.request, _HINTS_BY_RESERVED_FIELD)
        self.initial_capabilities = _DEFAULT_CAPABILITIES
        if "n" in self._extra_fields:
            self.initial_capabilities = copy.replace(_DEFAULT_CAPABILITIES, max_n=1)

    def build_request(
        self, capabilities: ServerCapabilities, prompt: Prompt, seed: int, n: int
    ) -> RequestBody:
        config = self._config
        system_messages = [{"role": "system", "content": config.system}] if config.system else []
        body = {
            **self._extra_fields,
            "model": config.model,
            "messages": [*system_messages, {"role": "user", "content": prompt.text}],
        }
        if config.logprobs:
            # Some servers return post-sampler probabilities. These values leave them unchanged.
            body |= {"temperature": 1.0, "top_p": 1.0}
            body |= {"logprobs": True, "top_logprobs": capabilities.num_top_logprobs}
        else:
            body |= {"temperature": config.temperature, "top_p": config.top_p, "seed": seed, "n": n}
        body[capabilities.max_tokens_field] = self._get_max_tokens(capabilities)
        if config.constraint == "on":
            names = constraint.get_answer_names(prompt.options, config)
            body["response_format"] = constraint.build_response_format(names)
        if n == 1:
            body.pop("n", None)  # Some models reject even n = 1.
        omitted_fields = capabilities.omitted_fields
        return {name: value for name, value in body.items() if name not in omitted_fields}

    def parse_response(self, content: bytes, n: int) -> Completion:
        return decode_response(content, lambda response: _parse_completion(response, n))

    def adapt_to_error(
        self,
        capabilities: ServerCapabilities,
        body: RequestBody,
        error: RequestError,
        verified_max_n: int,
    ) -> ServerCapabilities | None:
        if "max_tokens" in body and error.contains_field_name("max_completion_tokens"):
            return copy.replace(capabilities, max_tokens_field="max_completion_tokens")
        is_length_error = _LENGTH_LIMIT_PATTERN.search(error.full_text) or error.is_truncated_reply
        if is_length_error and self._config.logprobs and not capabilities.needs_long_reply:
            return copy.replace(capabilities, needs_long_reply=True)
        if body.get("n", 0) > verified_max_n and _N_ERROR_PATTERN.search(error.full_text):
            # Rejected requests are not billed, and with steps of 1 the first accepted n is exactly
            # the server's limit.
            return copy.replace(capabilities, max_n=body["n"] - 1)
        if "top_logprobs" in body and error.is_logprobs_error:
            return _reduce_top_logprobs(capabilities, error)
        default_valued_fields = [name for name in ("top_p", "temperature") if body.get(name) == 1]
        for name in ["seed", *default_valued_fields]:
            if name in body and name in error.full_text.lower():
                omitted_fields = capabilities.omitted_fields | {name}
                return copy.replace(capabilities, omitted_fields=omitted_fields)
        return None

    def is_parameter_error(self, body: RequestBody, error: RequestError) -> bool:
        return any(map(error.contains_field_name, body.keys() - {"model", "messages", "n"}))

    def _get_max_tokens(self, capabilities: ServerCapabilities) -> int:
        config = self._config
        if not config.logprobs:
            return config.max_tokens + constraint.JSON_OVERHEAD_TOKENS * (config.constraint == "on")
        if capabilities.needs_long_reply:
            return max(config.max_tokens, _MIN_LONG_REPLY_TOKENS)
        return _LOGPROBS_MAX_TOKENS


def _reduce_top_logprobs(
    capabilities: ServerCapabilities, error: RequestError
) -> ServerCapabilities | None:
    """Lowers `num_top_logprobs` to the limit in `error`, else by 1. None if neither can work."""
    num_requested = capabilities.num_top_logprobs
    numbers = map(int, re.findall(r"\b\d\d?\b", error.message))
    if stated_limits := [number for number in numbers if 1 < number < num_requested]:
        return copy.replace(capabilities, num_top_logprobs=max(stated_limits))
    if num_requested == 2 or _UNSUPPORTED_PATTERN.search(error.full_text):
        return None
    return copy.replace(capabilities, num_top_logprobs=num_requested - 1)


def _parse_completion(response: dict[str, Any], n: int) -> Completion:
    choices = sorted(response["choices"], key=lambda choice: choice.get("index") or 0)[:n]
    if not choices:
        return Completion(replies=())
    replies = tuple(map(_parse_choice, choices))
    if not any(replies):
        message = f"The reply ended with finish_reason {choices[0].get('finish_reason')!r}"
        raise RequestError.parse(NO_STATUS, choices[0].get("error") or message)
    usage = response.get("usage") or {}
    tokens = (choices[0].get("logprobs") or {}).get("content") or []
    return Completion(
        replies=replies,
        top_logprobs=_parse_top_logprobs(tokens[0]) if tokens else (),
        continuations=_parse_continuations(tokens, replies[0].text if replies[0] else None),
        system_fingerprint=str(response.get("system_fingerprint") or ""),
        is_filtered=_is_filtered(choices[0]),
        served_model=str(response.get("model") or ""),
        prompt_tokens=int(usage.get("prompt_tokens") or 0),
        completion_tokens=int(usage.get("completion_tokens") or 0),
    )


def _parse_choice(choice: dict[str, Any]) -> CachedReply | None:
    """Returns the reply in `choice`, or None if its generation failed on the server."""
    finish_reason = str(choice.get("finish_reason"))
    if choice.get("error") or _FAILURE_PATTERN.search(finish_reason):
        return None
    if _is_filtered(choice):
        return CachedReply(text=None, truncated=False)
    message = choice.get("message") or {}
    content = message.get("content")
    has_reasoning = bool(message.get("reasoning_content") or message.get("reasoning"))
    if isinstance(content, list):
        has_reasoning |= any(part["type"] == "thinking" for part in content)
        content = "".join(part["text"] for part in content if part["type"] == "text")
    return CachedReply(
        text=None if content is None else str(content),
        truncated=bool(_TRUNCATION_PATTERN.search(finish_reason)),
        only_reasoning=has_reasoning and not str(content or "").strip(),
    )


def _is_filtered(choice: dict[str, Any]) -> bool:
    refusal = (choice.get("message") or {}).get("refusal")
    return bool(refusal) or choice.get("finish_reason") == "content_filter"


def _parse_top_logprobs(token: dict[str, Any]) -> tuple[tuple[str, float], ...]:
    """Returns the candidates for one generated `token`, in [`_MIN_LOGPROB`, 0]."""
    candidates = token.get("top_logprobs") or ()
    values = [_MIN_LOGPROB if c["logprob"] is None else float(c["logprob"]) for c in candidates]
    if any(map(math.isnan, values)):
        raise RequestError(NO_STATUS, "A log-probability was NaN")
    offset = 0.0
    if values and np.logaddexp.reduce(values) > math.log(_MAX_TOTAL_PROBABILITY):
        # These are logits, as with vLLM's --logprobs-mode=raw_logits. The extra term leaves an
        # unlisted token the probability of the least probable listed one.
        offset = float(np.logaddexp.reduce([*values, min(values)]))
    return tuple(
        (str(candidate["token"]), min(max(value - offset, _MIN_LOGPROB), 0.0))
        for candidate, value in zip(candidates, values, strict=True)
    )


def _parse_continuations(
    tokens: list[dict[str, Any]], text: str | None
) -> tuple[tuple[str, float], ...]:
    """Returns `ReplyCacheEntry.continuations` for the generated `tokens` of the reply `text`."""
    first_token = str(tokens[0].get("token", "")) if tokens else ""
    if len(first_token.strip()) != 1:
        return ()
    if len(tokens) > 1 and (candidates := _parse_top_logprobs(tokens[1])):
        return tuple((first_token + token, logprob) for token, logprob in candidates)
    opening = " ".join((text or "").split(" ")[:2])
    return ((opening, 0.0),) if opening.strip() != first_token.strip() else ()
