"""Answers with a small model where it is confident, and escalates the rest to a large one."""

import copy
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from ucq_jax.decisions.pairing import match_fallback_rows
from ucq_jax.errors import InputError
from ucq_jax.limits import DEFAULT_CONCURRENCY
from ucq_jax.methods import get_builtin_method
from ucq_jax.prediction.duplicates import prepare_new_rows
from ucq_jax.prediction.executor import CallExecutor, CallLimits
from ucq_jax.prediction.inputs import QuestionBatch, QuestionInput, build_question_batch
from ucq_jax.prediction.model_runner import ConnectionOptions, ModelRunner, relocate_model
from ucq_jax.prediction.monitor import Monitor
from ucq_jax.prediction.predict import report_model_changes
from ucq_jax.prediction.predictor import warn_if_parser_changed
from ucq_jax.prediction.row_scores import NO_ANSWER, score_rows
from ucq_jax.prediction.tables import predict_table
from ucq_jax.prediction.validation import validate_calibration_state, validate_evidence
from ucq_jax.progress import open_progress
from ucq_jax.records import Evidence
from ucq_jax.records.calibration import CalibrationState
from ucq_jax.records.cascade import CascadePrediction, CascadeState
from ucq_jax.records.prediction import NOT_ASKED
from ucq_jax.records.progress import ProgressCallback, ignore_progress
from ucq_jax.storage.cascade import read_cascade_state, write_cascade_state

_NO_FALLBACK_REASON = "it is escalated, and no evidence of the fallback was passed"


class _StageResult(NamedTuple):
    """[N] results of one model. A reason is "" for a row with an answer from the right model."""

    answers: np.ndarray
    entropies: np.ndarray
    uncertainty: np.ndarray
    reasons: np.ndarray


class Cascade:
    """A `CascadeState` with its two models, each of which is loaded on first use.

    One cascade may be called concurrently from multiple threads and event loops.
    """

    def __init__(self, state: CascadeState, primary: ModelRunner, fallback: ModelRunner) -> None:
        self.state = state
        self._primary = primary
        self._fallback = fallback
        # A call that waits for the fallback must not keep another from asking the primary.
        self._executor = CallExecutor(primary.options.concurrency + fallback.options.concurrency)
        self._logged_warnings: set[str] = set()

    def __reduce__(self) -> tuple[type[Self], tuple[CascadeState, ModelRunner, ModelRunner]]:
        return type(self), (self.state, self._primary, self._fallback)

    def __repr__(self) -> str:
        return "\n  ".join(["Cascade:", *self.state.notes])

    @classmethod
    def load(
        cls,
        path: str | Path,
        *,
        model: str | None = None,
        endpoint: str | None = None,
        api_key_env: str | None = None,
        fallback: str | None = None,
        fallback_endpoint: str | None = None,
        fallback_api_key_env: str | None = None,
        concurrency: int = DEFAULT_CONCURRENCY,
        request_timeout: float | None = None,
    ) -> Self:
        """Reads a cascade file. The other arguments are those of `Predictor.load`.

        `fallback`, `fallback_endpoint` and `fallback_api_key_env` are the fallback's `model`,
        `endpoint` and `api_key_env`. If one server had both models, the last two default to the
        primary's.
        """
        state = read_cascade_state(Path(path).expanduser(), validate_calibration_state)
        primary_config = state.primary.inference_config
        fallback_config = state.fallback.inference_config
        options = ConnectionOptions(api_key_env, concurrency, request_timeout)
        primary_runner = relocate_model(primary_config, path, model, endpoint, options)
        if not fallback_endpoint and fallback_config.endpoint == primary_config.endpoint:
            fallback_endpoint, fallback_api_key_env = endpoint, fallback_api_key_env or api_key_env
        options = options._replace(api_key_env=fallback_api_key_env)
        try:
            fallback_runner = relocate_model(
                fallback_config, path, fallback, fallback_endpoint, options
            )
        except InputError as error:
            raise make_fallback_error(error) from None
        for stage in state.primary, state.fallback:
            warn_if_parser_changed(stage, path)
        state = copy.replace(
            state,
            primary=copy.replace(state.primary, inference_config=primary_runner.config),
            fallback=copy.replace(state.fallback, inference_config=fallback_runner.config),
        )
        return cls(state, primary_runner, fallback_runner)

    def save(self, path: str | Path) -> None:
        """Writes the cascade to `path` as JSON. The file contains no API key and no code."""
        write_cascade_state(Path(path).expanduser(), self.state)

    def predict(
        self,
        new: QuestionInput | Evidence,
        timeout: float | None = None,
        *,
        fallback: Evidence | None = None,
    ) -> list[CascadePrediction]:
        """Returns a prediction for each question.

        Args:
            new: Questions, of which the fallback is asked only the escalated ones. Or the
                primary's evidence, with which no model is run.
            timeout: The time limit of the entire call, in seconds.
            fallback: The fallback's evidence, at least for the escalated rows. If `new` is
                evidence and this is None, an escalated row has no answer.

        Raises:
            EndpointError: A server is unavailable, or `timeout` has expired.
        """
        return _build_predictions(self.predict_columns(new, timeout, fallback=fallback))

    async def apredict(
        self,
        new: QuestionInput | Evidence,
        timeout: float | None = None,
        *,
        fallback: Evidence | None = None,
    ) -> list[CascadePrediction]:
        """Runs `predict` in a worker thread. Cancelling the task stops its requests."""
        call = functools.partial(self._predict_columns, new, fallback, None, ignore_progress)
        return _build_predictions(await self._executor.run_async(call, timeout))

    def predict_columns(
        self,
        new: QuestionInput | Evidence,
        timeout: float | None = None,
        *,
        fallback: Evidence | None = None,
        cache_directory: Path | None = None,
        progress: ProgressCallback = ignore_progress,
    ) -> dict[str, np.ndarray]:
        """Like `predict`, but returns an [N] array for each field.

        Args:
            cache_directory: Where to cache the models' results, or None for no cache.
            progress: Called as inference proceeds.
        """
        call = functools.partial(self._predict_columns, new, fallback, cache_directory, progress)
        return self._executor.run(call, timeout)

    def predict_table[TableT](
        self,
        table: TableT,
        timeout: float | None = None,
        *,
        columns: Mapping[str, str] | None = None,
        progress: ProgressCallback | None = None,
    ) -> TableT:
        """Like `Predictor.predict_table`, with a column for each field of a cascade except `id`."""
        with open_progress(progress) as progress:
            predict = functools.partial(self.predict_columns, timeout=timeout, progress=progress)
            return predict_table(predict, self.state.primary, table, columns)

    def monitor(self, seed: int | None = None) -> Monitor:
        """Returns a new drift monitor for the predictions of this cascade."""
        return Monitor(self.state.primary.entropies, seed)

    def _predict_columns(
        self,
        inputs: QuestionInput | Evidence,
        fallback_evidence: Evidence | None,
        cache_directory: Path | None,
        progress: ProgressCallback,
        limits: CallLimits,
    ) -> dict[str, np.ndarray]:
        state = self.state
        collect_evidence = functools.partial(
            ModelRunner.collect_evidence,
            needs_votes=False,
            cache_directory=cache_directory,
            progress=progress,
            limits=limits,
        )
        if isinstance(inputs, Evidence):
            batch, evidence = None, _validate_stage_evidence(state.primary, inputs)
        else:
            batch = _build_batch(state.primary, inputs)
            if not batch.questions:
                return _make_empty_columns()
            evidence = collect_evidence(self._primary, batch, state.primary.duplicate_policy)
        answers, entropies, uncertainty, reasons = self._score_stage(state.primary, evidence)
        is_escalated = uncertainty >= state.threshold
        for row in np.flatnonzero(np.equal(answers, None)):  # type: ignore[call-overload]
            is_escalated[row] = not reasons[row].startswith(NOT_ASKED)

        rows, escalated = np.flatnonzero(is_escalated), None
        if fallback_evidence is not None:
            _validate_stage_evidence(state.fallback, fallback_evidence)
            matches = match_fallback_rows(evidence, fallback_evidence, rows)
            escalated = fallback_evidence.take_rows(matches)
        elif batch is not None and len(rows):
            batch = _build_batch(state.fallback, [batch.questions[row] for row in rows])
            escalated = collect_evidence(self._fallback, batch, state.fallback.duplicate_policy)
        answers[rows], reasons[rows] = None, _NO_FALLBACK_REASON
        if escalated:
            result = self._score_stage(state.fallback, escalated)
            answers[rows], reasons[rows] = result.answers, result.reasons
        reasons[reasons == ""] = None
        return {
            "id": evidence.ids,
            "answer": answers,
            "escalated": is_escalated,
            "entropy": entropies,
            "reason": reasons,
        }

    def _score_stage(self, stage: CalibrationState, evidence: Evidence) -> _StageResult:
        evidence, _ = prepare_new_rows(stage, evidence)
        scores = score_rows(stage, get_builtin_method(stage.method), evidence)
        reasons = report_model_changes(stage.served_model, evidence, self._logged_warnings)
        for row in np.flatnonzero(scores.answers == NO_ANSWER):
            error_message = "" if evidence.error_messages is None else evidence.error_messages[row]
            reasons[row] = error_message or "no reply named an option"
        # `NO_ANSWER` selects the last element.
        names = [*stage.inference_config.option_names[: evidence.counts.shape[1]], None]
        answers = np.array(names, object)[scores.answers]
        return _StageResult(answers, scores.entropies, scores.uncertainty, reasons)


def make_fallback_error(error: InputError) -> InputError:
    """Returns `error`, which was raised for the fallback, with the fallback's flag names."""
    message = str(error)
    for name in "endpoint", "api_key_env", "evidence":
        message = message.replace(f"--{name}", f"--fallback_{name}")
    return InputError(f"For the fallback: {message.replace('--model.', '--fallback.')}")


def _validate_stage_evidence(stage: CalibrationState, evidence: Evidence) -> Evidence:
    validate_evidence(stage, get_builtin_method(stage.method), evidence)
    return evidence


def _build_batch(stage: CalibrationState, questions: QuestionInput) -> QuestionBatch:
    return build_question_batch(questions, stage.inference_config, stage.subjects)


def _make_empty_columns() -> dict[str, np.ndarray]:
    dtypes = {"id": object, "answer": object, "escalated": bool, "entropy": float, "reason": object}
    return {name: np.empty(0, dtype) for name, dtype in dtypes.items()}


def _build_predictions(columns: Mapping[str, np.ndarray]) -> list[CascadePrediction]:
    return list(
        map(CascadePrediction, *(column.tolist() for column in columns.values()), strict=True)
    )
