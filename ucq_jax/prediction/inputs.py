"""Validates and normalizes the questions and evidence that are passed to a predictor."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ucq_jax.errors import InputError
from ucq_jax.limits import MAX_LETTERS
from ucq_jax.prompting.placeholders import bind_prompt_fields
from ucq_jax.readers.label_answers import resolve_label_answer
from ucq_jax.readers.questions import validate_question
from ucq_jax.records import LETTERS, UNLABELED, Evidence, InferenceConfig, Question
from ucq_jax.records.prediction import NOT_ASKED
from ucq_jax.records.subjects import normalize_subject

type QuestionInput = Question | str | Iterable[Question | str]

_EMPTY_INPUT_MESSAGE = "The input is empty. Pass at least one question with its correct answer."


class QuestionBatch(NamedTuple):
    """New questions, one for each input row.

    Attributes:
        questions: Validated questions, with a placeholder for each row that cannot be asked.
        error_messages: Why each row cannot be asked, or "".
    """

    questions: tuple[Question, ...]
    error_messages: tuple[str, ...]


def validate_questions(
    inputs: QuestionInput, config: InferenceConfig, require_answers: bool = False
) -> tuple[Question, ...]:
    """Returns `inputs` as questions with tuples of options and integer answers.

    With `config.labels`, an item may be a string, and an answer may be the name of a label.
    """
    questions = []
    for location, question in _enumerate_questions(inputs, config):
        questions.append(_normalize_question(question, config.labels, location))
        if require_answers and question.answer is None:
            raise _make_missing_answer_error(len(questions))
    if require_answers and not questions:
        raise InputError(_EMPTY_INPUT_MESSAGE)
    return tuple(questions)


def build_question_batch(
    inputs: QuestionInput, config: InferenceConfig, subjects: Sequence[str] | None
) -> QuestionBatch:
    """Like `validate_questions`, but a list keeps the rows whose content cannot be asked.

    Args:
        subjects: The spelling of each subject in calibration, which the prompts must use.
    """
    questions, error_messages = [], []
    for location, question in _enumerate_questions(inputs, config):
        try:
            questions.append(_normalize_question(question, config.labels, location))
            error_messages.append("")
        except InputError:
            error_message = _describe_content_error(question, config.labels)
            if not error_message or isinstance(inputs, Question | str):
                raise
            questions.append(_make_placeholder(question, config.labels))
            error_messages.append(error_message)
    names = resolve_subject_names(subjects, [question.subject for question in questions])
    return QuestionBatch(replace_subjects(questions, names), tuple(error_messages))


def validate_answers(evidence: Evidence) -> None:
    """Raises `InputError` if `evidence` is empty or a row lacks its correct option."""
    if not len(evidence):
        raise InputError(_EMPTY_INPUT_MESSAGE)
    if (is_unlabeled := evidence.answers == UNLABELED).any():
        raise _make_missing_answer_error(is_unlabeled.argmax() + 1)


def replace_subjects(questions: Iterable[Question], names: Iterable[str]) -> tuple[Question, ...]:
    """Returns `questions`, each with the corresponding subject of `names`."""
    return tuple(
        question if question.subject == name else copy.replace(question, subject=name)
        for question, name in zip(questions, names, strict=True)
    )


def resolve_subject_names(
    calibration_names: Sequence[str] | None, subjects: Sequence[str]
) -> list[str]:
    """Maps each subject to its spelling in `calibration_names`, or else to its normalized form.

    A batch's most common spelling would make a question's set depend on the other rows.
    """
    if calibration_names is None:
        return list(subjects)
    names_by_key = {normalize_subject(name): name for name in calibration_names}
    keys = {name: normalize_subject(name) for name in set(subjects)}
    return [names_by_key.get(keys[name], keys[name]) for name in subjects]


def _enumerate_questions(
    inputs: QuestionInput, config: InferenceConfig
) -> Iterator[tuple[str, Question]]:
    """Yields the location of each item for error messages, and its question with bound fields."""
    items = [inputs] if isinstance(inputs, Question | str) else inputs
    # Iterating over a dict or a table yields its keys, which would be classified as texts.
    if isinstance(items, Mapping) or hasattr(items, "columns") or not isinstance(items, Iterable):
        raise InputError(
            f"Expected a list of questions or an Evidence, but got a {type(inputs).__name__}. "
            "Use `predict_table` for a table, `read_questions` for a file, or `make_evidence` for "
            "columns of scores."
        )
    for number, item in enumerate(items, 1):
        location = f"Question {number}"
        question = Question(item) if config.labels and isinstance(item, str) else item
        if not isinstance(question, Question):
            raise InputError(
                f"{location} is a {type(item).__name__}, not a Question. "
                "A string is accepted only if `labels` is set."
            )
        yield location, bind_prompt_fields(question, config.prompt_fields, location)


def _normalize_question(question: Question, labels: tuple[str, ...], location: str) -> Question:
    # `read_questions` sets the options, and its integer answers are always indices.
    has_options = hasattr(question.options, "__len__") and len(question.options) > 0
    if labels and (isinstance(question.answer, str) or not has_options):
        label_index = resolve_label_answer(question.answer, labels, location)
        question = copy.replace(question, answer=label_index)
    validate_question(question, location, labels)
    # Few-shot examples are stored as JSON, which cannot serialize NumPy integers.
    answer = None if question.answer is None else int(question.answer)
    return copy.replace(question, options=labels or tuple(question.options), answer=answer)


def _describe_content_error(question: Question, labels: tuple[str, ...]) -> str:
    """Returns why the text or options cannot be asked, or "" for an error of the calling code."""
    options = question.options
    if isinstance(options, str | dict | set) or not hasattr(options, "__len__"):
        return ""
    texts = question.text, question.id, question.subject, *options
    if not all(isinstance(text, str) for text in texts):
        return ""
    if labels and tuple(options) not in ((), labels):
        return ""
    try:
        validate_question(copy.replace(question, answer=None), NOT_ASKED, labels)
    except InputError as error:
        return str(error)
    return ""


def _make_placeholder(question: Question, labels: tuple[str, ...]) -> Question:
    """Returns a question without content, with the id and the number of options of `question`."""
    num_options = min(max(len(question.options), 2), MAX_LETTERS)
    return Question(
        options=labels or tuple(LETTERS[:num_options]),
        id=question.id,
        fields=frozendict.fromkeys(question.fields, ""),
    )


def _make_missing_answer_error(question_number: int) -> InputError:
    return InputError(
        f"Question {question_number} has no answer. Calibration and evaluation require `answer` "
        "for every question."
    )
