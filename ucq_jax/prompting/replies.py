"""Parses the selected option from a reply. An ambiguous reply is invalid, to avoid a wrong vote.

Time is linear in the reply's length: no pattern nests unbounded quantifiers, and each candidate
offset is evaluated on a window of bounded length.
"""

import functools
import re
from collections.abc import Sequence

from ucq_jax.prompting.parsing.answer_pattern import match_answer_pattern
from ucq_jax.prompting.parsing.options import AMBIGUOUS, LETTER_INDICES, Options
from ucq_jax.prompting.parsing.reply_text import extract_answer_text, strip_markup

# These compile the phrase table, which bare letters and labels do not need.
lazy from ucq_jax.prompting.parsing.extractors import extract_vote
lazy from ucq_jax.prompting.parsing.guards import match_answer
lazy from ucq_jax.prompting.parsing.json_fields import extract_json_values
lazy from ucq_jax.prompting.parsing.mentions import Reply

__all__ = ["PARSER_VERSION", "parse_label", "parse_reply"]

# Increment it when a reply's vote can change. Predictors without a version were made with 1.
PARSER_VERSION = 2

_JSON_OBJECT_START = re.compile(r"""\s*(?:```\w*\s*)?\[?\s*\{\s*["']""")


def parse_reply(
    reply: str | None, options: Sequence[str], *, truncated: bool = False, answer_pattern: str = ""
) -> int | None:
    """Returns the zero-based index of the option that `reply` selects, or None if it is invalid.

    Args:
        reply: The model's text.
        options: The option texts, or empty strings if only their number is known.
        truncated: Whether the token limit truncated the reply. Only an answer in its first sentence
            is then valid, because truncated reasoning could have reached any conclusion.
        answer_pattern: A regular expression that replaces the parser's rules. The group of its last
            match must be an option.
    """
    # Nearly every reply is a bare letter, which needs no index of the option texts.
    vote = None if answer_pattern else LETTER_INDICES.get((reply or "").strip())
    if vote is None:
        lettered_options = _index_options(tuple(options), has_letters=True)
        vote = _parse_vote(reply or "", lettered_options, truncated, answer_pattern)
    return vote if 0 <= vote < len(options) else None


def parse_label(
    reply: str | None, labels: Sequence[str], *, truncated: bool = False, answer_pattern: str = ""
) -> int | None:
    """Returns the zero-based index of the label that `reply` names, or None if it is invalid.

    The arguments are those of `parse_reply`, but only the names in `labels` are matched, never
    letters or positions. If the same tuple is passed each time, it is indexed only once.
    """
    options = _index_labels(_IdentityKey(tuple(labels)))
    vote = None if truncated or answer_pattern else options.find_label(reply or "")
    if vote is None:
        vote = _parse_vote(reply or "", options, truncated, answer_pattern)
    return None if vote == AMBIGUOUS else vote


def _parse_vote(reply: str, options: Options, truncated: bool, answer_pattern: str) -> int:
    if answer_pattern:
        answer, end = match_answer_pattern(reply, answer_pattern)
        if truncated and not extract_answer_text(reply)[0]:  # It ends inside its reasoning.
            return AMBIGUOUS
        return _parse_text(answer, options, truncated and end == len(reply), allows_prose=False)
    text, is_complete = extract_answer_text(reply)
    answer_values, unknown_values = extract_json_values(text)
    if not answer_values and not _JSON_OBJECT_START.match(text):
        return _parse_text(text, options, truncated and not is_complete, allows_prose=True)
    values = set(answer_values or unknown_values)
    votes = {_parse_text(value, options, False, bool(answer_values)) for value in values}
    votes.discard(AMBIGUOUS)
    return votes.pop() if len(votes) == 1 else AMBIGUOUS


def _parse_text(text: str, options: Options, truncated: bool, allows_prose: bool) -> int:
    """Returns the vote of `text`. Unless `allows_prose`, it must consist of one option."""
    if not truncated and (vote := options.find_label(text)) is not None:
        return vote
    # A final line break shows that the token limit did not truncate the last word.
    text = strip_markup(text) + ("\n" if truncated and text.endswith("\n") else "")
    if options.has_letters and text in LETTER_INDICES:
        return LETTER_INDICES[text]
    reply = Reply.from_text(text, options, truncated)
    mention = match_answer(reply, 0)
    if mention and not any(map(str.isalnum, text[mention.end :])) and mention.vote != AMBIGUOUS:
        return mention.vote
    return extract_vote(reply) if allows_prose else AMBIGUOUS


class _IdentityKey:
    """Hashes a tuple by identity, because hashing its items is linear in the number of labels."""

    def __init__(self, labels: tuple[str, ...]) -> None:
        self.labels = labels

    def __hash__(self) -> int:
        return id(self.labels)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _IdentityKey) and other.labels is self.labels


_index_options = functools.lru_cache(maxsize=64)(Options)


@functools.lru_cache(maxsize=8)
def _index_labels(identity_key: _IdentityKey) -> Options:
    return _index_options(identity_key.labels, has_letters=False)
