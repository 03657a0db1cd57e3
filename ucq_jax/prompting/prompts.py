"""Renders a question and its few-shot examples as a prompt."""

import re
from collections.abc import Sequence

from ucq_jax.errors import InputError
from ucq_jax.prompting.placeholders import BUILTIN_PLACEHOLDERS, format_placeholders
from ucq_jax.records import LETTERS, InferenceConfig, Question
from ucq_jax.records.subjects import normalize_subject

# It has no subject field, so the prompt is the same whether or not the file has that column.
DEFAULT_PROMPT = (
    "The following is a multiple-choice question. "
    "Reply with only the letter of the correct option.\n\n"
    "Question: {question}\n{options}\nAnswer:"
)
# The prompt that lm-evaluation-harness uses for ARC.
TEXT_PROMPT = "Question: {question}\nAnswer:"
# The labels come first, so that all prompts share them as a prefix.
LABEL_PROMPT = (
    "Classify the text. Reply with only one of these labels:\n\n{options}\n\n"
    "Text: {question}\nLabel:"
)
_FIELD_PATTERN = re.compile(r"\{([^{}]+)\}")


def get_default_prompt(labels: Sequence[str], scoring: str) -> str:
    """Returns the default template for the reply format: a label, option text or a letter."""
    if labels:
        return LABEL_PROMPT
    return TEXT_PROMPT if scoring == "text" else DEFAULT_PROMPT


def validate_prompt(
    template: str, requires_options: bool = True, prompt_fields: Sequence[str] = ()
) -> None:
    """Raises `InputError` if a stored `template` lacks a placeholder that rendering requires."""
    for names in [prompt_fields or ["question"], *([["options"]] if requires_options else [])]:
        if not any(f"{{{name}}}" in template for name in names):
            raise InputError(f"The prompt must contain {format_placeholders(names)}.")


def render_prompt(question: Question, inference_config: InferenceConfig) -> str:
    """Returns the prompt for one question.

    The template's lines before the first per-question field form a header, which appears once. The
    body is repeated for each few-shot example, followed by its answer, and then for `question`.
    """
    # A trailing space would merge with the reply's first token.
    template = inference_config.prompt.rstrip()
    per_question_names = ["question", *inference_config.prompt_fields]
    per_question_names += [] if inference_config.labels else ["options"]
    first_field_offset = min(
        offset for name in per_question_names if (offset := template.find(f"{{{name}}}")) >= 0
    )
    body_offset = template.rfind("\n", 0, first_field_offset) + 1
    header, body = template[:body_offset], template[body_offset:]
    uses_option_text = inference_config.labels or inference_config.scoring == "text"
    examples = select_examples(question.subject, inference_config.examples, inference_config.shots)
    parts = [_fill_template(header, question, inference_config)]
    for example in examples:
        if example.answer is not None:
            answer = (example.options if uses_option_text else LETTERS)[example.answer]
            parts.append(f"{_fill_template(body, example, inference_config)} {answer}\n\n")
    return "".join(parts) + _fill_template(body, question, inference_config)


def select_examples(subject: str, examples: Sequence[Question], shots: int) -> Sequence[Question]:
    """Returns the first `shots` examples of `subject`, or of all subjects if it has fewer."""
    subject_key = normalize_subject(subject)
    matching_subjects = {
        name for name in {e.subject for e in examples} if normalize_subject(name) == subject_key
    }
    subject_examples = [example for example in examples if example.subject in matching_subjects]
    return (subject_examples if len(subject_examples) >= shots else examples)[:shots]


def _fill_template(template: str, question: Question, inference_config: InferenceConfig) -> str:
    def get_field_value(field: re.Match[str]) -> str:
        if field[1] in inference_config.prompt_fields:
            return question.fields[field[1]]
        if field[1] not in BUILTIN_PLACEHOLDERS:
            return field[0]
        if field[1] == "question":
            return question.text
        if field[1] == "subject":
            return question.subject.replace("_", " ") or "general knowledge"
        if inference_config.labels:
            return "\n".join(question.options)
        return "\n".join(f"{LETTERS[i]}. {text}" for i, text in enumerate(question.options))

    # Unlike str.format, this leaves literal braces unchanged and allows no attribute lookups.
    return _FIELD_PATTERN.sub(get_field_value, template)
