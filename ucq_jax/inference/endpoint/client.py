"""Sends one request to an endpoint, retrying transient errors and adapting to rejected fields."""

import asyncio
import copy
import logging
import time

import openai

from ucq_jax.errors import EndpointError, InputError
from ucq_jax.inference.backend import Prompt
from ucq_jax.inference.endpoint import auth
from ucq_jax.inference.endpoint.errors import (
    NO_STATUS,
    ConnectionFailedError,
    PromptRejectedError,
    RequestError,
    UnexpectedResponseError,
)
from ucq_jax.inference.endpoint.protocols.base import (
    ApiProtocol,
    Completion,
    RequestBody,
    ServerCapabilities,
)
from ucq_jax.inference.endpoint.redaction import Redactor, sanitize_text
from ucq_jax.inference.endpoint.retry import RetryPolicy
from ucq_jax.inference.endpoint.truncation import is_prompt_truncated
from ucq_jax.records import InferenceConfig
from ucq_jax.storage.reply_cache import CachedReply

_LOG = logging.getLogger(__name__)

_MAX_CONCURRENCY = 1_000  # The size of the SDK's connection pool.
_DEFAULT_REQUEST_TIMEOUT_SECONDS = 600.0
_SERVED_MODEL_TTL_SECONDS = 60.0  # So that a run over several datasets checks the model once.
_HINTS_BY_STATUS = frozendict(
    {
        401: "Check the key, or name its environment variable with --api_key_env.",
        403: "Check that the key has access to this model.",
        404: "Check --models, and that --endpoint has the server's base path, usually /v1.",
        429: "Check the account's quota, or decrease --concurrency.",
    }
)
_LOGPROBS_HINT = "If the model does not support log-probabilities, remove --logprobs to sample it."
_CONSTRAINT_HINT = "If the server does not support a JSON schema, pass --constraint=off."


class ChatClient:
    """A client for one model, shared by all calls. Use it from a single event loop.

    Attributes:
        capabilities: The server capabilities detected so far.
        verified_max_n: The maximum number of choices in any response; 0 before the first.
        probe_prompt: A prompt that has produced evidence, if any. The scheduler sets it.
        has_checked_quality: Whether a call has already checked its first replies for warnings.
    """

    def __init__(
        self,
        protocol: ApiProtocol,
        config: InferenceConfig,
        api_key_env: str | None,
        concurrency: int,
        request_timeout: float | None,
    ) -> None:
        if not 1 <= concurrency <= _MAX_CONCURRENCY:
            raise InputError(
                f"--concurrency must be from 1 to {_MAX_CONCURRENCY:,}, not {concurrency}."
            )
        self.inference_config = config
        self.concurrency = concurrency
        self.url = auth.normalize_base_url(config.endpoint, protocol.path)
        self.capabilities = protocol.initial_capabilities
        self.verified_max_n = 0
        self.probe_prompt: Prompt | None = None
        self.has_checked_quality = False
        api_key = auth.resolve_api_key(self.url, api_key_env)
        self._served_model, self._served_model_expiry = "", 0.0
        self._protocol = protocol
        self._request_timeout = request_timeout or _DEFAULT_REQUEST_TIMEOUT_SECONDS
        self._redactor = Redactor(api_key, config.request)
        self._sdk_client = auth.create_client(self.url, api_key)
        self._semaphore = asyncio.Semaphore(concurrency)

    async def close(self) -> None:
        """Closes the connections."""
        await self._sdk_client.close()

    def copy_server_state(self, other: ChatClient) -> None:
        """Copies what `other`, a client of the same server, has detected."""
        self.capabilities = other.capabilities
        self._served_model = other._served_model
        self._served_model_expiry = other._served_model_expiry

    async def get_served_model(self, prompt: Prompt) -> str:
        """Returns the model name in a recent response, or else requests one sample of `prompt`."""
        if time.monotonic() > self._served_model_expiry:
            # A run whose replies are all cached also works offline, and must not wait there.
            await self.complete(prompt, 0, 1, RetryPolicy(_LOG.warning, retries_connections=False))
        return self._served_model

    async def complete(
        self, prompt: Prompt, seed: int, num_samples: int, retry_policy: RetryPolicy
    ) -> Completion:
        """Returns up to `num_samples` samples, where sample i has the seed `seed + i`.

        The result has no replies if one truncated sample failed a request for several.

        Raises:
            PromptRejectedError: The server rejected `prompt`.
            EndpointError: Transient errors persisted until the timeout of `retry_policy`, or the
                server rejected the key or the model.
            InputError: The server rejected a field.
        """
        initial_capabilities = capabilities = self.capabilities
        was_resent = False
        while True:
            n = min(num_samples, capabilities.max_n)
            body = self._protocol.build_request(capabilities, prompt, seed, n)
            try:
                completion = await self._send_with_retries(body, n, retry_policy)
                break
            except RequestError as error:
                if error.is_truncated_reply and not self.inference_config.logprobs:
                    if n > 1:
                        return Completion(replies=())
                    completion = Completion(replies=(CachedReply(text=None, truncated=True),))
                    break
                adapted = self._handle_error(capabilities, body, n, error, was_resent)
                was_resent |= adapted == capabilities
                capabilities = adapted
        if completion.served_model:
            self._served_model = completion.served_model
            self._served_model_expiry = time.monotonic() + _SERVED_MODEL_TTL_SECONDS
        self.verified_max_n = max(self.verified_max_n, len(completion.replies))
        if self.verified_max_n < n:
            capabilities = copy.replace(capabilities, max_n=self.verified_max_n)
        # Changes persist only after a success, because a rejection may be specific to the prompt.
        if capabilities != initial_capabilities:
            for name in sorted(capabilities.omitted_fields - self.capabilities.omitted_fields):
                _LOG.info("The server rejects the field %s, so requests omit it.", name)
            self.capabilities = capabilities
        if self.inference_config.protocol == "chat" and is_prompt_truncated(
            prompt.text, completion
        ):
            raise PromptRejectedError(
                f"The server truncated the prompt to {completion.prompt_tokens:,} tokens. Increase "
                "its context length (Ollama: OLLAMA_CONTEXT_LENGTH), or shorten the prompt."
            )
        return completion

    def _handle_error(
        self,
        capabilities: ServerCapabilities,
        body: RequestBody,
        n: int,
        error: RequestError,
        was_resent: bool,
    ) -> ServerCapabilities:
        """Returns the capabilities for the next attempt at a failed request, or raises.

        Args:
            was_resent: Whether the request was already resent unchanged after a rejection.
        """
        if not error.is_rejection:
            raise EndpointError(self._format_error(error)) from None
        message = self._redactor.redact_message(error.message)
        reason = f"The server rejected the prompt with status {error.status}: {message}"
        if error.is_prompt_error:
            raise PromptRejectedError(reason) from None
        if adapted := self._protocol.adapt_to_error(capabilities, body, error, self.verified_max_n):
            return adapted
        if not self.verified_max_n and self._protocol.is_parameter_error(body, error):
            raise InputError(self._format_error(error)) from None
        # The error does not identify a cause. It may be transient, or due to a limit on n.
        if error.status != 403:
            if not was_resent:
                return capabilities
            if n > (safe_n := max(self.verified_max_n, 1)):
                return copy.replace(capabilities, max_n=safe_n)
        raise PromptRejectedError(reason, EndpointError(self._format_error(error))) from None

    async def _send_with_retries(
        self, body: RequestBody, n: int, retry_policy: RetryPolicy
    ) -> Completion:
        """Sends `body`, retrying transient errors. Any other `RequestError` propagates."""
        num_retries = 0
        while True:
            try:
                completion = await self._send_request(body, n)
            except RequestError as error:
                has_responded = self.verified_max_n > 0
                is_wrong_url = isinstance(error, UnexpectedResponseError) and not has_responded
                is_offline = isinstance(error, ConnectionFailedError)
                if is_offline and not retry_policy.retries_connections:
                    raise
                if is_wrong_url or not error.is_transient:
                    raise
                is_verified = has_responded or error.status == 429
                delay = retry_policy.compute_delay(num_retries, error.retry_after, is_verified)
                if delay is None:
                    raise EndpointError(self._format_error(error)) from None
                _LOG.debug("Retrying in %.3f s after status %d.", delay, error.status)
                await asyncio.sleep(delay)
                num_retries += 1
            else:
                retry_policy.reset()
                return completion

    async def _send_request(self, body: RequestBody, n: int) -> Completion:
        try:
            async with self._semaphore, asyncio.timeout(self._request_timeout):
                content = await self._sdk_client.post(self._protocol.path, cast_to=bytes, body=body)
        except TimeoutError:
            message = f"The request exceeded --request_timeout={self._request_timeout:g} s"
            raise RequestError(NO_STATUS, message) from None
        except openai.APIStatusError as error:
            response = error.response
            error_body = error.body or response.reason_phrase
            raise RequestError.parse(response.status_code, error_body, response.headers) from None
        except openai.OpenAIError as error:
            raise ConnectionFailedError(
                NO_STATUS, str(error.__cause__ or "") or str(error)
            ) from None
        completion = self._protocol.parse_response(content, n)
        if not completion.replies:
            raise PromptRejectedError(
                "The server returned no reply, possibly because of a content filter."
            )
        if self.inference_config.logprobs and not completion.top_logprobs:
            raise self._make_missing_logprobs_error(completion)
        return self._redact_completion(completion)

    def _make_missing_logprobs_error(self, completion: Completion) -> Exception:
        if completion.is_filtered:
            return PromptRejectedError(
                "The model refused the prompt, or a content filter blocked the reply."
            )
        if not self.verified_max_n:
            return InputError(
                f"{self.url} returned no log-probabilities for {self.inference_config.model!r}. "
                "Remove --logprobs to sample the model."
            )
        if not any(reply and reply.text for reply in completion.replies):
            return PromptRejectedError("The reply was empty and had no log-probabilities.")
        # Transient: a router may have selected a provider without log-probabilities.
        return RequestError(NO_STATUS, "The reply had no log-probabilities")

    def _redact_completion(self, completion: Completion) -> Completion:
        redact_key = self._redactor.redact_key
        replies = tuple(
            reply._replace(text=redact_key(reply.text)) if reply and reply.text else reply
            for reply in completion.replies
        )
        served_model = sanitize_text(redact_key(completion.served_model))
        return completion._replace(replies=replies, served_model=served_model)

    def _format_error(self, error: RequestError) -> str:
        """Returns a redacted message with the URL, the server's message and a suggested fix."""
        message, status = self._redactor.redact_message(error.message), error.status
        if isinstance(error, UnexpectedResponseError):
            protocol = self.inference_config.protocol
            expected = (
                "chat completion" if protocol == "chat" else f"--protocol={protocol} response"
            )
            return f"{self.url} returned no {expected}: {message} Check --endpoint."
        if status == NO_STATUS:
            return f"No valid response from {self.url}: {message} Check --endpoint and the server."
        hint = _HINTS_BY_STATUS.get(status, "")
        if self.inference_config.logprobs and (status == 400 or error.is_logprobs_error):
            hint = "Increase --max_tokens." if error.is_truncated_reply else _LOGPROBS_HINT
        if self.inference_config.constraint == "on" and status in (400, 422):
            hint = _CONSTRAINT_HINT
        if location := error.headers.get("location"):
            target = self._redactor.redact_message(location)
            hint = f"Redirects are not followed. Check --endpoint, which redirects to {target}"
        model = self.inference_config.model
        return f"{self.url} returned status {status} for {model!r}: {message} {hint}".rstrip()
