"""Converts a `--log_samples` file of lm-evaluation-harness to the canonical evidence schema."""

import contextlib
import copy
import re
import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ucq_jax.errors import InputError
from ucq_jax.limits import MAX_OPTIONS
from ucq_jax.readers.logs.discovery import parse_task_name
from ucq_jax.readers.options import PROMPT_KEY, count_listed_options, read_options
from ucq_jax.readers.votes import LoggedReply, Reply
from ucq_jax.records import LETTERS
from ucq_jax.tables import columns
from ucq_jax.tables.cells import parse_list, parse_nested, parse_number, parse_text
from ucq_jax.tables.table import Table, build_table_from_records

_SINGLE_ANSWER_HINT = "Use a task with exactly one correct option, such as TruthfulQA's mc1."
_EVIDENCE_FILE_HINT = "Convert the log to a file with `logits` and `answer` columns."


class _LikelihoodRow(NamedTuple):
    """A row of a log-likelihood task, which has one request per option."""

    doc: dict[str, Any]
    target: str
    continuations: list[str]
    log_likelihoods: list[float]
    lengths: list[int]  # The number of characters in each continuation, before stripping.


def is_harness_log(table: Table) -> bool:
    """Returns whether `table` has the columns of an lm-evaluation-harness log."""
    return {"doc", "target", "resps", "filteredresps"} <= table.columns.keys()


def convert_log(log: Table, labels: tuple[str, ...]) -> Table:
    """Returns `log` as a table of answers and either logits or raw replies."""
    log = _select_first_filter(log)
    docs = build_table_from_records(
        log.path, zip(log.row_locations, log.get_cells("doc"), strict=True), log.location_unit
    )
    output_columns: dict[str, Any] = {
        "id": docs.get_texts(columns.ID),
        "subject": docs.get_texts(columns.SUBJECT),
        "dataset": [parse_task_name(log.path)] * len(log),
        "question": [""] * len(log),
    }
    # `doc` can have any schema, and the evidence is valid without question and option texts.
    with contextlib.suppress(InputError):
        output_columns["question"] = docs.get_texts(columns.QUESTION)
        if options := read_options(docs, max_num_options=MAX_OPTIONS):
            output_columns["options"] = options

    responses = log.convert_cells("filteredresps", log.get_cells("filteredresps"), parse_list)
    if len(responses[0]) < 2:  # A generation task has one request per question.
        for table in docs, log:
            if key := table.find_column(columns.NUM_OPTIONS):
                output_columns[key] = table.columns[key]
        return _convert_generation_log(log, output_columns, responses)
    arguments = log.get_cells("arguments")
    cells = zip(log.get_cells("doc"), log.get_cells("target"), arguments, responses, strict=True)
    rows = log.convert_cells("filteredresps", cells, lambda cell: _parse_likelihood_row(*cell))
    output_columns["logits"] = [row.log_likelihoods for row in rows]
    output_columns["answer"] = _resolve_answers(log, rows)
    if labels:  # `read_options` then verifies that `labels` has the order of the continuations.
        output_columns.setdefault("options", [row.continuations for row in rows])
    if "acc" not in log.columns and "accnorm" in log.columns:
        log = log.add_notes(
            "The log's acc_norm divides each log-likelihood by its option's length. The logits are "
            "not normalized, so the accuracy may differ from it."
        )
    return copy.replace(log, columns=output_columns, answer_format="index0")


def _select_first_filter(log: Table) -> Table:
    """Returns the first filter's rows. The harness logs every question once per filter."""
    filters = log.get_texts(("filter",))
    if len(set(filters)) == 1:
        return log
    rows = [row for row, name in enumerate(filters) if name == filters[0]]
    return log.take_rows(rows).add_notes(
        f"The log repeats its questions for each filter; `{filters[0]}` was used."
    )


def _parse_likelihood_row(
    doc: dict[str, Any], target: Any, arguments: Any, responses: list[Any]
) -> _LikelihoodRow:
    if len(responses) < 2 or not all(isinstance(p, list) and len(p) == 2 for p in responses):
        raise ValueError(
            "expected a [log_likelihood, is_greedy] pair for each option, but got "
            f"{reprlib.repr(responses)}. {_EVIDENCE_FILE_HINT}"
        )
    requests = _parse_requests(arguments)
    # For `acc_mutual_info`, every continuation is scored a second time with an empty context.
    num_options = sum(bool(context) for context, _ in requests)
    if not num_options or 2 * num_options != len(responses):
        num_options = len(responses)
    return _LikelihoodRow(
        doc=doc,
        target=str(target).strip(),
        continuations=[parse_text(continuation) for _, continuation in requests[:num_options]],
        log_likelihoods=[parse_number(value) for value, _ in responses[:num_options]],
        lengths=[len(str(continuation)) for _, continuation in requests[:num_options]],
    )


def _parse_requests(arguments: Any) -> list[tuple[Any, Any]]:
    """Returns (context, continuation) pairs. Older versions log lists, and newer ones objects."""
    if isinstance(arguments, dict):
        return [(r.get("arg_0"), r.get("arg_1")) for r in arguments.values() if isinstance(r, dict)]
    pairs = arguments if isinstance(arguments, list) else []
    return [(pair[0], pair[1]) for pair in pairs if isinstance(pair, list) and len(pair) > 1]


def _resolve_answers(log: Table, rows: list[_LikelihoodRow]) -> list[int]:
    """Returns the answer indices, after verifying that they reproduce each row's accuracy."""
    metric, accuracies = "acc", _read_metric(log, "acc")
    candidate_predictions = [[int(np.argmax(row.log_likelihoods)) for row in rows]]
    if not accuracies:
        metric, accuracies = "acc_norm", _read_metric(log, "accnorm")
        # If the choices are contexts, as in WinoGrande, their lengths are not logged.
        accuracies = {i: acc for i, acc in accuracies.items() if _has_choice_lengths(rows[i])}
        # A continuation is the task's delimiter, which is not logged, followed by the choice.
        candidate_predictions = [
            [_predict_normalized(row, delimiter_length) for row in rows]
            for delimiter_length in (1, 0, 2)
        ]

    def find_mismatches(answers: list[int]) -> list[int]:
        mismatches = (
            [i for i, acc in accuracies.items() if acc != (predictions[i] == answers[i])]
            for predictions in candidate_predictions
        )
        return min(mismatches, key=len)

    answers = log.convert_cells("target", rows, lambda row: _parse_target(row, prefer_text=False))
    if not (mismatches := find_mismatches(answers)):
        return answers
    # If the continuations are numbers, a numeric target may be a continuation, not an index.
    answers = log.convert_cells("target", rows, lambda row: _parse_target(row, prefer_text=True))
    if not find_mismatches(answers):
        return answers
    row = mismatches[0]
    raise InputError(
        f"{log.format_location(row)}: {metric}={accuracies[row]:g} is inconsistent with the target "
        f"{rows[row].target[:40]!r} and the log-likelihoods ({len(mismatches):,} of the rows are "
        f"inconsistent). {_SINGLE_ANSWER_HINT} For a task with custom scoring, provide a file "
        "with `logits` and `answer` columns."
    )


def _has_choice_lengths(row: _LikelihoodRow) -> bool:
    return len(row.lengths) == len(row.log_likelihoods) and len(set(row.continuations)) > 1


def _predict_normalized(row: _LikelihoodRow, delimiter_length: int) -> int:
    """Returns the option with the highest log-likelihood per character, as in `acc_norm`."""
    if not _has_choice_lengths(row):
        return -1
    with np.errstate(divide="ignore", invalid="ignore"):  # The harness also divides by 0.
        return int(np.argmax(row.log_likelihoods / (np.array(row.lengths) - delimiter_length)))


def _parse_target(row: _LikelihoodRow, *, prefer_text: bool) -> int:
    """Returns the option index of `row.target`.

    The target is a 0-based index, a list of indices, the text of a continuation or a letter.
    `prefer_text` selects the continuation if the target is also a valid index.
    """
    target, continuations = row.target, row.continuations
    if len(continuations) > 1 and len(set(continuations)) == 1:
        return _get_answer_from_doc(row.doc)
    if target not in continuations and isinstance(items := parse_nested(target), list) and items:
        if len(items) > 1:
            raise ValueError(f"{len(items)} options are correct. {_SINGLE_ANSWER_HINT}")
        target = parse_text(items[0])
    mc2_targets = row.doc.get("mc2_targets")
    if isinstance(mc2_targets, dict) and mc2_targets.get("choices") == continuations:
        num_correct = sum(map(parse_number, parse_list(mc2_targets.get("labels"))))
        if num_correct > 1:
            raise ValueError(f"{num_correct:g} options are correct. {_SINGLE_ANSWER_HINT}")
    is_index = target.isdecimal() and int(target) < len(row.log_likelihoods)
    if target in continuations and (prefer_text or not is_index):
        return continuations.index(target)
    if is_index:
        return int(target)
    if letter_match := re.fullmatch(r"\(?([A-Z])\)?", target):
        return LETTERS.index(letter_match[1])
    raise ValueError(
        f"{target[:40]!r} is not an option index, a letter or one of the continuations. "
        f"{_EVIDENCE_FILE_HINT}"
    )


def _get_answer_from_doc(doc: dict[str, Any]) -> int:
    """Returns the answer if the options are contexts, whose target is the shared continuation."""
    if "option1" in doc and "answer" in doc:  # WinoGrande and its translations are 1-based.
        return int(parse_text(doc["answer"])) - 1
    if "label" in doc:
        return int(parse_text(doc["label"]))
    raise ValueError(
        "all options have the same continuation, and `doc` has no `label` that identifies the "
        f"correct one. {_EVIDENCE_FILE_HINT}"
    )


def _read_metric(log: Table, metric: str) -> dict[int, float]:
    """Returns the logged value of `metric` by row index, for the rows where it is a number."""
    values = {}
    for row, cell in enumerate(log.get_cells(metric) if metric in log.columns else ()):
        with contextlib.suppress(ValueError):
            values[row] = parse_number(cell)
    return values


def _convert_generation_log(
    log: Table, output_columns: dict[str, Any], responses: list[list[Any]]
) -> Table:
    """Adds the raw replies, each with the task filter's output as its fallback."""
    raw_rows = log.convert_cells("resps", log.get_cells("resps"), _flatten_responses)
    filtered_rows = log.convert_cells("filteredresps", responses, _flatten_responses)
    replies: list[Sequence[Reply]] = []
    for raw_row, filtered_row in zip(raw_rows, filtered_rows, strict=True):
        if len(raw_row) != len(filtered_row):  # The filter dropped some of the repeats.
            replies.append(raw_row)
            continue
        pairs = zip(raw_row, filtered_row, strict=True)
        replies.append([LoggedReply(raw, False, filtered, True) for raw, filtered in pairs])
    # Tasks such as BBH list their options only inside a text.
    prompts = [
        _find_text_with_options(doc, arguments)
        for doc, arguments in zip(log.get_cells("doc"), log.get_cells("arguments"), strict=True)
    ]
    new_columns = {"samples": replies, "answer": log.get_texts(("target",)), PROMPT_KEY: prompts}
    return copy.replace(log, columns=output_columns | new_columns)


def _find_text_with_options(doc: dict[str, Any], arguments: Any) -> str:
    """Returns the prompt if it lists options, or else the first field of `doc` that does."""
    texts = (*(context for context, _ in _parse_requests(arguments)), *doc.values())
    return next((t for t in texts if isinstance(t, str) and count_listed_options(t)), "")


def _flatten_responses(responses: Any) -> list[str]:
    nested = (item if isinstance(item, list) else [item] for item in parse_list(responses))
    return [parse_text(reply) for item in nested for reply in item]
