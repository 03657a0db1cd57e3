"""Reads and validates multiple-choice questions."""

import copy
import dataclasses
import logging
import numbers
import re
import reprlib
from collections.abc import Sequence
from pathlib import Path

from ucq_jax.errors import InputError
from ucq_jax.limits import MAX_LETTERS, MAX_QUESTION_CHARACTERS
from ucq_jax.prompting.labels import validate_labels
from ucq_jax.readers.answers import read_answers
from ucq_jax.readers.benchmarks.layouts import CANONICAL_LAYOUT, Layout, apply_layout, detect_layout
from ucq_jax.readers.classification import apply_classification_roles, apply_user_roles
from ucq_jax.readers.fields import exclude_answer_fields, read_fields
from ucq_jax.readers.options import read_options, validate_options, validate_options_match_labels
from ucq_jax.readers.quizzes import aiken, kahoot
from ucq_jax.records import UNLABELED, Dataset, Question, count_prior_duplicates, hash_json
from ucq_jax.records.subjects import unify_subject_names
from ucq_jax.tables.cells import SURROGATE_PATTERN
from ucq_jax.tables.columns import CLASS, ID, PASSAGE, QUESTION, SUBJECT, TEXT, normalize_header
from ucq_jax.tables.read import get_file_format, read_table, read_text, translate_read_errors
from ucq_jax.tables.roles import ColumnRoles, get_role_headers, make_missing_column_error
from ucq_jax.tables.table import Table

_LOG = logging.getLogger(__name__)


def read_questions(
    path: str | Path,
    *,
    answer_format: str = "auto",
    labelled: bool = True,
    labels: Sequence[str] = (),
    columns: ColumnRoles | None = None,
    seed: int = 0,
    fields: Sequence[str] = (),
) -> list[Question]:
    """Returns the questions in a file, in file order, and logs notes on how it was read.

    Args:
        path: CSV, TSV, Excel, JSON, JSON Lines, Parquet or Aiken, as described in docs/data.md.
        answer_format: One of `answers.ANSWER_FORMATS`.
        labelled: Whether every question must have an answer. If False, invalid questions, such as
            empty ones, are returned too, so that a predictor abstains on them.
        labels: The options of every question, so that a row needs only its text and its answer.
        columns: Maps roles to the file's headers, such as {"question": "ctx", "options": "a+b+c"}.
        seed: The seed for shuffling the options, if the layout always lists the correct one first.
        fields: The columns that a custom prompt uses as placeholders, for `Question.fields`.
    """
    field_names = (fields,) if isinstance(fields, str) else tuple(fields)
    reader = QuestionReader(
        answer_format, labelled, parse_labels(labels), columns, seed, field_names, not labelled
    )
    dataset = reader.read(path)
    for note in dataset.notes:
        _LOG.warning("%s", note)
    return list(dataset.questions)


@dataclasses.dataclass(frozen=True)
class QuestionReader:
    """Stores the arguments of `read_questions`, to read several files with the same settings.

    Attributes:
        fields: The prompt's placeholders. If nonempty and without "question", the question column
            is optional.
        keep_invalid: Whether to return the questions that `validate_question` rejects.
    """

    answer_format: str = "auto"
    labelled: bool = True
    labels: tuple[str, ...] = ()
    columns: ColumnRoles | None = None
    seed: int = 0
    fields: tuple[str, ...] = ()
    keep_invalid: bool = False

    def read(self, path: str | Path) -> Dataset:
        """Returns the questions in `path` as a dataset, named after its benchmark if detected."""
        return self.convert_table(self.read_file(path))

    def read_file(self, path: str | Path) -> Table:
        """Returns the table in `path`, before any layout or role is applied."""
        path = Path(path).expanduser()
        if get_file_format(path) == ".txt":
            with translate_read_errors(path):
                text = read_text(path)
            if aiken.is_aiken(text):
                return aiken.parse_aiken(path, text)
        headers = [*get_expected_headers(self.columns, self.labels), *self.fields, *kahoot.HEADERS]
        return read_table(path, headers)

    def convert_table(self, source: Table) -> Dataset:
        """Returns the questions in `source`, which has the headers of a file of questions."""
        table, layout = self.convert_to_canonical(source)
        field_names = [name for name in self.fields if name != "question"]
        fields = read_fields(_select_same_rows(source, table), field_names)
        table = exclude_answer_fields(table, field_names, self.labelled)
        required_roles = ["question"] if not field_names or "question" in self.fields else []
        has_question = not required_roles or table.find_column(QUESTION)
        if not self.labels:
            required_roles.append("options")
        if self.labelled:
            required_roles.append("answer")
        if not has_question:
            raise make_missing_column_error(table, "a `question` column", *required_roles)
        options = read_options(table, self.labels, validate=not self.keep_invalid)
        if options is None:
            requirement = "an `options` column, columns `A`, `B`, ..., or --labels"
            raise make_missing_column_error(table, requirement, *required_roles)
        answer_indices, answer_notes = read_answers(
            table, options, self.answer_format, self.labelled, self.labels
        )
        answers = [None if index == UNLABELED else index for index in answer_indices.tolist()]
        texts, passage_notes = _read_question_texts(table, field_names)
        subjects, subject_notes = _read_subjects(table, layout)
        ids = table.get_texts(ID)
        questions = list(map(Question, texts, options, answers, ids, subjects, fields, strict=True))
        for row, question in enumerate(() if self.keep_invalid else questions):
            validate_question(question, table.format_location(row), self.labels)

        notes = [*table.notes, *answer_notes, *passage_notes, *subject_notes]
        if layout.shuffle:
            questions = [_shuffle_options(question, self.seed) for question in questions]
            notes.append(
                f"{table.path.name} always lists the correct option at the same index, so each "
                f"question's options were shuffled (seed {self.seed})."
            )
        return Dataset(table.benchmark, tuple(questions), notes=tuple(notes))

    def convert_to_canonical(self, table: Table) -> tuple[Table, Layout]:
        """Returns `table` in the canonical schema, and its layout."""
        roles = self.columns or {}
        if self.labels:
            table = apply_user_roles(table, roles, self.labelled)
            table = apply_classification_roles(table, roles, self.labels, self.labelled)
            return table, CANONICAL_LAYOUT
        table, layout = detect_layout(table)
        if "options" in roles:
            # An explicit `options` role overrides the layout. If the answer column is one of the
            # option columns, the correct option has a fixed index and must be shuffled.
            shuffle = roles.get("answer") in roles["options"].split("+")
            layout = CANONICAL_LAYOUT._replace(shuffle=shuffle)
        table = apply_layout(table, layout, get_role_headers(roles), self.keep_invalid)
        return apply_user_roles(table, roles, self.labelled), layout


def _select_same_rows(source: Table, converted: Table) -> Table:
    """Returns the rows of `source` that its layout did not skip in `converted`."""
    if len(source) == len(converted):
        return source
    locations = set(converted.row_locations)
    return source.take_rows([i for i, name in enumerate(source.row_locations) if name in locations])


def parse_labels(labels: Sequence[str]) -> tuple[str, ...]:
    """Returns `labels` as a validated tuple, which may be empty."""
    if isinstance(labels, str):
        raise InputError(
            f"labels={reprlib.repr(labels)} is a string. Pass a list of names, such as "
            '["spam", "ham"].'
        )
    return validate_labels(labels) if len(labels) else ()


def get_expected_headers(roles: ColumnRoles | None, labels: Sequence[str]) -> list[str]:
    """Returns the headers that identify the header row, in addition to the standard ones."""
    return [*get_role_headers(roles), *((*TEXT, *CLASS) if labels else ())]


def validate_question(question: Question, location: str, labels: Sequence[str] = ()) -> None:
    """Raises InputError if `question` has an invalid type, value or size.

    Args:
        question: The question to validate.
        location: The prefix of the error message, such as "q.csv, line 7".
        labels: If nonempty, `question.options` must be empty or match these labels in order.
    """
    options, answer = question.options, question.answer
    if isinstance(options, str | dict | set) or not hasattr(options, "__len__"):
        raise InputError(
            f"{location}: options must be a list of texts, but is {reprlib.repr(options)}. "
            'Pass a list such as ["x", "y"].'
        )
    option_texts = () if options is labels else options
    field_texts = tuple(question.fields.values())
    texts = (question.text, question.id, question.subject, *option_texts, *field_texts)
    for text in texts:
        if not isinstance(text, str):
            raise InputError(
                f"{location}: the text, options, id, subject and fields must be strings, but "
                f"{reprlib.repr(text)} has type {type(text).__name__}. Convert it to a string."
            )
    if surrogate := SURROGATE_PATTERN.search("".join(texts)):
        raise InputError(
            f"{location}: the question contains the unpaired Unicode surrogate {surrogate[0]!r}. "
            "Remove it."
        )
    if not (question.text.strip() or any(map(str.strip, field_texts))):
        raise InputError(f"{location}: the question is empty. Add its text, or remove it.")
    try:
        if labels:
            validate_options_match_labels(option_texts, labels)
        else:
            validate_options(options, MAX_LETTERS)
    except InputError as error:
        raise InputError(f"{location}: {error}") from None
    num_options = len(labels) or len(options)
    is_integer = isinstance(answer, numbers.Integral) and not isinstance(answer, bool)
    if answer is not None and not (is_integer and 0 <= answer < num_options):
        raise InputError(
            f"{location}: the answer {answer!r} is not an option index. "
            f"Use an integer from 0 to {num_options - 1}."
        )
    num_characters = max(len(question.text), sum(map(len, field_texts)))
    num_characters += sum(map(len, option_texts))
    if num_characters > MAX_QUESTION_CHARACTERS:
        raise InputError(
            f"{location}: the question and its options have length {num_characters:,}, which "
            f"exceeds the limit of {MAX_QUESTION_CHARACTERS:,} characters. Shorten them."
        )


def _read_question_texts(table: Table, field_names: list[str]) -> tuple[list[str], list[str]]:
    """Returns each row's question, preceded by its passage if it has one, and notes."""
    questions = table.get_texts(QUESTION)
    header = table.get_header(table.find_column(PASSAGE) or "")
    if normalize_header(header) in map(normalize_header, field_names):  # The prompt positions it.
        return questions, []
    try:
        passages = table.get_texts(PASSAGE)
    except InputError as error:
        raise InputError(f"{error} To ignore this column, set --columns=passage=") from None
    if not any(passages):
        return questions, []
    texts = [
        f"{passage}\n\n{question}".strip() if question and passage != question else question
        for passage, question in zip(passages, questions, strict=True)
    ]
    return texts, [f"The column `{header}` was prepended to each question."]


def _read_subjects(table: Table, layout: Layout) -> tuple[list[str], list[str]]:
    """Returns each row's subject, which some benchmarks encode in the path, and notes."""
    subjects = unify_subject_names(table.get_texts(SUBJECT))
    if table.headerless:
        if match := re.fullmatch(r"(.+)_(test|val|dev)", table.stem):
            return [match[1]] * len(table), []
        return subjects, [
            f"{table.path.name} has no header, so it was read as {table.format_headers()}."
        ]
    if layout.subject_from_path and not any(subjects):
        is_split = re.fullmatch(r"(test|validation|dev|train)(-\d+-of-.*)?", table.stem)
        return [table.path.absolute().parent.name if is_split else table.stem] * len(table), []
    return subjects, []


def _shuffle_options(question: Question, seed: int) -> Question:
    """Sorts the options by a hash of their texts, so that the order does not reveal the answer."""
    options = question.options
    pairs = zip(options, count_prior_duplicates(options), strict=True)
    hashes = [hash_json([seed, question.text, *pair]) for pair in pairs]
    order = sorted(range(len(options)), key=hashes.__getitem__)
    answer = None if question.answer is None else order.index(question.answer)
    return copy.replace(question, options=tuple(options[i] for i in order), answer=answer)
