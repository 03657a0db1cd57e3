"""Handles questions whose requests all failed. A server's error is not evidence."""

from ucq_jax.errors import InputError
from ucq_jax.tables.table import Table

ERROR_KEY = "_error"  # The column of `Evidence.error_messages`. No header has this key.


def exclude_missing_replies(table: Table, labelled: bool) -> Table:
    """Drops the rows without `samples` if `labelled`, and otherwise marks them for abstention."""
    replies = table.columns["samples"]
    missing = [str(table.row_locations[row]) for row in range(len(table)) if not replies[row]]
    if not missing:
        return table
    if len(missing) == len(table):
        raise InputError(f"{table.path} has no successful reply. Rerun the evaluation.")
    table = table.add_notes(
        f"{len(missing):,} of the {len(table):,} questions in {table.path.name} have no reply "
        f"({table.location_unit} {', '.join(missing[:5])})"
        f"{', and were dropped' if labelled else ''}."
    )
    if labelled:
        return table.take_rows([row for row, row_replies in enumerate(replies) if row_replies])
    errors = ["" if row else "The imported file has no reply to this question." for row in replies]
    return table.assign_columns({ERROR_KEY: errors})
