"""Joins the batch output of OpenAI or Anthropic to a table of questions, on `custom_id`."""

import collections
import copy
import re
import reprlib
from typing import Any, NamedTuple

from ucq_jax.errors import InputError
from ucq_jax.readers.votes import TRUNCATION_REASONS, LoggedReply
from ucq_jax.tables import columns
from ucq_jax.tables.cells import parse_number, parse_text
from ucq_jax.tables.roles import apply_column_roles, make_missing_column_error
from ucq_jax.tables.table import Table

# A `custom_id` is unique, so several requests for a question append a sample number to its id.
_SAMPLE_ID = re.compile(r"(.+?)[-_:#/.](?:(?:sample|rep|run|s)[-_]?)?\d+")
_OUTPUT_ROLES = ("logits", "probabilities", "counts", "samples", "model")


class _Result(NamedTuple):
    """The result of one request. A failed request has no model and no replies."""

    model: str = ""
    replies: tuple[LoggedReply, ...] = ()


def is_batch_output(table: Table) -> bool:
    """Returns whether `table` has the fields of batch output, or of OpenAI's error file."""
    cells = (cell for key in ("response", "result", "error") for cell in table.get_cells(key))
    return "customid" in table.columns and any(isinstance(cell, dict) for cell in cells)


def parse_results(output: Table) -> Table:
    """Returns a table with the `id` and the parsed `result` of each request in `output`."""
    key = "result" if "result" in output.columns else "response"
    parse = _parse_anthropic_result if key == "result" else _parse_openai_response

    def parse_cell(cell: Any) -> _Result:
        try:
            return parse(cell) if cell else _Result()
        except (AttributeError, LookupError, TypeError) as error:
            raise ValueError(
                f"a field is missing or has the wrong type ({error!r:.80}). Download the output of "
                "a batch of chat requests again."
            ) from None

    results = output.convert_cells(key, output.get_cells(key), parse_cell)
    return copy.replace(output, columns={"id": output.get_texts(("customid",)), "result": results})


def join_questions(results: Table, questions: Table) -> Table:
    """Returns `questions` with the replies in `results` as their `samples`."""
    row_by_id = _index_questions(questions)
    replies: list[list[LoggedReply]] = [[] for _ in range(len(questions))]
    model_counts: collections.Counter[str] = collections.Counter()
    pairs = zip(results.columns["id"], results.columns["result"], strict=True)
    for index, (custom_id, result) in enumerate(pairs):
        match = None if custom_id in row_by_id else _SAMPLE_ID.fullmatch(custom_id)
        if (row := row_by_id.get(match[1] if match else custom_id)) is None:
            raise InputError(
                f"{results.format_location(index)}: custom_id={reprlib.repr(custom_id)} is not an "
                f"id in {questions.path}, with or without a suffix such as -3. Pass the file of "
                "questions from which the batch was built."
            )
        replies[row] += result.replies
        model_counts[result.model] += bool(result.replies)
    models = sorted(+model_counts)
    if not models:
        raise InputError(f"{results.path} has no successful request. Pass the batch's output file.")
    if len(models) > 1:
        raise InputError(
            f"{results.path} has replies of {len(models)} models ({', '.join(models)}), but a run "
            "has one. Save each model's output in its own file, and pass the files separately."
        )

    table = apply_column_roles(questions, dict.fromkeys(_OUTPUT_ROLES, ""))
    new_columns = {
        "id": list(row_by_id),
        "samples": replies,
        "model": [models[0].rpartition("/")[2] or results.stem] * len(table),
        "dataset": [questions.benchmark or questions.stem] * len(table),
    }
    table = table.assign_columns(new_columns)
    if num_failed := len(results) - model_counts.total():
        table = table.add_notes(
            f"{num_failed:,} of the batch's {len(results):,} requests failed, and are not counted "
            "as replies."
        )
    return table


def _index_questions(questions: Table) -> dict[str, int]:
    """Returns the row of each id, in row order."""
    if not (key := questions.find_column(("customid", *columns.ID))):
        raise make_missing_column_error(questions, "an `id` column with each custom_id", "id")
    row_by_id: dict[str, int] = {}
    for row, id_ in enumerate(questions.get_texts((key,))):
        if not id_ or row_by_id.setdefault(id_, row) != row:
            raise InputError(
                f"{questions.format_location(row)}: the id {reprlib.repr(id_)} is empty or "
                "repeated, so its replies cannot be identified. Give each question its custom_id."
            )
    return row_by_id


def _parse_openai_response(response: dict[str, Any]) -> _Result:
    if parse_number(response["status_code"]) != 200:
        return _Result()
    body = response["body"]
    if "choices" in body:
        replies = [
            LoggedReply(
                parse_text(choice["message"].get("content")),
                choice.get("finish_reason") in TRUNCATION_REASONS,
            )
            for choice in body["choices"]
        ]
    elif body.get("status") == "failed":
        return _Result()
    else:  # The Responses API.
        messages = (item for item in body["output"] if item["type"] == "message")
        text = _join_text_blocks([block for message in messages for block in message["content"]])
        replies = [LoggedReply(text, body.get("status") == "incomplete")]
    return _Result(parse_text(body.get("model")), tuple(replies))


def _parse_anthropic_result(result: dict[str, Any]) -> _Result:
    if result["type"] in ("errored", "canceled", "expired"):
        return _Result()
    message = result["message"]
    truncated = message.get("stop_reason") in TRUNCATION_REASONS
    reply = LoggedReply(_join_text_blocks(message["content"]), truncated)
    return _Result(parse_text(message.get("model")), (reply,))


def _join_text_blocks(blocks: list[dict[str, Any]]) -> str:
    """Returns the text of content `blocks`, without reasoning, refusals and tool calls."""
    return parse_text("".join(b["text"] for b in blocks if b["type"] in ("text", "output_text")))
