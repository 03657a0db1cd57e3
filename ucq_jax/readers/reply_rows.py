"""Converts a table with one reply per row to one with a list of replies per question."""

import copy
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ucq_jax.errors import InputError
from ucq_jax.readers.missing_replies import exclude_missing_replies
from ucq_jax.readers.votes import TRUNCATION_REASONS, LoggedReply, Reply
from ucq_jax.records.subjects import unify_subject_names
from ucq_jax.tables import columns
from ucq_jax.tables.cells import is_empty_cell, parse_nested, parse_text
from ucq_jax.tables.table import Table

# The column keys of a single reply. A raw reply takes precedence over an extracted answer.
REPLY_KEYS = (
    *("response", "reply", "completion", "output", "generation", "generatedtext", "textoutput"),
    *("modelresponse", "modelreply", "modeloutput", "rawresponse", "rawoutput", "llmresponse"),
    *("responses", "outputs", "prediction", "modelanswer", "predictedlabel", "predictedanswer"),
    *("predicted", "pred", "ypred"),
)
_PROMPT_KEYS = (*columns.QUESTION, "prompt", "input", "text")
_FINISH_REASON_KEYS = ("finishreason", "stopreason")


def group_reply_rows(table: Table, labelled: bool) -> Table:
    """Returns one row per question, with its replies. A table without replies is unchanged."""
    key = table.find_column(columns.REPLIES) or table.find_column(REPLY_KEYS)
    if key is None:
        return table
    cells = table.get_cells(key)
    # In a standard list column, a cell that is not a list is an error. Elsewhere it is a reply.
    if any(map(_is_list, cells)) and (
        key in columns.REPLIES or all(_is_list(cell) or is_empty_cell(cell) for cell in cells)
    ):
        return _set_column(table, "samples", cells, key)

    table = _assign_question_column(table)
    reasons = table.get_texts(_FINISH_REASON_KEYS)
    replies: list[Reply] = [
        LoggedReply(text, truncated=True) if reason in TRUNCATION_REASONS else text
        for text, reason in zip(table.get_texts((key,)), reasons, strict=True)
    ]
    groups = _group_rows(table)
    grouped = table.take_rows([rows[0] for rows in groups])
    for keys in columns.ANSWER, columns.QUESTION:
        if merged_key := table.find_column(keys):
            merged = _merge_cells(table, merged_key, groups)
            grouped = _set_column(grouped, merged_key, merged, merged_key)
    errors = table.get_cells("error")
    has_failed = [not r and not is_empty_cell(e) for r, e in zip(replies, errors, strict=True)]
    samples = [[replies[row] for row in rows if not has_failed[row]] for rows in groups]
    grouped = _set_column(grouped, "samples", samples, key).add_notes(
        f"`{table.get_header(key)}` was read as one reply per row: {len(table):,} replies to "
        f"{len(groups):,} questions. Rows with the same id, or without one the same text, are "
        "samples of one question."
    )
    if num_failed := sum(has_failed):
        grouped = grouped.add_notes(
            f"{num_failed:,} of the rows have an `error` and no reply, and are not counted."
        )
    return exclude_missing_replies(grouped, labelled)


def get_question_indices(table: Table) -> np.ndarray:
    """Returns [N] the row of the unlabeled `group_reply_rows(table)` that contains each reply."""
    indices = np.empty(len(table), int)
    for index, rows in enumerate(_group_rows(_assign_question_column(table))):
        indices[rows] = index
    return indices


def _assign_question_column(table: Table) -> Table:
    key = table.find_column(_PROMPT_KEYS)
    return _set_column(table, "question", table.columns[key], key) if key else table


def _is_list(cell: Any) -> bool:
    if isinstance(cell, str) and not cell.lstrip().startswith("["):
        return False
    return isinstance(parse_nested(cell), list | tuple)


def _set_column(table: Table, key: str, cells: Sequence[Any], source_key: str) -> Table:
    headers = table.headers | {key: table.get_header(source_key)}
    return copy.replace(table, columns=table.columns | {key: cells}, headers=headers)


def _group_rows(table: Table) -> list[list[int]]:
    """Returns the row indices of each question, in order of first occurrence."""
    ids, texts = table.get_texts(columns.ID), table.get_texts(columns.QUESTION)
    subjects = unify_subject_names(table.get_texts(columns.SUBJECT))
    options = table.get_lists(columns.OPTIONS) or [[]] * len(table)
    option_texts = table.convert_cells("options", options, lambda row: tuple(map(parse_text, row)))
    rows_by_question: dict[Any, list[int]] = {}
    for row, (subject, id_, text) in enumerate(zip(subjects, ids, texts, strict=True)):
        question = (subject, id_) if id_ else (subject, text, option_texts[row]) if text else row
        rows = rows_by_question.setdefault(question, [])
        if rows and any(option_texts[row]) and option_texts[row] != option_texts[rows[0]]:
            raise _make_conflict_error(table, "options", row, rows[0])
        rows.append(row)
    return list(rows_by_question.values())


def _merge_cells(table: Table, key: str, groups: list[list[int]]) -> list[str]:
    """Returns each group's value of the column `key`. Merged spreadsheet cells have it once."""
    texts, values = table.get_texts((key,)), []
    for rows in groups:
        first_row, *other_rows = [row for row in rows if texts[row]] or rows[:1]
        for row in other_rows:
            if texts[row].casefold() != texts[first_row].casefold():
                raise _make_conflict_error(
                    table, f"`{table.get_header(key)}` {reprlib.repr(texts[row])}", row, first_row
                )
        values.append(texts[first_row])
    return values


def _make_conflict_error(table: Table, description: str, row: int, first_row: int) -> InputError:
    return InputError(
        f"{table.format_location(row)}: the row has the same id or text as {table.location_unit} "
        f"{table.row_locations[first_row]}, so both are replies to one question, but it differs in "
        f"its {description}. Correct it, or give different questions different values of `id`."
    )
