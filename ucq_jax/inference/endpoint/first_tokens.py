"""Maps the first token of a reply to the options that it may begin."""

import re
from collections.abc import Sequence

from ucq_jax.prompting.parsing.options import LETTER_INDICES

# Stripped from a token to get its text. "▁" and "Ġ" are the tokenizers' markers for a space.
_STRIPPED_CHARACTERS = " \t\n▁Ġ*_`\"'()[].:"
_MIN_CASE_INSENSITIVE_LENGTH = 4  # "The" and "In" begin prose, not "theft" and "invoice".
# "I think", "I'm" and "A patient" begin prose, whereas "A is correct" is an answer.
_PROSE_PATTERN = re.compile(r"\s*([AIai])(?:['\u2019]| (?!is$|or$|and$)[a-z])")


def match_letter(token: str, num_options: int) -> list[int]:
    """Returns the index of the option whose letter is `token`, or []."""
    index = LETTER_INDICES.get(token.strip(_STRIPPED_CHARACTERS))
    return [] if index is None or index >= num_options else [index]


def match_code(token: str, codes: Sequence[str]) -> list[int]:
    """Returns the index of the code that equals `token`, or []."""
    text = token.strip(_STRIPPED_CHARACTERS)
    return [codes.index(text)] if text in codes else []


def match_labels(token: str, labels: Sequence[str]) -> list[int]:
    """Returns the indices of the `labels` that start with `token`."""
    text = token.strip(_STRIPPED_CHARACTERS)

    def is_prefix(label: str) -> bool:
        if not text or not label.casefold().startswith(text.casefold()):
            return False
        is_whole_word = not label[len(text) :][:1].isalpha()
        has_same_case = len(text) > 1 and label.startswith(text)
        return is_whole_word or has_same_case or len(text) >= _MIN_CASE_INSENSITIVE_LENGTH

    return [index for index, label in enumerate(labels) if is_prefix(label)]


def get_prose_word(text: str) -> str:
    """Returns "A" or "I" if the two tokens in `text` use it as an English word, else ""."""
    match = _PROSE_PATTERN.match(text)
    return match[1].upper() if match else ""
