"""Derives a model's `ChatFormat`, the text around a user message, from its chat template."""

import copy
import datetime
import json
import re
import uuid
from typing import Any

from ucq_jax.errors import InputError
from ucq_jax.model.loading.checkpoint import Checkpoint
from ucq_jax.records import ChatFormat

# Vicuna ships no chat template. This is the one that it was trained with, from FastChat.
_VICUNA = (
    "A chat between a curious user and an artificial intelligence assistant. The assistant gives "
    "helpful, detailed, and polite answers to the user's questions. USER: ",
    " ASSISTANT:",
)

# Placeholders for the messages, at which the rendered template is split.
_MESSAGE_MARKER, _REPLY_MARKER, _SYSTEM_MARKER = (uuid.uuid4().hex for _ in range(3))

# Some templates insert today's date, which would make each day's evidence differ. Transformers
# passes no function to a template, so a macro replaces its `strftime_now`.
_DATE = datetime.date(2024, 7, 26)
_DATE_CODES = {f"%{code}": _DATE.strftime(f"%{code}") for code in "aAbBdeFHIjmMpSTyY"}
_DATE_CODES |= {"%-d": str(_DATE.day), "%-m": str(_DATE.month)}
_FIXED_DATE_MACRO = """\
{% macro strftime_now(format) %}
    {% set date = namespace(text=format) %}
    {% for code, value in date_codes.items() %}
        {% set date.text = date.text.replace(code, value) %}
    {% endfor %}
    {{- date.text -}}
{% endmacro %}
"""
_OPEN_REASONING_TAG = re.compile(r"<(?P<tag>[\w:]*(?:think|thought)\w*)>(?P<gap>\s*)$")


def build_chat_format(
    tokenizer: Any, checkpoint: Checkpoint, template: str, system: str
) -> ChatFormat:
    """Returns the chat format for one user turn.

    Args:
        tokenizer: The checkpoint's tokenizer, as transformers loads it.
        checkpoint: Its name distinguishes Vicuna from a base model.
        template: "auto" for the model's chat template if it has one, or "none" for plain text.
        system: A system message, or "" for the template's default.
    """
    _validate_system_message(tokenizer, system)
    if template == "auto" and tokenizer.chat_template:
        try:
            return _build_template_format(tokenizer, system)
        except Exception as error:  # A template is a program, and can raise anything.
            raise InputError(
                f"The chat template of {checkpoint.name} failed to render ({error}). "
                "Pass --template=none to run the model without it."
            ) from error
    chat_format = _build_fallback_format(
        tokenizer, is_vicuna=template == "auto" and _is_vicuna(checkpoint)
    )
    return copy.replace(chat_format, prefix=_prepend_system_message(system, chat_format.prefix))


def build_v1_chat_format(tokenizer: Any, checkpoint: Checkpoint) -> ChatFormat | None:
    """Returns the chat format that format version 1 used, or None if it rejected the model."""
    if not tokenizer.chat_template:
        return _build_fallback_format(tokenizer, is_vicuna=_is_vicuna(checkpoint))
    try:
        # That version failed on any template that called `strftime_now`, as this does.
        return _build_literal_format(
            tokenizer, [_make_user_message(_MESSAGE_MARKER)], strftime_now=""
        )
    except Exception:
        return None


def get_end_of_turn(tokenizer: Any, chat_format: ChatFormat) -> str:
    """Returns the text that ends a reply in `chat_format`: a dedicated token, or a newline."""
    if not chat_format.suffix:
        return "\n"
    try:
        trailing_text = _render_template(
            tokenizer, [_make_user_message(_MESSAGE_MARKER), _make_assistant_message(_REPLY_MARKER)]
        ).partition(_REPLY_MARKER)[2]
    except Exception:  # Vicuna has no template, and a stored chat format needs none.
        trailing_text = ""
    whitespace = trailing_text[: len(trailing_text) - len(trailing_text.lstrip())]
    candidates = [whitespace + token for token in tokenizer.get_added_vocab() if token.strip()]
    matches = [candidate for candidate in candidates if trailing_text.startswith(candidate)]
    return max(matches, key=len, default=tokenizer.eos_token or "\n")


def _validate_system_message(tokenizer: Any, system: str) -> None:
    """Rejects special tokens in `system`, which would be indistinguishable from the template's."""
    for token in tokenizer.added_tokens_decoder.values():
        if token.special and token.content in system:
            raise InputError(
                f"--system contains {token.content}, which is a special token of the model. "
                "Remove it from --system."
            )


def _is_vicuna(checkpoint: Checkpoint) -> bool:
    config = json.loads((checkpoint.directory / "config.json").read_bytes())
    basename = checkpoint.name.rstrip("/").split("/")[-1]
    return "vicuna" in f"{basename} {config.get('_name_or_path')}".lower()


def _build_fallback_format(tokenizer: Any, is_vicuna: bool) -> ChatFormat:
    prefix, suffix = _VICUNA if is_vicuna else ("", "")
    adds_bos = tokenizer.backend_tokenizer.encode("a").ids[:1] == [tokenizer.bos_token_id]
    return ChatFormat(prefix=prefix, suffix=suffix, reply_prefix=" ", add_bos_token=adds_bos)


def _build_template_format(tokenizer: Any, system: str) -> ChatFormat:
    if system and _has_system_role(tokenizer):
        messages = [_make_system_message(system), _make_user_message(_MESSAGE_MARKER)]
    else:
        messages = [_make_user_message(_prepend_system_message(system, _MESSAGE_MARKER))]
    if _render_template(tokenizer, messages).count(_MESSAGE_MARKER) != 1:
        raise ValueError("its output does not contain the user message exactly once")
    chat_format = _build_literal_format(tokenizer, messages)
    if open_tag := _OPEN_REASONING_TAG.search(chat_format.suffix):
        # Closes an empty reasoning block, formatted as Qwen3 and DeepSeek do without thinking.
        tag, whitespace = open_tag["tag"], open_tag["gap"]
        return copy.replace(
            chat_format,
            suffix=f"{chat_format.suffix}{whitespace}</{tag}>{whitespace}{whitespace}",
            reply_prefix="",
        )
    if chat_format.suffix.endswith("<|start|>assistant"):
        # In gpt-oss's format, a reply first names its channel. The final one has no reasoning.
        return copy.replace(chat_format, suffix=f"{chat_format.suffix}<|channel|>final<|message|>")
    if chat_format.suffix.endswith("[/INST]"):
        return copy.replace(
            chat_format, reply_prefix=_get_inst_reply_prefix(tokenizer, chat_format.reply_prefix)
        )
    return chat_format


def _build_literal_format(
    tokenizer: Any, messages: list[dict[str, str]], **variables: Any
) -> ChatFormat:
    """Returns the chat format exactly as the template renders it."""
    prompt = _render_template(tokenizer, messages, add_generation_prompt=True, **variables)
    conversation = _render_template(
        tokenizer, [*messages, _make_assistant_message(_REPLY_MARKER)], **variables
    )
    prefix, _, suffix = prompt.partition(_MESSAGE_MARKER)
    reply_prefix = " " if f" {_REPLY_MARKER}" in conversation else ""
    return ChatFormat(
        prefix=prefix, suffix=suffix.rstrip(" "), reply_prefix=reply_prefix, add_bos_token=False
    )


def _get_inst_reply_prefix(tokenizer: Any, default: str) -> str:
    """Returns the prefix that gives a reply after [/INST] its standalone tokens.

    Mistral and Llama 2 were trained on replies that were tokenized separately from their prompts,
    so SentencePiece began each with `▁`. Not all of their templates reflect that.
    """

    def encode_text(text: str) -> list[int]:
        return tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids

    expected = encode_text("[/INST]") + encode_text("A")
    return next(
        (
            reply_prefix
            for reply_prefix in ("", " ")
            if encode_text(f"[/INST]{reply_prefix}A") == expected
        ),
        default,
    )


def _has_system_role(tokenizer: Any) -> bool:
    messages = [_make_system_message(_SYSTEM_MARKER), _make_user_message(_MESSAGE_MARKER)]
    try:
        return _SYSTEM_MARKER in _render_template(tokenizer, messages, add_generation_prompt=True)
    except Exception:  # Gemma 2 and Mistral v0.1 reject the role.
        return False


def _render_template(tokenizer: Any, messages: list[dict[str, str]], **variables: Any) -> str:
    prelude = "" if "strftime_now" in variables else _FIXED_DATE_MACRO
    return tokenizer.apply_chat_template(
        messages,
        chat_template=prelude + tokenizer.get_chat_template(),
        tokenize=False,
        enable_thinking=False,
        date_codes=_DATE_CODES,
        **variables,
    )


def _prepend_system_message(system: str, text: str) -> str:
    return f"{system}\n\n{text}" if system else text


def _make_system_message(text: str) -> dict[str, str]:
    return {"role": "system", "content": text}


def _make_user_message(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def _make_assistant_message(text: str) -> dict[str, str]:
    return {"role": "assistant", "content": text}
