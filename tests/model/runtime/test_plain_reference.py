"""The packed runner against the plain forward pass, which shares no prefix and packs nothing."""

import numpy as np
import pytest
import scipy.special
from safetensors.numpy import load_file, save_file

from tests.model.family_cases import write_case_model
from tests.model.helpers import (
    LETTER_IDS,
    compute_letter_outputs,
    compute_likelihoods,
    compute_plain_logits,
    load_language_model,
    make_random_prompts,
    use_accelerator_path,
)
from ucq_jax import load_model
from ucq_jax.model.runtime import devices

pytestmark = pytest.mark.usefixtures("fast_compilation")

MAX_LENGTH = 400


def draw_branches(rng, count, prefix, max_suffix_length):
    """Returns sequences of which each leaves an earlier one at a random token after `prefix`."""
    sequences = [np.int32(prefix)]
    for _ in range(count):
        parent = sequences[rng.integers(len(sequences))]
        shared = parent[: rng.integers(len(prefix), len(parent) + 1)]
        suffix = rng.integers(264, size=rng.integers(1, max_suffix_length))
        sequences.append(np.int32([*shared, *suffix])[:MAX_LENGTH])
    return sequences[1:]


def assert_matches_plain_forward_pass(directory):
    model, plain_model = load_language_model(directory), load_model(directory)
    rng = np.random.default_rng(0)

    def compute_logits(tokens):
        return compute_plain_logits(plain_model, np.resize(tokens, MAX_LENGTH))[: len(tokens)]

    prompts = [np.int32([5]), *draw_branches(rng, 14, [], 200)]
    for batch in prompts, prompts[-1:], [prompts[-1][:-2]]:  # The last two reuse a cached prompt.
        logits = np.array([compute_logits(prompt)[-1] for prompt in batch])
        expected = np.column_stack([logits[:, LETTER_IDS], scipy.special.logsumexp(logits, 1)])
        np.testing.assert_allclose(compute_letter_outputs(model, batch), expected, atol=1e-3)

    # The continuations form a tree that spans several blocks and batches.
    start = min(len(prompts[-1]), 150)
    sequences, expected = draw_branches(rng, 40, prompts[-1][:start], 14), []
    for tokens in sequences:
        logprobs = scipy.special.log_softmax(compute_logits(tokens), 1)
        expected.append(sum(logprobs[i - 1, tokens[i]] for i in range(start, len(tokens))))
    actual = compute_likelihoods(model, sequences, [start] * len(sequences))
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.fixture(params=["cpu", "accelerator"])
def _select_path(request, monkeypatch):
    monkeypatch.setattr(devices, "CPU_BATCH_LENGTHS", (192,))
    if request.param == "accelerator":
        use_accelerator_path(monkeypatch)


@pytest.mark.usefixtures("_select_path")
@pytest.mark.parametrize("case", ["gpt_oss", "gemma4 with shared keys"])
def test_prefix_trees(tmp_path, case):
    assert_matches_plain_forward_pass(write_case_model(tmp_path, case))


@pytest.mark.usefixtures("_select_path")
def test_recurrent_layers_with_slow_and_fast_decays(tmp_path):
    path = write_case_model(tmp_path, "qwen3_5") / "model.safetensors"
    tensors = load_file(path)
    for name in tensors:
        if name.endswith("A_log"):  # The slowest head remembers the whole prompt.
            tensors[name] = np.log([0.001, 0.05, 1, 16], dtype=np.float32)
    save_file(tensors, path)
    assert_matches_plain_forward_pass(tmp_path)


@pytest.mark.parametrize("case", ["gemma4 with shared keys", "gpt_oss", "qwen3_5"])
def test_bfloat16_on_the_accelerator_path(tmp_path, monkeypatch, case):
    use_accelerator_path(monkeypatch)
    directory, prompts = write_case_model(tmp_path, case), make_random_prompts(*[40] * 16)
    plain_model = load_model(directory)
    expected = np.array([compute_plain_logits(plain_model, x)[-1, LETTER_IDS] for x in prompts])
    actual = compute_letter_outputs(load_language_model(directory, "bfloat16"), prompts)[:, :-1]
    # The median excludes prompts in which rounding selects another expert.
    assert 1e-4 < np.median(np.abs(actual - expected)) < 0.1 * expected.std()
