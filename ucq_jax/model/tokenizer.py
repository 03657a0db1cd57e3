"""Encodes prompts and continuations in a model's chat format, and finds its letter tokens."""

import functools
import json
import re
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers
import transformers

from ucq_jax.errors import InputError
from ucq_jax.model.chat_format import build_chat_format, build_v1_chat_format, get_end_of_turn
from ucq_jax.model.loading.checkpoint import PROCESSOR_TEMPLATE, Checkpoint
from ucq_jax.records import LETTERS, ChatFormat

_ENCODE_BATCH_SIZE = 4096  # An `Encoding` takes far more memory than its ids.
_NUM_TAIL_TOKENS = 8  # The number of a prompt's final tokens that its tail must reproduce.


class Tokenizer:
    """Encodes each prompt as one user turn, or as plain text for a base model.

    Args:
        checkpoint: The model, after `fetch_tokenizer`.
        template: "auto" for the model's chat template if it has one, or "none" for plain text.
        system: A system message.
        chat_format: A chat format that overrides `template` and `system`.

    Attributes:
        chat_format: The text around each prompt.
        letter_token_ids: The ids of A, B, ... at the start of a reply, up to the first letter that
            is not a single token.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        template: str = "auto",
        system: str = "",
        chat_format: ChatFormat | None = None,
    ) -> None:
        self._checkpoint = checkpoint
        self._hf_tokenizer = _load_tokenizer(checkpoint)
        self._backend = self._hf_tokenizer.backend_tokenizer
        self._backend.no_padding()
        self._backend.no_truncation()
        self.chat_format = chat_format or build_chat_format(
            self._hf_tokenizer, checkpoint, template, system
        )
        if self.chat_format.add_bos_token and self._hf_tokenizer.bos_token_id is None:
            raise InputError(
                f"The chat format starts with a BOS token, but the tokenizer of "
                f"{checkpoint.name} has none. Use the model that was calibrated."
            )
        self._bos_ids = [self._hf_tokenizer.bos_token_id] if self.chat_format.add_bos_token else []
        end_of_turn = get_end_of_turn(self._hf_tokenizer, self.chat_format)
        template_texts = [self.chat_format.prefix, self.chat_format.suffix, end_of_turn]
        (self._prefix, self._suffix, self._end_of_turn), self._original_ids = _alias_special_tokens(
            self._backend, template_texts
        )
        self.letter_token_ids = self._find_letter_token_ids()

    @functools.cached_property
    def v1_chat_format(self) -> ChatFormat | None:
        """The chat format that format version 1 used, or None if it rejected the model."""
        return build_v1_chat_format(self._hf_tokenizer, self._checkpoint)

    def encode(self, prompts: Sequence[str]) -> list[np.ndarray]:
        """Returns each prompt's token ids, up to where the reply begins."""
        tokens = []
        for start in range(0, len(prompts), _ENCODE_BATCH_SIZE):
            texts = [
                self._prefix + text + self._suffix
                for text in prompts[start : start + _ENCODE_BATCH_SIZE]
            ]
            tokens += [self._original_ids[self._bos_ids + ids] for ids in self._encode_texts(texts)]
        return tokens

    def encode_continuations(
        self, prompt: str, continuations: Sequence[str], append_end_of_turn: bool
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """Returns the tokens of the prompt with each continuation, and where each one starts.

        As in lm-evaluation-harness, a continuation's tokens are the concatenated text's tokens
        after the prompt's token count, and a plain-text prompt's trailing whitespace belongs to
        the continuation.

        Args:
            prompt: The user's message.
            continuations: The C replies to score.
            append_end_of_turn: Whether to append the end-of-turn text, which distinguishes a
                label from a longer label of which it is a prefix.

        Returns:
            C arrays of int32 tokens, and the [C] index of each continuation's first token.
        """
        is_plain_text = not self.chat_format.suffix
        body = self._prefix + prompt
        context = body.rstrip() if is_plain_text else body + self._suffix
        reply_prefix = body[len(context) :] + self.chat_format.reply_prefix
        replies = [
            reply_prefix + text + (self._end_of_turn if append_end_of_turn else "")
            for text in continuations
        ]

        [context_ids] = self._encode_texts([context])
        tail, tail_ids = self._find_tail(context, context_ids)
        prompt_tokens = self._original_ids[self._bos_ids + context_ids]
        sequences = []
        for reply, ids in zip(
            replies, self._encode_texts([tail + text for text in replies]), strict=True
        ):
            reply_ids = ids[len(tail_ids) :]
            is_merged = ids[: len(tail_ids)] != tail_ids
            if is_merged and not (is_plain_text and reply_ids):  # Slicing would drop reply text.
                [reply_ids] = self._encode_texts([reply])
            sequences.append(np.concatenate([prompt_tokens, self._original_ids[reply_ids]]))
        return sequences, np.full(len(sequences), len(prompt_tokens), np.int32)

    def _find_tail(self, context: str, context_ids: list[int]) -> tuple[str, list[int]]:
        """Returns a short suffix of `context` that ends in the same tokens, and its ids.

        A continuation's tokens depend only on the last few before it, so the tail replaces a long
        prompt. Its length doubles while truncation changes the tokens, as in a long number.
        """
        tail_length = len(self._suffix) + 8 * _NUM_TAIL_TOKENS
        while tail_length < len(context):
            [ids] = self._encode_texts([context[-tail_length:]])
            if ids[-_NUM_TAIL_TOKENS:] == context_ids[-_NUM_TAIL_TOKENS:]:
                return context[-tail_length:], ids
            tail_length *= 2
        return context, context_ids

    def _encode_texts(self, texts: list[str]) -> list[list[int]]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def _find_letter_token_ids(self) -> list[int]:
        # A letter in isolation can have a different token id than after a prompt.
        probe = self._prefix + "Answer:" + self._suffix
        texts = [probe + self.chat_format.reply_prefix + letter for letter in LETTERS]
        prompt, *replies = self._encode_texts([probe, *texts])
        letter_ids: list[int] = []
        for reply in replies:
            if reply[:-1] != prompt or reply[-1] in letter_ids:
                break
            letter_ids.append(reply[-1])
        return letter_ids


def _alias_special_tokens(backend: Any, template_texts: list[str]) -> tuple[list[str], np.ndarray]:
    """Makes special tokens such as `<|im_end|>` plain text, except in `template_texts`.

    The special tokens in `template_texts` get random aliases, and the backend stops matching the
    originals. Returns the texts with the aliases, and an array that maps each id to its original.
    """
    aliases, id_by_alias_id = {}, {}
    for token_id, token in backend.get_added_tokens_decoder().items():
        if token.special and any(token.content in text for text in template_texts):
            alias = aliases[token.content] = uuid.uuid4().hex
            strip_options = {"lstrip": token.lstrip, "rstrip": token.rstrip}
            backend.add_tokens([tokenizers.AddedToken(alias, normalized=False, **strip_options)])
            id_by_alias_id[backend.token_to_id(alias)] = token_id
    backend.encode_special_tokens = True
    original_ids = np.arange(max([backend.get_vocab_size(), *id_by_alias_id]) + 1, dtype=np.int32)
    original_ids[list(id_by_alias_id)] = list(id_by_alias_id.values())
    if not aliases:
        return template_texts, original_ids
    longest_first = sorted(aliases, key=len, reverse=True)
    alias_pattern = re.compile("|".join(map(re.escape, longest_first)))
    return [
        alias_pattern.sub(lambda match: aliases[match[0]], text) for text in template_texts
    ], original_ids


def _load_tokenizer(checkpoint: Checkpoint) -> Any:
    # AutoTokenizer rebuilds tokenizer.json from a class's defaults, losing SmolLM2's digit rule.
    has_json = (checkpoint.tokenizer_directory / "tokenizer.json").exists()
    loader = transformers.PreTrainedTokenizerFast if has_json else transformers.AutoTokenizer
    try:
        tokenizer = loader.from_pretrained(checkpoint.tokenizer_directory, trust_remote_code=False)
        # A multimodal checkpoint can have a chat template only for its processor.
        path = checkpoint.tokenizer_directory / PROCESSOR_TEMPLATE
        if not tokenizer.chat_template and path.exists():
            tokenizer.chat_template = json.loads(path.read_bytes())["chat_template"]
        return tokenizer
    except Exception as error:  # The Rust tokenizer raises plain Exception.
        raise InputError(
            f"Cannot load the tokenizer in {checkpoint.tokenizer_directory}: {error}"
        ) from error
