"""Detects the file layouts of published benchmarks and converts them to the canonical schema.

To add a benchmark, add an entry to `LAYOUTS`, as described in docs/benchmarks.md.
"""

import copy
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from ucq_jax.errors import InputError
from ucq_jax.readers.benchmarks import rewrites
from ucq_jax.readers.quizzes import kahoot
from ucq_jax.tables import columns
from ucq_jax.tables.cells import parse_nested
from ucq_jax.tables.roles import ColumnRoles, apply_column_roles, has_role
from ucq_jax.tables.table import Table

type TablePredicate = Callable[[Table], bool]


class NoQuestionsError(InputError):
    """No row of a benchmark file is a multiple-choice question with one correct option."""


class Layout(NamedTuple):
    """The differences between a benchmark's files and the canonical schema.

    Attributes:
        name: The benchmark's name, or "" if several benchmarks share the layout.
        matches: Returns whether a table has this layout.
        integer_answer_format: The answer format of integer answers.
        roles: Maps roles to headers, as `--columns` does. Missing columns are ignored.
        rewrite: Converts a row to canonical columns, or returns None to skip it.
        shuffle: Whether to shuffle the options, because the correct one is always first.
        subject_from_path: Whether each file is one task, whose name is its questions' subject.
        convert: Converts the whole table, if the layout's headers vary.
    """

    name: str
    matches: TablePredicate
    integer_answer_format: str = ""
    roles: ColumnRoles = frozendict()
    rewrite: Callable[[rewrites.Row], rewrites.Row | None] | None = None
    shuffle: bool = False
    subject_from_path: bool = False
    convert: Callable[[Table], Table] | None = None


def has(*keys: str, unless: str = "") -> TablePredicate:
    """Returns a predicate for tables that have all the columns `keys`.

    Args:
        keys: Column keys, as returned by `normalize_header`.
        unless: A role that the layout assigns. A table that already has it is not a benchmark
            file, and does not match.
    """
    return lambda table: (
        table.columns.keys() >= set(keys) and not (unless and has_role(table, unless))
    )


def _match_exact_columns(*keys: str) -> TablePredicate:
    return lambda table: table.columns.keys() == set(keys)


def _match_leading_columns(*keys: str) -> TablePredicate:
    return lambda table: tuple(table.columns)[: len(keys)] == keys


def _match_nested_field(key: str, field: str) -> TablePredicate:
    def has_field(table: Table) -> bool:
        cell = _parse_first_cell(table, key) if key in table.columns else None
        return isinstance(cell, dict) and field in cell

    return has_field


def _parse_first_cell(table: Table, key: str) -> Any:
    return parse_nested(table.take_rows([0]).get_cells(key)[0])


def _has_distractor_columns(table: Table) -> bool:
    has_distractors = any(map(rewrites.DISTRACTOR_KEY_PATTERN.fullmatch, table.columns))
    return has_distractors and has("correctanswer", unless="options")(table)


def _is_agieval(table: Table) -> bool:
    """Also requires `other` or options prefixed by letters, as the main columns are generic."""
    if not has("passage", "question", "options", "label")(table):
        return False
    options = _parse_first_cell(table, "options")
    has_prefix = isinstance(options, list) and any(str(o).startswith("(A)") for o in options[:1])
    return has_prefix or "other" in table.columns


# The first matching layout is used.
LAYOUTS = [
    Layout("mmlu", lambda table: table.headerless and len(table.columns) == 6),
    Layout("mmlu", _match_exact_columns("question", "subject", "choices", "answer"), "index0"),
    Layout("mmlu_pro", has("questionid", "options", "answerindex", "category"), "index0"),
    Layout("medqa", has("sent1", "ending0"), "index0"),
    Layout("medqa", has("answeridx", "metainfo")),
    # MedMCQA's two editions have different index bases, and differ only in column order.
    Layout("medmcqa", _match_leading_columns("question", "exp", "cop"), "index1"),
    Layout(
        "medmcqa",
        _match_leading_columns("id", "question", "opa", "opb", "opc", "opd", "cop"),
        "index0",
    ),
    Layout("medmcqa", has("opa")),
    # ARC, OpenBookQA and CommonsenseQA: the Hub's layout, the original layout and ARC's CSV.
    Layout("", _match_nested_field("choices", "label"), rewrite=rewrites.rewrite_keyed_choices),
    Layout("", _match_nested_field("question", "stem"), rewrite=rewrites.rewrite_keyed_choices),
    Layout("", has("examname", "answerkey", "question"), rewrite=rewrites.rewrite_arc_csv),
    Layout("hellaswag", has("ctx", "endings"), "index0", {"id": "ind"}, rewrites.rewrite_hellaswag),
    Layout(
        "winogrande",
        has("sentence", "option1", "option2", unless="question"),
        integer_answer_format="index1",
        roles={"question": "sentence", "id": "qID"},
    ),
    Layout(
        "truthfulqa",
        has("mc1targets", unless="options"),
        rewrite=rewrites.rewrite_truthfulqa,
        shuffle=True,
    ),
    Layout(
        "truthfulqa",
        has("bestanswer", "incorrectanswers", unless="options"),
        rewrite=rewrites.rewrite_truthfulqa_csv,
        shuffle=True,
    ),
    Layout(
        "",  # GPQA and other files with the same columns.
        _has_distractor_columns,
        roles={"id": "Record ID", "subject": "High-level domain"},
        rewrite=rewrites.rewrite_distractor_columns,
        shuffle=True,
    ),
    Layout(
        "bbh",
        has("input", "target", unless="options"),
        rewrite=rewrites.rewrite_bbh,
        subject_from_path=True,
    ),
    Layout("agieval", _is_agieval, rewrite=rewrites.rewrite_agieval, subject_from_path=True),
    Layout(
        "agieval",
        has("query", "choices", "gold", unless="question"),
        "index0",
        rewrite=rewrites.rewrite_agieval_hub,
    ),
    Layout(
        "global_mmlu",
        has("sampleid", "optiona", "culturalsensitivitylabel"),
        roles={"id": "sample_id"},
        rewrite=rewrites.rewrite_global_mmlu,
    ),
    Layout(
        "supergpqa",
        has("uuid", "options", "answerletter"),
        roles={"id": "uuid", "answer": "answer_letter", "subject": "discipline"},
        rewrite=rewrites.rewrite_supergpqa,
    ),
    # Quiz spreadsheets.
    Layout("", kahoot.has_answer_options, convert=kahoot.convert_table),
    Layout("", has("correct", unless="answer"), roles={"answer": "correct"}),
    Layout("", has("rightanswer", unless="answer"), roles={"answer": "right answer"}),
]
CANONICAL_LAYOUT = Layout("", has())


def detect_layout(table: Table) -> tuple[Table, Layout]:
    """Returns `table` with `benchmark` and `integer_answer_format` set, and its layout."""
    layout = next((layout for layout in LAYOUTS if layout.matches(table)), CANONICAL_LAYOUT)
    table = copy.replace(
        table, benchmark=layout.name, integer_answer_format=layout.integer_answer_format
    )
    return table, layout


def apply_layout(
    table: Table, layout: Layout, reserved_headers: Collection[str], keep_invalid: bool
) -> Table:
    """Converts `table` from `layout` to the canonical schema, with a note on any skipped rows.

    Args:
        reserved_headers: The columns that the user assigns to roles, which the layout must not.
        keep_invalid: Whether a skipped row stays in the table, without options or an answer.
    """
    if layout.convert:
        table = layout.convert(table)
    free_keys = table.columns.keys() - map(columns.normalize_header, reserved_headers)
    available_roles = {
        role: spec
        for role, spec in layout.roles.items()
        if all(columns.normalize_header(header) in free_keys for header in spec.split("+"))
    }
    table = apply_column_roles(table, available_roles)
    if layout.rewrite is None:
        return table
    rewrite = layout.rewrite

    def rewrite_row(cells: tuple[Any, ...]) -> rewrites.Row | None:
        try:
            return rewrite(dict(zip(table.columns, cells, strict=True)))
        except (LookupError, TypeError) as error:
            raise ValueError(
                f"a field that the {layout.name or 'detected'} layout requires is missing or has "
                f"the wrong type ({error!r:.80}). Correct the row."
            ) from None

    input_rows = zip(*map(table.get_cells, table.columns), strict=True)
    rows = table.convert_cells("the row", input_rows, rewrite_row)
    valid_rows = {i: row for i, row in enumerate(rows) if row is not None}
    if not valid_rows:
        raise NoQuestionsError(
            f"{table.path} has no question with lettered options and exactly one correct answer. "
            "If all its questions share the same possible answers, pass those to --labels."
        )
    if skipped := [table.row_locations[i] for i, row in enumerate(rows) if row is None]:
        locations = ", ".join(map(str, skipped[:5]))
        table = table.add_notes(
            f"Skipped {len(skipped):,} of the questions ({table.location_unit} {locations}) in "
            f"{table.path.name} because of incomplete options or no single correct answer."
        )
    keys = valid_rows[min(valid_rows)]
    new_columns = {key: [row[key] if row else None for row in rows] for key in keys}
    table = table.assign_columns(new_columns)
    if not skipped:
        return table
    if not keep_invalid:
        return table.take_rows(list(valid_rows))
    all_options = new_columns.get("options") or table.get_lists(columns.OPTIONS) or []
    pairs = zip(rows, all_options, strict=True)
    options = [[] if row is None else row_options for row, row_options in pairs]
    return table.assign_columns({"options": options})
