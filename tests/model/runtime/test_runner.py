import concurrent.futures

import jax
import numpy as np
import pytest

from tests import tiny
from tests.model.helpers import compute_letter_outputs, load_language_model, make_random_prompts
from ucq_jax import Question
from ucq_jax.inference.evidence import collect_evidence
from ucq_jax.model.runtime import devices, packing
from ucq_jax.records import Dataset

LONG_QUESTION = Question("A long story. " * 100, ("yes", "no"))
PREFIX = make_random_prompts(300, seed=1)[0]


@pytest.fixture
def batch_lengths(monkeypatch):
    """A list that records the length of each packed batch."""
    lengths, pack_batch = [], packing.SequencePacker.pack_batch

    def record_length(packer, length, config):
        lengths.append(length)
        return pack_batch(packer, length, config)

    monkeypatch.setattr(packing.SequencePacker, "pack_batch", record_length)
    return lengths


@pytest.mark.parametrize("use_real_model", [False, True])
def test_logits_and_votes_are_batch_invariant(tiny_model, use_real_model):
    model = tiny.make_local_model(tiny.SMOLLM_MODEL_ID if use_real_model else tiny_model)
    questions = *tiny.make_questions(24), LONG_QUESTION
    batched = collect_evidence(model, Dataset("all", questions), "m")
    assert np.isfinite(batched.logits[batched.mask]).all()
    for rows in [0], [7], [24, 3, 12]:
        subset = collect_evidence(
            model, Dataset("some", tuple(questions[row] for row in rows)), "m"
        )
        num_options = subset.counts.shape[1]
        np.testing.assert_allclose(subset.logits, batched.logits[rows, :num_options], atol=1e-4)
        np.testing.assert_array_equal(subset.counts, batched.counts[rows, :num_options])


def test_cached_prefix_saves_batches_and_is_bitwise_identical(
    tiny_model, batch_lengths, monkeypatch
):
    # Different batch lengths can round differently.
    monkeypatch.setattr(devices, "CPU_BATCH_LENGTHS", (32,))
    prompts = make_random_prompts(20, 25, 30, prefix=PREFIX)
    cold = [compute_letter_outputs(load_language_model(tiny_model), [prompt]) for prompt in prompts]
    model = load_language_model(tiny_model)
    batch_lengths.clear()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        warm = [pool.submit(compute_letter_outputs, model, [p]).result() for p in prompts * 2]
    assert len(batch_lengths) == 320 // 32 + 5
    np.testing.assert_array_equal(warm, cold * 2)


def test_single_question_uses_one_short_batch(tiny_model, batch_lengths):
    model = load_language_model(tiny_model)
    for prompt in make_random_prompts(20, 25, prefix=PREFIX):
        compute_letter_outputs(model, [prompt])
    assert batch_lengths == [320, 32]


def test_abandoned_call_does_not_affect_later_calls(tiny_model):
    model, prompts = load_language_model(tiny_model), make_random_prompts(20, prefix=PREFIX)
    expected = compute_letter_outputs(model, prompts)
    abandoned = model.compute_letter_logits(make_random_prompts(*[300] * 10, seed=2))
    next(abandoned)
    np.testing.assert_array_equal(compute_letter_outputs(model, prompts), expected)


def test_cache_size_is_constant(tiny_model):
    model, live_bytes = load_language_model(tiny_model), []
    for seed in range(4):
        compute_letter_outputs(model, make_random_prompts(320, seed=seed))
        live_bytes.append(sum(array.nbytes for array in jax.live_arrays()))
    assert live_bytes[-1] <= live_bytes[0]


def test_batch_length_compiles_once(tmp_path, compile_events):
    # No other test has compiled this shape.
    model = load_language_model(tiny.write_model(tmp_path, intermediate_size=40))
    compute_letter_outputs(model, make_random_prompts(*[128] * 8))
    assert compile_events
    compile_events.clear()
    compute_letter_outputs(model, make_random_prompts(*[64] * 31, seed=1))
    assert not compile_events


def test_bfloat16_is_close_to_float32(tiny_model, monkeypatch):
    monkeypatch.setattr(devices, "CPU_BATCH_LENGTHS", (1024,))  # Compiles one shape per dtype.
    float32, bfloat16 = (
        tiny.collect_tiny_evidence(tiny_model, tiny.make_questions(20), dtype=dtype)
        for dtype in ("float32", "bfloat16")
    )
    error = np.abs(float32.logits[float32.mask] - bfloat16.logits[float32.mask])
    assert 1e-4 < error.max() < 0.1 * float32.logits[float32.mask].std()
