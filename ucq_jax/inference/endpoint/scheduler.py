"""Schedules the requests of one call: a few trial questions serially, then the rest in parallel."""

import asyncio
import collections
import itertools
from collections.abc import Coroutine, Iterable, Iterator, Sequence

from ucq_jax.errors import InputError
from ucq_jax.inference.backend import InferenceContext, Prompt
from ucq_jax.inference.endpoint.client import ChatClient
from ucq_jax.inference.endpoint.collectors.base import PromptCollector
from ucq_jax.inference.endpoint.errors import PromptRejectedError
from ucq_jax.inference.endpoint.progress import ProgressReporter
from ucq_jax.inference.endpoint.protocols.base import Completion
from ucq_jax.inference.endpoint.retry import RetryPolicy
from ucq_jax.storage.reply_cache import ReplyCache, ReplyCacheEntry

_NUM_TRIAL_QUESTIONS = 4


class RequestScheduler:
    """Sends the requests of one `run_inference` call and adds the responses to `collectors`.

    Each scheduler has its own `RetryPolicy`, so a timeout or error does not affect other calls.

    Args:
        is_trial: Whether invalid replies are left to the caller, without a warning or an error.
    """

    def __init__(
        self,
        client: ChatClient,
        collectors: Sequence[PromptCollector],
        context: InferenceContext,
        cache: ReplyCache | None,
        is_trial: bool,
    ) -> None:
        self.reporter = ProgressReporter(context, collectors)
        self._client = client
        self._collectors = collectors
        self._context = context
        self._cache = cache
        self._is_trial = is_trial
        # With log-probabilities, prompts with equal text share a cache key and a request.
        self._collectors_by_key: dict[str, list[PromptCollector]] = collections.defaultdict(list)
        for collector in collectors:
            self._collectors_by_key[collector.cache_key].append(collector)
        self._retry_policy = RetryPolicy(self.reporter.log_warning)
        # Also held during backoff, to reduce the load on an overloaded server. The client's
        # semaphore, which all calls share, is held only while a request is in flight.
        self._semaphore = asyncio.Semaphore(client.concurrency)
        self._detection_lock = asyncio.Lock()
        self._reported_max_n = client.capabilities.max_n
        self._deferred_error: InputError | None = None

    async def run(self) -> None:
        """Requests all samples that the collectors lack."""
        client = self._client
        pending = self._get_pending_collectors()
        num_pending = sum(len(self._collectors_by_key[c.cache_key]) for c in pending)
        if not self._is_trial:
            num_finished = len(self._collectors) - num_pending
            self.reporter.log_start(num_finished, pending, self._reported_max_n)
        if client.probe_prompt is None:
            accepted_prompts = (c.prompt for c in self._collectors if c.has_evidence)
            client.probe_prompt = next(accepted_prompts, None)
        if not self._is_trial and not client.has_checked_quality:
            client.has_checked_quality = self.reporter.checks_quality = True
        if client.probe_prompt is None:
            self.reporter.checks_quality = not self._is_trial
            await self._run_trial()
            pending = self._get_pending_collectors()
        queue = iter(pending)

        async def run_worker() -> None:
            for collector in queue:
                await self._process_prompt(collector)

        await _run_concurrently(run_worker() for _ in range(min(client.concurrency, len(pending))))
        self.reporter.log_final_warnings()

    async def _run_trial(self) -> None:
        """Processes questions serially until one produces evidence, and raises if none can."""
        collectors_by_identity = {c.prompt.identity: c for c in self._collectors}
        prompts = select_trial_prompts([collector.prompt for collector in self._collectors])
        trials = [collectors_by_identity[prompt.identity] for prompt in prompts]
        for collector in trials:
            if collector.is_pending:
                await self._process_prompt(collector)
            if self._client.probe_prompt is not None:
                return
        if self._deferred_error and not self._client.verified_max_n:
            raise self._deferred_error
        if self._is_trial or len(trials) < _NUM_TRIAL_QUESTIONS:
            return  # Too few failures to distinguish difficult questions from a wrong setting.
        if all(collector.error_message for collector in trials):
            cause = trials[0].error_message
        else:
            cause = type(trials[0]).diagnose_failure(trials)
        if cause:
            raise InputError(
                f"{self._context.description}: stopped, because none of the first {len(trials)} "
                f"questions received a valid reply. {cause}"
            )

    async def _process_prompt(self, collector: PromptCollector) -> None:
        """Sends requests until `collector` is complete or the server rejects its prompt."""
        try:
            while ranges := collector.plan_requests(self._client.capabilities.max_n):
                await _run_concurrently(self._fetch_samples(collector, r) for r in ranges)
        except PromptRejectedError as rejection:
            if rejection.fatal_error:
                await self._probe_server(rejection.fatal_error)
            collector.error_message = rejection.reason
        if self._client.probe_prompt is None and collector.has_evidence:
            self._client.probe_prompt = collector.prompt
        for duplicate in self._collectors_by_key[collector.cache_key]:
            duplicate.error_message = collector.error_message
            self.reporter.record_finished_prompt(duplicate)

    async def _probe_server(self, fatal_error: InputError) -> None:
        """Raises `fatal_error` if the server also rejects a prompt that it previously accepted.

        Otherwise a revoked key or an exhausted balance would be recorded as an error of each
        remaining question.
        """
        if self._client.probe_prompt is None:
            self._deferred_error = fatal_error
            return
        try:
            await self._request_completion(self._client.probe_prompt, seed=0, num_samples=1)
        except PromptRejectedError:
            raise fatal_error from None

    async def _fetch_samples(self, collector: PromptCollector, sample_indices: range) -> None:
        completion = await self._request_completion(
            collector.prompt, collector.seed + sample_indices.start, len(sample_indices)
        )
        if not completion.replies:
            collector.disable_batching()
        for entry in self._build_entries(collector.cache_key, sample_indices.start, completion):
            for duplicate in self._collectors_by_key[entry.key]:
                duplicate.add_entry(entry)
            if self._cache and not collector.error_message:  # A rerun retries a rejected entry.
                self._cache.append(entry)
        if not self._is_trial and self._reported_max_n != self._client.capabilities.max_n:
            self._reported_max_n = self._client.capabilities.max_n
            self.reporter.log_max_n(self._get_pending_collectors(), self._reported_max_n)

    async def _request_completion(self, prompt: Prompt, seed: int, num_samples: int) -> Completion:
        client, retry_policy = self._client, self._retry_policy

        def is_size_unverified() -> bool:
            return min(num_samples, client.capabilities.max_n) > client.verified_max_n

        completion = None
        if is_size_unverified():
            # These requests are serialized, so an invalid key or a limit on n fails only one.
            async with self._detection_lock:
                if is_size_unverified():
                    completion = await client.complete(prompt, seed, num_samples, retry_policy)
        if completion is None:
            async with self._semaphore:
                completion = await client.complete(prompt, seed, num_samples, retry_policy)
        self.reporter.record_usage(completion)
        return completion

    def _build_entries(
        self, key: str, sample_index: int, completion: Completion
    ) -> Iterator[ReplyCacheEntry]:
        """Yields the cache entries of `completion`, whose first sample has `sample_index`.

        Failed choices are omitted, so their samples are requested again.
        """
        entry = ReplyCacheEntry(key=key, served_model=completion.served_model)
        if self._client.inference_config.samples_from_logits:
            yield entry._replace(
                top_logprobs=completion.top_logprobs, continuations=completion.continuations
            )
            return
        for has_succeeded, group in itertools.groupby(completion.replies, key=bool):
            replies = tuple(group)
            if has_succeeded:
                successful_replies = tuple(filter(None, replies))
                yield entry._replace(first_sample_index=sample_index, replies=successful_replies)
            sample_index += len(replies)

    def _get_pending_collectors(self) -> list[PromptCollector]:
        """Returns one collector for each cache key that needs more requests."""
        groups = self._collectors_by_key.values()
        return [group[0] for group in groups if group[0].is_pending]


def select_trial_prompts(prompts: Sequence[Prompt]) -> list[Prompt]:
    """Returns the shortest prompts of a few questions. If they are too long, all prompts are."""
    shortest_by_location: dict[str, Prompt] = {}
    for prompt in sorted(prompts, key=lambda prompt: len(prompt.text)):
        shortest_by_location.setdefault(prompt.location, prompt)
    return list(shortest_by_location.values())[:_NUM_TRIAL_QUESTIONS]


async def _run_concurrently(coroutines: Iterable[Coroutine[None, None, None]]) -> None:
    """Runs `coroutines` as tasks. The first exception cancels the rest and is raised unwrapped."""
    try:
        async with asyncio.TaskGroup() as group:
            for coroutine in coroutines:
                group.create_task(coroutine)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
