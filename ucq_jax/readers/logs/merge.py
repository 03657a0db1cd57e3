"""Merges the logs of a model's tasks into one run, with a subject for each file."""

import collections
import copy
import itertools
import os
from pathlib import Path

from ucq_jax.errors import InputError
from ucq_jax.tables.table import Table, validate_row_count


def merge_task_logs(logs: list[Table]) -> list[Table]:
    """Returns one table per model. The logs of a model are in a directory with its name."""
    directories = [log.path.absolute().parent for log in logs]
    names = [directory.name for directory in directories]
    tasks = list(map(_get_task, logs))
    if len(set(zip(names, tasks, strict=True))) < len(set(zip(directories, tasks, strict=True))):
        root = os.path.commonpath(directories)  # Several models have equally named directories.
        names = [str(directory.relative_to(root)) for directory in directories]
    logs_by_model = collections.defaultdict(list)
    for name, log in zip(names, logs, strict=True):
        logs_by_model[name].append(log)
    return [_merge_model_logs(model, model_logs) for model, model_logs in logs_by_model.items()]


def concatenate_tables(tables: list[Table]) -> Table:
    """Returns the rows of all `tables`, each located in its own file, and their shared columns."""
    directory = Path(os.path.commonpath([table.path.absolute().parent for table in tables]))
    validate_row_count(directory, sum(map(len, tables)))
    keys = [key for key in tables[0].columns if all(key in table.columns for table in tables)]
    return copy.replace(
        tables[0],
        path=directory,
        columns={key: [cell for table in tables for cell in table.get_cells(key)] for key in keys},
        row_locations=[
            f"{location} of {table.path.name}"
            for table in tables
            for location in table.row_locations
        ],
        notes=tuple(dict.fromkeys(note for table in tables for note in table.notes)),
    )


def _get_task(log: Table) -> str:
    return log.columns["dataset"][0] or log.stem


def _merge_model_logs(model: str, logs: list[Table]) -> Table:
    log_by_task: dict[str, Table] = {}
    for log in logs:
        if (previous := log_by_task.setdefault(_get_task(log), log)) is not log:
            raise InputError(
                f"{previous.path} and {log.path.name} are both logs of the task {_get_task(log)}. "
                "Select one evaluation with a glob that contains its date."
            )
        if ("logits" in log.columns) != ("logits" in logs[0].columns):
            raise InputError(
                f"{logs[0].path} and {log.path.name} cannot be one run: one has log-likelihoods, "
                "and the other generated replies. Select one type of task with a glob."
            )
    # MMLU's logs have their own subjects, which are kept if they identify the files.
    logged_subjects = [set(log.get_texts(("subject",))) for log in logs]
    distinct_subjects = set().union(*logged_subjects) - {""}
    keep_subjects = len(distinct_subjects) == len(logs) and all(
        len(s) == 1 for s in logged_subjects
    )
    word_columns = zip(*(task.split("_") for task in log_by_task), strict=False)
    shared_words = itertools.takewhile(lambda words: len(set(words)) == 1, word_columns)
    dataset = "_".join(words[0] for words in shared_words)
    table = concatenate_tables(logs)
    subjects = [
        subject
        for task, log in log_by_task.items()
        for subject in (log.columns["subject"] if keep_subjects else [task] * len(log))
    ]
    names = {"model": [model] * len(table), "dataset": [dataset] * len(table), "subject": subjects}
    return table.assign_columns(names).add_notes(
        f"The logs in {table.path.name} ({len(logs):,}) were read as one run, with a subject each."
    )
