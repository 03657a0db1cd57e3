"""Computes prediction sets and abstentions for unlabeled questions."""

import copy
import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np

from ucq_jax import methods
from ucq_jax.errors import InputError
from ucq_jax.limits import DEFAULT_CONCURRENCY
from ucq_jax.prediction.duplicates import uses_server_sampling
from ucq_jax.prediction.executor import CallExecutor, CallLimits
from ucq_jax.prediction.inputs import (
    QuestionInput,
    build_question_batch,
    validate_answers,
    validate_questions,
)
from ucq_jax.prediction.model_runner import ConnectionOptions, ModelRunner, relocate_model
from ucq_jax.prediction.monitor import Monitor
from ucq_jax.prediction.notes import format_predictor
from ucq_jax.prediction.predict import (
    build_predictions,
    compute_prediction_columns,
    evaluate_predictions,
    make_empty_columns,
)
from ucq_jax.prediction.score_probe import validate_probe_scores
from ucq_jax.prediction.tables import predict_table
from ucq_jax.prediction.validation import validate_calibration_state, validate_evidence
from ucq_jax.progress import open_progress
from ucq_jax.prompting.replies import PARSER_VERSION
from ucq_jax.records import Evidence
from ucq_jax.records.calibration import CalibrationState
from ucq_jax.records.method import Method
from ucq_jax.records.prediction import Evaluation, Prediction
from ucq_jax.records.progress import ProgressCallback, ignore_progress
from ucq_jax.scoring.apply import resolve_methods
from ucq_jax.storage.predictor import read_calibration_state, write_calibration_state
from ucq_jax.tables.roles import ColumnRoles

_LOG = logging.getLogger(__name__)


class Predictor:
    """A `CalibrationState` with its model, which is loaded on first use and then reused.

    One predictor may be called concurrently from multiple threads and event loops.
    """

    def __init__(self, state: CalibrationState, method: Method, runner: ModelRunner) -> None:
        self.state = state
        self._method = method
        self._runner = runner
        self._executor = CallExecutor(runner.options.concurrency)
        self._logged_warnings: set[str] = set()

    def __reduce__(self) -> tuple[type[Self], tuple[CalibrationState, Method, ModelRunner]]:
        return type(self), (self.state, self._method, self._runner)

    def __repr__(self) -> str:
        return format_predictor(self.state)

    @classmethod
    def load(
        cls,
        path: str | Path,
        *,
        method: str | Callable[..., Any] | None = None,
        model: str | None = None,
        endpoint: str | None = None,
        api_key_env: str | None = None,
        concurrency: int = DEFAULT_CONCURRENCY,
        request_timeout: float | None = None,
    ) -> Self:
        """Reads a predictor file.

        Args:
            path: A file written by `save`.
            method: The custom score function, if calibration used one. The file stores only its
                name, so that loading a file executes no code.
            model: The current location of the same local model, if it has moved.
            endpoint: The current URL of the same served model.
            api_key_env: The environment variable with the API key. It requires `endpoint`, so that
                an untrusted file cannot determine which host receives the key.
            concurrency: The maximum number of concurrent requests to the endpoint.
            request_timeout: The time limit of one request to the endpoint, in seconds.
        """
        state = read_calibration_state(Path(path).expanduser(), validate_calibration_state)
        options = ConnectionOptions(api_key_env, concurrency, request_timeout)
        runner = relocate_model(state.inference_config, path, model, endpoint, options)
        warn_if_parser_changed(state, path)
        state = copy.replace(state, inference_config=runner.config)
        return cls(state, _resolve_method(state, method, path), runner)

    def save(self, path: str | Path) -> None:
        """Writes the predictor to `path` as JSON. The file contains no API key and no code."""
        write_calibration_state(Path(path).expanduser(), self.state)

    def predict(
        self, new: QuestionInput | Evidence, timeout: float | None = None
    ) -> list[Prediction]:
        """Returns a prediction for each question.

        Args:
            new: Questions to run the model on, or existing evidence. A predictor with labels also
                accepts strings. An item of a list that cannot be asked, such as an empty text,
                abstains with the reason.
            timeout: The time limit of the entire call, in seconds.

        Raises:
            EndpointError: The server is unavailable, or `timeout` has expired.
        """
        return self._executor.run(functools.partial(self._predict, new), timeout)

    async def apredict(
        self, new: QuestionInput | Evidence, timeout: float | None = None
    ) -> list[Prediction]:
        """Runs `predict` in a worker thread. Cancelling the task stops its requests."""
        return await self._executor.run_async(functools.partial(self._predict, new), timeout)

    def predict_columns(
        self, new: QuestionInput | Evidence, timeout: float | None = None
    ) -> dict[str, np.ndarray]:
        """Like `predict`, but returns an [N] array for each field. `set` is an [N, K] mask."""
        return self._executor.run(functools.partial(self._predict_columns, new), timeout)

    def predict_table[TableT](
        self,
        table: TableT,
        timeout: float | None = None,
        *,
        columns: ColumnRoles | None = None,
        progress: ProgressCallback | None = None,
    ) -> TableT:
        """Returns `table` with the columns `answer`, `set`, `entropy`, `abstain` and `reason`.

        A name that `table` already has gets the prefix `predicted_`.

        Args:
            table: A pandas, Polars or Arrow table of questions, or of evidence if the predictor has
                no model. It is not modified.
            timeout: The time limit of inference, in seconds.
            columns: Maps roles to headers, where they differ from those of calibration.
            progress: Called as inference proceeds. The default shows a progress bar in a notebook.
        """
        with open_progress(progress) as report_progress:

            def predict_columns(inputs: QuestionInput | Evidence) -> dict[str, np.ndarray]:
                call = functools.partial(self._predict_columns, inputs, progress=report_progress)
                return self._executor.run(call, timeout)

            return predict_table(predict_columns, self.state, table, columns)

    def evaluate(self, labelled: QuestionInput | Evidence) -> Evaluation:
        """Returns the coverage and set size on labeled questions that calibration did not use."""
        if isinstance(labelled, Evidence):
            validate_answers(labelled)
            answers = labelled.answers
        else:
            labelled = validate_questions(
                labelled, self.state.inference_config, require_answers=True
            )
            answers = np.array([question.answer for question in labelled])
        return evaluate_predictions(self.state, self.predict_columns(labelled), answers)

    def monitor(self, seed: int | None = None) -> Monitor:
        """Returns a new drift monitor for the predictions of this predictor."""
        return Monitor(self.state.entropies, seed)

    def collect_evidence(
        self,
        questions: QuestionInput,
        cache_directory: Path | None = None,
        progress: ProgressCallback = ignore_progress,
    ) -> Evidence:
        """Runs inference on `questions` with the inference config of calibration.

        Args:
            questions: As for `predict`. A row that cannot be asked has an error message.
            cache_directory: Where to cache the model's results, or None for no cache.
            progress: Called as inference proceeds.
        """
        return self._runner.collect_evidence(
            build_question_batch(questions, self.state.inference_config, self.state.subjects),
            self.state.duplicate_policy,
            cache_directory=cache_directory,
            progress=progress,
        )

    def _predict(self, inputs: QuestionInput | Evidence, limits: CallLimits) -> list[Prediction]:
        columns = self._predict_columns(inputs, limits)
        return build_predictions(columns, self.state.inference_config.option_names)

    def _predict_columns(
        self,
        inputs: QuestionInput | Evidence,
        limits: CallLimits,
        progress: ProgressCallback = ignore_progress,
    ) -> dict[str, np.ndarray]:
        state = self.state
        if isinstance(inputs, Evidence):
            validate_evidence(state, self._method, inputs)
            evidence = inputs
        else:
            batch = build_question_batch(inputs, state.inference_config, state.subjects)
            if not batch.questions:
                return make_empty_columns(state.max_num_options)
            evidence = self._runner.collect_evidence(
                batch, state.duplicate_policy, needs_votes=False, progress=progress, limits=limits
            )
        return compute_prediction_columns(state, self._method, evidence, self._logged_warnings)


def warn_if_parser_changed(state: CalibrationState, path: str | Path) -> None:
    """Logs a warning if new replies are parsed differently from those of calibration."""
    if uses_server_sampling(state.inference_config) and state.parser_version != PARSER_VERSION:
        _LOG.warning(
            "%s was calibrated with version %d of the reply parser, and version %d reads some free "
            "text differently. Repeat its calibration, which reuses the cached replies.",
            path,
            state.parser_version,
            PARSER_VERSION,
        )


def _resolve_method(
    state: CalibrationState, method_spec: str | Callable[..., Any] | None, path: str | Path
) -> Method:
    """Returns the method of `state`. A stored name is never interpreted as a path to code."""
    if method_spec is None and state.method not in methods.BUILTIN_METHOD_NAMES:
        raise InputError(
            f"{path} was calibrated with the custom score {state.method}, and holds only its "
            f"name. Specify --method=FILE.py:{state.method}, or method= in Python."
        )
    [method] = resolve_methods([method_spec or state.method])
    if method.name != state.method:
        raise InputError(
            f"{path} was calibrated with the score {state.method}, not {method.name}. "
            "Correct --method, or recalibrate."
        )
    validate_probe_scores(state, method)
    return method
