"""Converts the predictions of OpenCompass, generated or by perplexity, to the canonical schema."""

import copy
import reprlib
from typing import Any

from ucq_jax.readers.options import PROMPT_KEY
from ucq_jax.records import LETTERS
from ucq_jax.tables.cells import parse_number, parse_text
from ucq_jax.tables.table import Table, build_table_from_records

_LABEL_PREFIX = "label: "
_CHARACTERS_PER_TOKEN = 4
_DEFAULT_NUM_TOKENS = 100


def is_opencompass_log(table: Table) -> bool:
    """Returns whether `table` is an object keyed by row index, or a partial log in JSON Lines."""
    if {"idx", "originprompt", "prediction"} <= table.columns.keys():
        return True
    if len(table) != 1 or not table.columns or not all(map(str.isdecimal, table.columns)):
        return False
    [record] = table.get_cells(next(iter(table.columns)))
    return isinstance(record, dict) and "prediction" in record


def convert_log(log: Table) -> Table:
    """Returns `log` as a table of answers and either logits or raw replies."""
    if "idx" in log.columns:
        ids = log.get_texts(("idx",))
        rows = zip(*map(log.get_cells, log.columns), strict=True)
        records = [dict(zip(map(log.get_header, log.columns), row, strict=True)) for row in rows]
    else:
        ids = sorted(log.columns, key=int)
        records = [log.get_cells(id_)[0] for id_ in ids]
    log = Table(log.path, {}, ids, "sample")
    has_perplexities = any(key.startswith(_LABEL_PREFIX) for key in records[0])

    def convert_record(record: Any) -> dict[str, Any]:
        try:
            return (_convert_perplexities if has_perplexities else _convert_generation)(record)
        except (AttributeError, LookupError, TypeError) as error:
            raise ValueError(
                f"a field is missing or has the wrong type ({error!r:.80}). Rerun the evaluation."
            ) from None

    converted = log.convert_cells("the record", records, convert_record)
    table = build_table_from_records(log.path, zip(ids, converted, strict=True), "sample")
    table = table.assign_columns({"id": ids, "dataset": [log.stem] * len(ids)})
    if has_perplexities:
        return copy.replace(table, answer_format="index0").add_notes(
            "OpenCompass's PPL is a mean loss per token. The logits are its negative, times the "
            "prompt's estimated number of tokens."
        )
    return _restore_zero_answers(table.assign_columns({PROMPT_KEY: table.columns["question"]}))


def _convert_generation(record: dict[str, Any]) -> dict[str, Any]:
    prompt, prediction = record.get("origin_prompt"), record["prediction"]
    if isinstance(prompt, list):  # Chat messages, of which the last from the user is the question.
        message = [m for m in prompt if m["role"].lower() in ("human", "user")][-1]
        prompt = message.get("prompt", message.get("content"))
    return {
        "question": parse_text(prompt),
        "answer": parse_text(record.get("gold")),
        "samples": prediction if isinstance(prediction, list) else [prediction],
    }


def _restore_zero_answers(table: Table) -> Table:
    """Fills in the index 0, which generation logs omit because it is falsy."""
    answers = table.columns["answer"]
    if all(answers) or not any(answers) or not all(map(str.isdecimal, filter(None, answers))):
        return table
    return table.assign_columns({"answer": [answer or "0" for answer in answers]}).add_notes(
        "OpenCompass omits a `gold` of 0, so the samples without `gold` have the answer 0."
    )


def _convert_perplexities(record: dict[str, Any]) -> dict[str, Any]:
    entries = {
        key.removeprefix(_LABEL_PREFIX): entry
        for key, entry in record.items()
        if key.startswith(_LABEL_PREFIX)
    }
    names = list(entries)
    are_positions = all(map(str.isdecimal, names)) or set(names) == set(LETTERS[: len(names)])
    if are_positions:
        names.sort(key=lambda name: (len(name), name))
    losses = [parse_number(entries[name]["PPL"]) for name in names]
    prediction, answer = parse_text(record["prediction"]), parse_text(record.get("gold"))
    if prediction not in names or losses[names.index(prediction)] > min(losses):
        raise ValueError(
            f"the prediction {reprlib.repr(prediction)} is not the label with the lowest PPL. "
            "For custom scoring, provide a file with `logits` and `answer` columns."
        )
    if answer and answer not in names:
        raise ValueError(
            f"gold={reprlib.repr(answer)} is not one of the labels {', '.join(names)}. Correct it."
        )
    # The mean is over the whole prompt, so the options differ by hundredths and votes sampled from
    # it would be uniform. One factor per row restores the scale, and preserves the ranking.
    prompt_length = len(str(entries[names[0]].get("prompt") or ""))
    num_tokens = prompt_length / _CHARACTERS_PER_TOKEN or _DEFAULT_NUM_TOKENS
    return {
        "answer": names.index(answer) if answer else None,
        "logits": [-num_tokens * loss for loss in losses],
        **({} if are_positions else {"options": names}),
    }
