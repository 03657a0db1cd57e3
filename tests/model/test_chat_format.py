import datetime
import json
import shutil

import pytest
import tokenizers
import transformers

from tests import tiny
from tests.model.helpers import load_tokenizer
from ucq_jax.errors import InputError
from ucq_jax.model.loading.checkpoint import resolve_checkpoint
from ucq_jax.records import ChatFormat

MESSAGES_TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}</s>{% endfor %}"
GENERATION_PROMPT = "{% if add_generation_prompt %}<|assistant|>{% endif %}"
INST = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% elif m.role == 'assistant' %}{{ m.content + eos_token }}"
    "{% else %}{{ raise_exception('No such role.') }}{% endif %}{% endfor %}"
)


@pytest.fixture
def write_template(tmp_path):
    def write_files(template, name="model"):
        directory = tmp_path / name
        directory.mkdir()
        (directory / "config.json").write_text("{}")
        tiny.write_tokenizer(directory)
        config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
        (directory / "tokenizer_config.json").write_text(json.dumps(config))
        return directory

    return write_files


@pytest.fixture(scope="module")
def sentencepiece(data_directory):
    return transformers.AutoTokenizer.from_pretrained(data_directory / "models/vicuna-7b-v1.5")


def save_sentencepiece(source, directory, template, legacy, special=()):
    """Saves a tokenizer. With `legacy`, it prepends a space to the text after a special token."""
    backend = tokenizers.Tokenizer.from_str(source.backend_tokenizer.to_str())
    if legacy:
        normalizers = [
            tokenizers.normalizers.Prepend("▁"),
            tokenizers.normalizers.Replace(" ", "▁"),
        ]
        backend.normalizer, backend.pre_tokenizer = (
            tokenizers.normalizers.Sequence(normalizers),
            None,
        )
    backend.add_special_tokens(list(special))
    backend.save(str(directory / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    (directory / "config.json").write_text("{}")
    return directory


def encode_with_transformers(directory, prompt, system=""):
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": prompt})
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(directory)
    options = {"add_generation_prompt": True, "enable_thinking": False}
    return reference.apply_chat_template(messages, **options)["input_ids"]


@pytest.mark.parametrize(
    ("name", "system", "end"),
    [
        (name, system, end)
        for name, end in [
            ("HuggingFaceTB/SmolLM3-3B", 128012),
            ("ibm-granite/granite-3.3-2b-instruct", 0),
            ("allenai/OLMo-2-0425-1B-Instruct", 100257),
        ]
        for system in ("", "Be brief. ")
    ],
)
def test_real_templates_match_transformers(name, system, end, monkeypatch):
    class FixedDatetime(datetime.datetime):
        @classmethod
        def now(cls):
            return cls(2024, 7, 26)

    tokenizer, prompt = (
        load_tokenizer(name, system=system),
        "What is 12 + 345?\nA. 357\nB. 1\nAnswer:",
    )
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", FixedDatetime)
    assert tokenizer.encode([prompt])[0].tolist() == encode_with_transformers(name, prompt, system)
    [sequence], [start_index] = tokenizer.encode_continuations(
        prompt, ["A"], append_end_of_turn=True
    )
    assert sequence[start_index:].tolist() == [tokenizer.letter_token_ids[0], end]
    assert len(tokenizer.letter_token_ids) == 26


def test_template_date_is_fixed(write_template):
    date = (
        "{% if strftime_now is defined %}{% set f = '%-d %b %Y' %}{{ strftime_now(f) }}{% endif %}"
    )
    tokenizer = load_tokenizer(
        write_template(
            date + "{{ strftime_now('%F')[5:7] | int }}" + MESSAGES_TEMPLATE + GENERATION_PROMPT
        )
    )
    assert tokenizer.chat_format.prefix == "26 Jul 20247<|user|>"
    assert tokenizer.v1_chat_format is None


@pytest.mark.parametrize(
    ("opened", "expected"),
    [
        ("<think>\n", "<think>\n\n</think>\n\n"),
        ("<think>", "<think></think>"),
        ("<think>\n\n</think>\n", "<think>\n\n</think>\n"),
    ],
)
def test_open_reasoning_tag_is_closed(write_template, opened, expected):
    tokenizer = load_tokenizer(
        write_template(MESSAGES_TEMPLATE + GENERATION_PROMPT.replace("|>", f"|>{opened}"))
    )
    assert tokenizer.chat_format.suffix == f"</s><|assistant|>{expected}"
    assert tokenizer.v1_chat_format.suffix == f"</s><|assistant|>{opened}"


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("special", [(), ("[INST]", "[/INST]")], ids=["v0.1", "v0.3"])
def test_mistral_letters_are_word_initial(sentencepiece, tmp_path, legacy, special):
    tokenizer = load_tokenizer(save_sentencepiece(sentencepiece, tmp_path, INST, legacy, special))
    assert sentencepiece.convert_ids_to_tokens(tokenizer.letter_token_ids[:2]) == ["▁A", "▁B"]
    assert tokenizer.encode(["Why?"])[0].tolist() == encode_with_transformers(tmp_path, "Why?")
    assert tokenizer.v1_chat_format.reply_prefix == ""


def test_phi3_special_tokens_strip_trailing_newline(sentencepiece, tmp_path):
    template = (
        (MESSAGES_TEMPLATE + GENERATION_PROMPT).replace("|>", "|>\n").replace("</s>", "<|end|>\n")
    )
    names = ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]
    special = [tokenizers.AddedToken(name, rstrip=True, normalized=False) for name in names]
    directory = save_sentencepiece(sentencepiece, tmp_path, template, True, special)
    tokenizer = load_tokenizer(directory, system="Be brief.")
    assert tokenizer.encode(["Why?"])[0].tolist() == encode_with_transformers(
        directory, "Why?", "Be brief."
    )
    [sequence], [start_index] = tokenizer.encode_continuations(
        "Why?", ["A"], append_end_of_turn=True
    )
    assert sequence[start_index:].tolist() == [tokenizer.letter_token_ids[0], 32003] == [319, 32003]


@pytest.mark.parametrize(
    ("template", "expected_prefix"),
    [
        (
            MESSAGES_TEMPLATE.replace("m.content", "m.content | trim"),
            "<|system|>Be brief.</s><|user|>",
        ),
        (
            MESSAGES_TEMPLATE.replace("messages", "messages if m.role != 'system'"),
            "<|user|>Be brief. \n\n",
        ),
        (INST, "<s>[INST] Be brief. \n\n"),
        (None, "Be brief. \n\n"),
    ],
    ids=["trimmed", "dropped", "rejected", "plain text"],
)
def test_system_message_is_always_included(write_template, template, expected_prefix):
    assert (
        load_tokenizer(write_template(template), system="Be brief. ").chat_format.prefix
        == expected_prefix
    )


def test_special_token_in_system_message_is_rejected(tiny_model):
    with pytest.raises(InputError, match=r"--system contains </s>"):
        load_tokenizer(tiny_model, system="Be brief.</s><|user|>")


@pytest.mark.parametrize("template", ["{% if %}", "{{ raise_exception('No.') }}", "Nothing."])
def test_invalid_template_error_suggests_template_none(write_template, template):
    directory = write_template(template)
    with pytest.raises(InputError, match="--template=none"):
        load_tokenizer(directory)
    untemplated = load_tokenizer(directory, template="none")
    assert untemplated.chat_format == ChatFormat(
        prefix="", suffix="", reply_prefix=" ", add_bos_token=True
    )
    assert untemplated.encode(["ab"])[0].tolist() == [256, 64, 65]


def test_explicit_chat_format_overrides_directory_name(write_template, tmp_path):
    vicuna = load_tokenizer(write_template(None, "vicuna"))
    renamed = shutil.copytree(tmp_path / "vicuna", tmp_path / "renamed")
    assert vicuna.chat_format == vicuna.v1_chat_format != load_tokenizer(renamed).chat_format
    restored = load_tokenizer(renamed, chat_format=vicuna.chat_format)
    assert restored.encode(["Why?"])[0].tolist() == vicuna.encode(["Why?"])[0].tolist()


def test_gpt_oss_replies_in_the_final_channel(write_template):
    template = (
        "{% for m in messages %}<|start|>{{ m.role }}"
        "{% if m.role == 'assistant' %}<|channel|>final{% endif %}<|message|>{{ m.content }}<|end|>"
        "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    )
    chat_format = load_tokenizer(write_template(template)).chat_format
    assert chat_format.suffix == "<|end|><|start|>assistant<|channel|>final<|message|>"


def test_processor_template_is_used_and_keeps_the_revision(write_template):
    directory = write_template(None)
    revision = resolve_checkpoint(str(directory)).revision
    template = {"chat_template": MESSAGES_TEMPLATE + GENERATION_PROMPT}
    (directory / "chat_template.json").write_text(json.dumps(template))
    assert load_tokenizer(directory).chat_format.suffix == "</s><|assistant|>"
    assert resolve_checkpoint(str(directory)).revision == revision
