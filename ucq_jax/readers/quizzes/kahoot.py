"""Converts Kahoot's spreadsheet, and any other whose options are `Answer 1`, `Answer 2`, ..."""

import copy
import re

from ucq_jax.errors import InputError
from ucq_jax.tables import columns
from ucq_jax.tables.roles import has_role
from ucq_jax.tables.table import Table

# These identify the header row. Kahoot's other headers contain limits that vary by edition.
HEADERS = ("Correct answer(s) - choose at least one", "Correct answer(s)")

_OPTION_KEY = re.compile(r"answer(?:([0-9]{1,2})(?:max.*|optional)?|([a-z]))")
_QUESTION_KEY = re.compile(r"question(?:max.*)?")
_CORRECT_KEY = re.compile(r"correct(?:answers.*)?|rightanswer")
_SEVERAL_INDICES = re.compile(r"[1-9](?:\s*[,;.&]\s*[1-9])+")


def has_answer_options(table: Table) -> bool:
    """Returns whether the options of `table` are in columns such as `Answer 1` or `Answer A`."""
    return len(_map_option_keys(table)) > 1 and not has_role(table, "options")


def convert_table(table: Table) -> Table:
    """Returns `table` in the canonical schema, without the template's unfilled rows."""
    renames = _map_option_keys(table)
    question_keys = [key for key in table.columns if _QUESTION_KEY.fullmatch(key)]
    # Beside `Question Text`, a column such as `Question #` contains row numbers.
    if "questiontext" in table.columns:
        question_keys = ["questiontext"]
    answer_key = next(filter(_CORRECT_KEY.fullmatch, table.columns), None)
    renames |= dict.fromkeys(question_keys[:1], "question")
    if answer_key and not table.find_column(columns.ANSWER):
        renames[answer_key] = "answer"
    table = copy.replace(
        table,
        columns=table.columns | {new: table.columns[old] for old, new in renames.items()},
        headers=table.headers | {new: table.get_header(old) for old, new in renames.items()},
    )
    if answer_key and answer_key.startswith("correctanswers"):
        table = copy.replace(table, answer_format="index1")
        for row, answer in enumerate(table.get_texts(columns.ANSWER)):
            if _SEVERAL_INDICES.fullmatch(answer):
                raise InputError(
                    f"{table.format_location(row)}: several options are correct ({answer}). "
                    "Keep exactly one, or remove the question."
                )
    # An unfilled row of the template has only its number and its time limit.
    rows = zip(*(table.get_texts((key,)) for key in renames.values()), strict=True)
    filled_rows = [row for row, cells in enumerate(rows) if any(cells)]
    if not filled_rows:
        raise InputError(f"{table.path} has no filled row. Add one row per question.")
    return table.take_rows(filled_rows)


def _map_option_keys(table: Table) -> dict[str, str]:
    """Maps each option column to its canonical key. `Answers` is option S only after option R."""
    return {
        key: f"option{match[1] or match[2]}"
        for key in table.columns
        if (match := _OPTION_KEY.fullmatch(key))
        and (key != "answers" or "answerr" in table.columns)
    }
