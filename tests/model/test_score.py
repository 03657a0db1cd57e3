"""Compares log-likelihoods of continuations with transformers and lm-evaluation-harness."""

import json

import numpy as np
import pytest
import transformers

from tests import tiny
from tests.model.helpers import (
    compute_letter_outputs,
    compute_likelihoods,
    compute_reference_likelihoods,
    load_language_model,
    load_reference_model,
    load_tokenizer,
    make_random_prompts,
)
from ucq_jax.model.runtime import devices, prefix_tree

# These include a prefix of another label, a shared prefix, a duplicate, and single tokens.
LABELS = [[5, 6, 7], [5, 6], [5, 6, 8, 9], [4], [5, 6, 7], [9] * 40, [5]]


def append_labels(prompts, labels=LABELS):
    sequences = [np.int32([*prompt, *label]) for prompt in prompts for label in labels]
    return sequences, [len(prompt) for prompt in prompts for _ in labels]


@pytest.mark.parametrize("use_small_tiles", [False, True])
def test_log_likelihoods_match_transformers(tiny_model, monkeypatch, use_small_tiles):
    pytest.importorskip("torch")
    if use_small_tiles:  # Trees are split and span batches, and vocabulary tiles are uneven.
        monkeypatch.setattr(prefix_tree, "_MAX_NODES", 3)
        monkeypatch.setattr(devices, "CPU_BATCH_LENGTHS", (32,))
        tiles = devices.CPU_TILES._replace(predictions=8, vocabulary=100)
        monkeypatch.setattr(devices, "CPU_TILES", tiles)
    prompts = [[1], [1, 5], *make_random_prompts(10, 70, prefix=range(30))]
    sequences, starts = append_labels(prompts)
    actual = compute_likelihoods(load_language_model(tiny_model), sequences, starts)
    expected = compute_reference_likelihoods(load_reference_model(tiny_model), sequences, starts)
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_single_token_probabilities_sum_to_one(tiny_model):
    labels = [[token] for token in range(264)]
    values = compute_likelihoods(
        load_language_model(tiny_model), *append_labels([[1, 2, 3]], labels)
    )
    assert np.exp(values).sum() == pytest.approx(1, abs=1e-5)


def test_log_likelihoods_are_bitwise_batch_invariant(tiny_model, monkeypatch):
    # Different batch lengths can round differently.
    monkeypatch.setattr(devices, "CPU_BATCH_LENGTHS", (32,))
    model, prompts = (
        load_language_model(tiny_model),
        make_random_prompts(9, 20, 33, prefix=range(70)),
    )
    batched = compute_likelihoods(model, *append_labels(prompts))
    compute_letter_outputs(model, prompts)
    individual = [compute_likelihoods(model, *append_labels([prompt])) for prompt in prompts]
    np.testing.assert_array_equal(np.concatenate(individual), batched)


@pytest.mark.parametrize("start", [0, 3])
def test_empty_prompt_or_continuation_is_rejected(tiny_model, start):
    with pytest.raises(ValueError, match=rf"starts\[0\]={start} must be between 1 and 2"):
        load_language_model(tiny_model).compute_log_likelihoods([np.int32([1, 2, 3])], [start])


def test_log_likelihoods_match_harness_on_arc(data_directory):
    harness = pytest.importorskip("lm_eval.models.huggingface")
    from lm_eval.api.instance import Instance

    lines = (data_directory / "data/arc/ARC-Challenge-Dev.jsonl").read_text().splitlines()[:4]
    tokenizer = load_tokenizer(tiny.SMOLLM_MODEL_ID, template="none")
    sequences, starts, requests = [], [], []
    for question in (json.loads(line)["question"] for line in lines):
        prompt = f"Question: {question['stem']}\nAnswer:"
        options = [choice["text"] for choice in question["choices"]]
        option_sequences, option_starts = tokenizer.encode_continuations(
            prompt, options, append_end_of_turn=False
        )
        sequences += option_sequences
        starts += list(option_starts)
        requests += [Instance("loglikelihood", {}, (prompt, f" {text}"), 0) for text in options]
    actual = compute_likelihoods(load_language_model(tiny.SMOLLM_MODEL_ID), sequences, starts)
    reference_model = harness.HFLM(
        load_reference_model(tiny.SMOLLM_MODEL_ID),
        tokenizer=transformers.PreTrainedTokenizerFast.from_pretrained(tiny.SMOLLM_MODEL_ID),
        batch_size=8,
    )
    expected = [value for value, _ in reference_model.loglikelihood(requests, disable_tqdm=True)]
    print(f"The maximum difference is {np.abs(actual - expected).max():.1e}")
    np.testing.assert_allclose(actual, expected, atol=1e-3)
