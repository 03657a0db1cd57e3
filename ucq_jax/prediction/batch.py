"""Writes the predictions for a file of questions or evidence, beside the file's own columns."""

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from ucq_jax.errors import InputError
from ucq_jax.pipeline.notes import log_notes
from ucq_jax.pipeline.resolve import resolve_labels
from ucq_jax.prediction.cascade import Cascade
from ucq_jax.prediction.predictor import Predictor
from ucq_jax.prediction.summary import summarize_escalations, summarize_predictions
from ucq_jax.prediction.table_input import InputReader, PredictionInput
from ucq_jax.prediction.table_output import PredictionColumns, build_arrow_columns, join_columns
from ucq_jax.records import Evidence
from ucq_jax.records.progress import ProgressCallback, ignore_progress
from ucq_jax.settings import PredictionSettings, parse_evidence_spec
from ucq_jax.storage.cascade import is_cascade_file
from ucq_jax.storage.files import lock_directory, open_atomic, validate_output_path
from ucq_jax.tables.read import get_file_format, read_source_columns
from ucq_jax.tables.table import NamedColumn
from ucq_jax.tables.write import JSON_FORMATS, validate_output_format, write_table

_CONNECTION_OPTIONS = ("model", "endpoint", "api_key_env", "concurrency", "request_timeout")
_CASCADE_OPTIONS = ("fallback", "fallback_endpoint", "fallback_api_key_env")


def predict_file(
    settings: PredictionSettings, progress: ProgressCallback = ignore_progress
) -> list[str]:
    """Writes one row per input row to `settings.out`, and returns the lines of a summary."""
    if not settings.predictor or not (settings.questions or settings.evidence):
        raise InputError("Specify --predictor, with either --questions or one --evidence file.")
    output_path = Path(settings.out).expanduser()
    validate_output_path(output_path, settings.input_paths)
    validate_output_format(output_path)
    predictor = _load_predictor(settings.predictor, settings)
    state = predictor.state.primary if isinstance(predictor, Cascade) else predictor.state
    if settings.labels and resolve_labels(settings.labels) != state.inference_config.labels:
        raise InputError(
            f"{settings.predictor} was not calibrated with these labels, in this order. "
            "Omit --labels, or recalibrate with them."
        )
    reader = InputReader.from_state(state, settings.columns, settings.answer_format)
    inputs = _read_input(reader, settings)
    input_columns = read_source_columns(inputs.table) if inputs.table else ()
    validate_output_format(output_path, input_columns)  # Before any request is billed.
    with _open_cache_directory(settings, output_path) as cache_directory:
        if isinstance(predictor, Cascade):
            predictions = predictor.predict_columns(
                inputs.data,
                fallback=_read_fallback_evidence(predictor, settings),
                cache_directory=cache_directory,
                progress=progress,
            )
            summary = summarize_escalations(state, predictions)
        else:
            evidence = inputs.data
            if not isinstance(evidence, Evidence):
                evidence = predictor.collect_evidence(evidence, cache_directory, progress)
            predictions = predictor.predict_columns(evidence)
            summary = summarize_predictions(state, predictions, evidence.answers)
        _write_output(output_path, reader, inputs, input_columns, predictions)
    return summary


def _load_predictor(path: str, settings: PredictionSettings) -> Predictor | Cascade:
    """Loads `--predictor`, and rejects a flag that does not apply to its type."""
    is_cascade = is_cascade_file(Path(path).expanduser())
    for name in ("method",) if is_cascade else (*_CASCADE_OPTIONS, "fallback_evidence"):
        if getattr(settings, name):
            raise InputError(f"{path} is {'a' if is_cascade else 'no'} cascade. Omit --{name}.")
    names = (*_CONNECTION_OPTIONS, *(_CASCADE_OPTIONS if is_cascade else ("method",)))
    options = {name: getattr(settings, name) for name in names}
    return Cascade.load(path, **options) if is_cascade else Predictor.load(path, **options)


def _read_fallback_evidence(cascade: Cascade, settings: PredictionSettings) -> Evidence | None:
    if not settings.fallback_evidence:
        return None
    reader = InputReader.from_state(
        cascade.state.fallback, settings.columns, settings.answer_format
    )
    inputs = reader.read_evidence(settings.fallback_evidence)
    log_notes([(settings.fallback_evidence, inputs.notes)])
    assert isinstance(inputs.data, Evidence)
    return inputs.data


def _read_input(reader: InputReader, settings: PredictionSettings) -> PredictionInput:
    """Reads `--evidence` or `--questions`, and logs the readers' notes."""
    paths = [parse_evidence_spec(spec)[1] for spec in settings.evidence]
    if paths:
        inputs = reader.read_evidence(paths[0] if len(paths) == 1 else paths, settings.questions)
    else:
        inputs = reader.read_questions(settings.questions or "")
    log_notes([("", inputs.notes)])
    return inputs


@contextlib.contextmanager
def _open_cache_directory(settings: PredictionSettings, output_path: Path) -> Iterator[Path | None]:
    """Yields `--store`, or a directory that is kept only on failure, so that a rerun resumes."""
    if settings.evidence:
        yield None
        return
    # This directory is deleted, so its name must not collide with a user's.
    work_directory = output_path.with_name(f".{output_path.name}.ucq_jax-unfinished")
    with lock_directory(work_directory):
        yield Path(settings.store).expanduser() if settings.store else work_directory
    shutil.rmtree(work_directory)  # Cached results would hide model drift from a later run.


def _write_output(
    path: Path,
    reader: InputReader,
    inputs: PredictionInput,
    input_columns: Sequence[NamedColumn],
    predictions: PredictionColumns,
) -> None:
    option_names = reader.state.inference_config.option_names
    fields = build_arrow_columns(predictions, option_names, inputs.question_indices)
    if inputs.table and inputs.question_indices is not None:  # Rows and questions differ in number.
        fields["id"] = pa.array(reader.read_row_ids(inputs.table))
    columns = join_columns(input_columns, fields, get_file_format(path) in JSON_FORMATS)
    with open_atomic(path) as file:
        write_table(file, path, columns)
