"""Reads the columns that a custom prompt uses as placeholders."""

import difflib
from collections.abc import Sequence

from ucq_jax.errors import InputError
from ucq_jax.prompting.placeholders import BUILTIN_PLACEHOLDERS
from ucq_jax.tables.columns import ANSWER, normalize_header
from ucq_jax.tables.roles import apply_column_roles
from ucq_jax.tables.table import Table


def read_fields(table: Table, names: Sequence[str]) -> list[frozendict[str, str]]:
    """Returns, for each row, the text of each column in `names`."""
    texts_by_name = {name: table.get_texts((_find_field_column(table, name),)) for name in names}
    if not texts_by_name:
        return [frozendict()] * len(table)
    rows = zip(*texts_by_name.values(), strict=True)
    return [frozendict(zip(texts_by_name, row, strict=True)) for row in rows]


def exclude_answer_fields(table: Table, names: Sequence[str], labelled: bool) -> Table:
    """Ensures that no field in `names` is the answer column of the canonical `table`."""
    header = table.get_header(table.find_column(ANSWER) or "")
    for name in names:
        if normalize_header(name) != normalize_header(header):
            continue
        if not labelled:  # New questions have no answers, so the column is only a field.
            return apply_column_roles(table, {"answer": ""})
        raise InputError(
            f"--prompt shows {{{name}}}, but `{header}` is the column of correct answers in "
            f"{table.path}. Remove the placeholder, or select the correct answers with "
            "--columns=answer=HEADER."
        )
    return table


def _find_field_column(table: Table, name: str) -> str:
    if (key := normalize_header(name)) in table.columns:
        return key
    headers = ("_".join(table.get_header(key).split()) for key in table.columns if key)
    placeholders = list(dict.fromkeys((*BUILTIN_PLACEHOLDERS, *headers)))
    closest = difflib.get_close_matches(name, placeholders, 1)
    hint = f" (the closest is {{{closest[0]}}})" if closest else ""
    listing = ", ".join(f"{{{placeholder:.30}}}" for placeholder in placeholders[:20])
    raise InputError(
        f"--prompt has the placeholder {{{name}}}, but {table.path} has no such column{hint}. "
        f"Use one of {listing}, or write {{{{{name}}}}} for literal braces."
    )
