"""Compares letter logits with transformers, on real weights, tokenizers and file formats."""

import gc
import json
import os
import shutil

import numpy as np
import pytest
import tokenizers
import transformers

from tests import tiny
from tests.model.helpers import (
    compute_letter_outputs,
    compute_reference_letter_outputs,
    load_language_model,
    load_reference_model,
    make_random_reference_model,
)
from ucq_jax import Question
from ucq_jax.prompting.prompts import DEFAULT_PROMPT, render_prompt
from ucq_jax.records import InferenceConfig

torch = pytest.importorskip("torch")

QUESTIONS = (
    *tiny.make_questions(4),
    Question("Où est le café?\n\n12 points. " * 12, tuple("abcdefghij")),
)
VICUNA_TEMPLATE = (
    "A chat between a curious user and an artificial intelligence assistant. The assistant gives "
    "helpful, detailed, and polite answers to the user's questions. USER: {} ASSISTANT:"
)


def make_chat_encoder(tokenizer):
    def encode_prompt(text):
        messages = [{"role": "user", "content": text}]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    return encode_prompt


def assert_matches_transformers(name, encode_prompt, letter_ids):
    evidence = tiny.collect_tiny_evidence(name, QUESTIONS, dtype="float32")
    model = load_reference_model(name)
    for row, question in enumerate(QUESTIONS):
        ids = encode_prompt(
            render_prompt(question, InferenceConfig("local", prompt=DEFAULT_PROMPT))
        )
        with torch.no_grad():
            logits = model(torch.tensor([ids]), logits_to_keep=1).logits[0, 0]
        option_letter_ids = letter_ids[: len(question.options)]
        np.testing.assert_allclose(
            evidence.logits[row, : len(option_letter_ids)], logits[option_letter_ids], atol=1e-3
        )
        mass = logits.softmax(0)[option_letter_ids].sum()
        np.testing.assert_allclose(evidence.letter_mass[row], mass, rtol=0.02)


def test_real_weights():
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tiny.SMOLLM_MODEL_ID)
    assert_matches_transformers(
        tiny.SMOLLM_MODEL_ID, make_chat_encoder(tokenizer), list(range(49, 59))
    )


@pytest.mark.skipif(not os.environ.get("UCQ_TEST_LARGE"), reason="UCQ_TEST_LARGE is not set")
@pytest.mark.parametrize(
    "name",
    [
        "allenai/OLMo-2-0425-1B-Instruct",
        "ibm-granite/granite-3.3-2b-instruct",
        "HuggingFaceTB/SmolLM3-3B",
        "ibm-granite/granite-3.1-1b-a400m-instruct",
    ],
)
def test_large_real_weights(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = "Is 7 a prime? A. Yes B. No", "Which is a metal?\nA. Neon\nB. Salt\nC. Iron\nD. Wood"
    prompts = [np.int32(make_chat_encoder(tokenizer)(text)) for text in texts]
    letter_ids = tokenizer.convert_tokens_to_ids(list("ABCD"))
    actual = compute_letter_outputs(load_language_model(name, letter_ids=letter_ids), prompts)
    gc.collect()  # Frees our weights before transformers loads its own.
    expected = compute_reference_letter_outputs(load_reference_model(name), prompts, letter_ids)
    print(f"{name}: the maximum difference is {np.abs(actual - expected).max():.1e}")
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def make_scaled_down_model(source, directory, **changes):
    """Writes the real config with smaller sizes, and returns a random model in the real dtype."""
    directory.mkdir()
    hf_config = json.loads((source / "config.json").read_text()) | changes
    num_repeats = hf_config["num_attention_heads"] // hf_config["num_key_value_heads"]
    hf_config |= {"num_hidden_layers": 2, "intermediate_size": 48, "hidden_size": 16 * num_repeats}
    hf_config |= {"num_attention_heads": 2 * num_repeats, "num_key_value_heads": 2}
    hf_config |= {"head_dim": 8} if "head_dim" in hf_config else {}
    (directory / "config.json").write_text(json.dumps(hf_config))
    shutil.copy(source / "tokenizer_config.json", directory)
    model = make_random_reference_model(transformers.AutoConfig.from_pretrained(directory))
    return model.to(getattr(torch, hf_config["torch_dtype"]))


def save_safetensors(model, directory):
    """Saves `model` and restores the original config.json, which transformers rewrites."""
    config = (directory / "config.json").read_bytes()
    model.save_pretrained(directory, max_shard_size="10MB")
    (directory / "config.json").write_bytes(config)


@pytest.mark.parametrize("name", ["vicuna-7b-v1.5", "vicuna-13b-v1.5"])
def test_vicuna(data_directory, tmp_path, name):
    import sentencepiece

    directory = tmp_path / name
    tensors = make_scaled_down_model(data_directory / "models" / name, directory).state_dict()
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(4)
    files = {key: f"pytorch_model-0000{i % 2 + 1}-of-00002.bin" for i, key in enumerate(tensors)}
    for file in set(files.values()):
        torch.save({key: tensors[key] for key in tensors if files[key] == file}, directory / file)
    index = {"metadata": {}, "weight_map": files}
    (directory / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    vocabulary = shutil.copy(data_directory / "models/vicuna-7b-v1.5/tokenizer.model", directory)
    processor = sentencepiece.SentencePieceProcessor(model_file=vocabulary)
    letter_ids = [processor.piece_to_id(f"▁{letter}") for letter in "ABCDEFGHIJ"]
    assert letter_ids[0] == 319
    assert_matches_transformers(
        directory, lambda text: [1, *processor.encode(VICUNA_TEMPLATE.format(text))], letter_ids
    )


QWEN_3B = {
    "tie_word_embeddings": True,
    "vocab_size": 151936,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
}


@pytest.mark.parametrize("changes", [{}, QWEN_3B], ids=["7B", "3B"])
def test_qwen(data_directory, tmp_path, changes):
    source, directory = data_directory / "models/Qwen2.5-7B-Instruct", tmp_path / "qwen"
    save_safetensors(make_scaled_down_model(source, directory, **changes), directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.backend_tokenizer.save(str(directory / "tokenizer.json"))
    assert_matches_transformers(directory, make_chat_encoder(tokenizer), list(range(32, 42)))


@pytest.mark.parametrize("name", ["Llama-3.1-8B-Instruct", "Llama-3.2-1B"])
def test_llama(data_directory, tmp_path, name):
    pytest.importorskip("tiktoken")
    from transformers.convert_slow_tokenizer import TikTokenConverter

    directory = tmp_path / name
    save_safetensors(make_scaled_down_model(data_directory / "models" / name, directory), directory)
    added_tokens = json.loads((directory / "tokenizer_config.json").read_text())[
        "added_tokens_decoder"
    ]
    backend = TikTokenConverter(
        str(data_directory / "models/Llama-3.1-8B-Instruct/tokenizer.model"),
        extra_special_tokens=[token["content"] for token in added_tokens.values()],
    ).converted()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<|begin_of_text|> $A", special_tokens=[("<|begin_of_text|>", 128000)]
    )
    backend.save(str(directory / "tokenizer.json"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    if "Instruct" in name:
        encode_prompt, letter_ids = make_chat_encoder(tokenizer), list(range(32, 42))
    else:
        encode_prompt, letter_ids = tokenizer.encode, tokenizer.encode(" A B C D E F G H I J")[1:]
        assert letter_ids[0] == 362
    assert encode_prompt("Why?").count(128000) == 1
    assert_matches_transformers(directory, encode_prompt, letter_ids)
