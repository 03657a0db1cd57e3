"""Integration tests with a llama.cpp server for SmolLM2-135M-Instruct at UCQ_TEST_ENDPOINT."""

import os

import numpy as np
import pytest
from scipy.special import softmax

from tests.inference.endpoint.helpers import get_votes, make_inference_config
from ucq_jax.errors import InputError
from ucq_jax.inference.endpoint.backend import Endpoint
from ucq_jax.inference.evidence import collect_evidence
from ucq_jax.inference.label_codes import render_coded_prompt
from ucq_jax.prompting.prompts import DEFAULT_PROMPT, LABEL_PROMPT, render_prompt
from ucq_jax.records import Dataset, InferenceConfig, Question
lazy from ucq_jax.inference.local import LocalModel

URL = os.environ.get("UCQ_TEST_ENDPOINT", "")
pytestmark = pytest.mark.skipif(
    not URL, reason="UCQ_TEST_ENDPOINT does not name a llama.cpp server (see docs/endpoints.md)"
)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LETTER_GRAMMAR_FIELDS = {"grammar": "root ::= [A-D]", "top_k": 0, "min_p": 0}
QUESTIONS = Dataset(
    "facts",
    (
        Question("What is the capital of France?", ("Rome", "Paris", "Oslo", "Lima"), 1),
        Question("Which animal barks?", ("The dog", "The cat", "The cow", "The owl"), 0),
        Question("What colour is snow?", ("Red", "Green", "Black", "White"), 3),
    ),
)
# The server processes a prompt again whenever it switches questions, so sampling tests use one.
FIRST_QUESTION = Dataset("facts", QUESTIONS.questions[:1])


def make_endpoint(**overrides):
    return Endpoint(make_inference_config(URL, model=MODEL, **overrides), concurrency=4)


@pytest.fixture(scope="module")
def flax_evidence():
    local_model = LocalModel(
        InferenceConfig(source="local", model=MODEL, dtype="float32", prompt=DEFAULT_PROMPT)
    )
    return collect_evidence(local_model, QUESTIONS, "flax")


def test_log_probabilities_match_flax_model(flax_evidence):
    # These sampling settings would distort the probabilities if they reached the server.
    evidence = collect_evidence(
        make_endpoint(logprobs=True, temperature=0.2, top_p=0.5), QUESTIONS, "llama"
    )
    # The server's values include token variants such as " A", which the Flax model excludes.
    np.testing.assert_allclose(
        softmax(evidence.logits, 1), softmax(flax_evidence.logits, 1), atol=0.01
    )
    np.testing.assert_allclose(evidence.letter_mass, flax_evidence.letter_mass, atol=0.02)
    assert evidence.served_model


def test_vote_frequencies_match_flax_probabilities(flax_evidence):
    probabilities = softmax(flax_evidence.logits[:1], axis=1)
    num_samples = 300
    evidence = collect_evidence(
        make_endpoint(samples=num_samples, max_tokens=1, request=LETTER_GRAMMAR_FIELDS),
        FIRST_QUESTION,
        "llama",
    )
    assert not evidence.invalid.any()
    standard_error = np.sqrt(probabilities * (1 - probabilities) / num_samples)
    np.testing.assert_array_less(
        abs(evidence.counts / num_samples - probabilities), 4 * standard_error
    )
    # The tolerance is tight enough to reject a uniform distribution.
    assert (abs(0.25 - probabilities) > 4 * standard_error).any()


def test_extending_cached_samples_matches_single_run(tmp_path):
    def collect_votes(samples, cache_directory):
        endpoint = make_endpoint(samples=samples, max_tokens=1, request=LETTER_GRAMMAR_FIELDS)
        evidence = collect_evidence(endpoint, FIRST_QUESTION, "m", cache_directory=cache_directory)
        assert evidence.counts.sum() == samples
        return get_votes(evidence)

    collect_votes(9, tmp_path)
    assert collect_votes(30, tmp_path) == collect_votes(30, None)


def test_unconstrained_replies_give_votes():
    assert collect_evidence(make_endpoint(samples=4), QUESTIONS, "llama").counts.any(axis=1).all()


def test_automatic_constraint_makes_every_reply_an_option():
    labels = ("card_arrival", "card_linking", 'café "au lait"')
    endpoint = make_endpoint(samples=4, labels=labels, prompt=LABEL_PROMPT, constraint="auto")
    dataset = Dataset("texts", (Question("My card has not arrived.", labels, 0),))
    evidence = collect_evidence(endpoint, dataset, "llama")
    assert evidence.inference_config.constraint == "on"
    assert (evidence.counts.sum(1).tolist(), evidence.invalid.tolist()) == ([4], [0])


@pytest.fixture(scope="module")
def flax_text_model():
    return LocalModel(
        InferenceConfig("local", MODEL, dtype="float32", prompt="{question}", scoring="text")
    )


@pytest.mark.parametrize("labels", [("positive", "negative"), ("card_arrival", "card_linking")])
def test_label_probabilities_match_flax_model(flax_text_model, labels):
    texts = "I love it.", "My card has not arrived."
    dataset = Dataset("texts", tuple(Question(text, labels, 0) for text in texts))
    endpoint = make_endpoint(logprobs=True, labels=labels, prompt=LABEL_PROMPT)
    evidence = collect_evidence(endpoint, dataset, "llama")
    config = evidence.inference_config
    assert config.label_codes == (labels[0] == "card_arrival")
    render = render_coded_prompt if config.label_codes else render_prompt
    # The probability of each option is the sum over these two tokens.
    tokens = ("A", "B", "a", "b") if config.label_codes else (*labels, *map(str.title, labels))
    questions = tuple(Question(render(q, config), tokens, 0) for q in dataset.questions)
    reference = collect_evidence(flax_text_model, Dataset("d", questions), "flax")
    expected = np.exp(reference.logits).reshape(-1, 2, 2).sum(1)
    np.testing.assert_allclose(softmax(evidence.logits, 1), softmax(np.log(expected), 1), atol=0.05)


def test_invalid_field_raises_with_server_message():
    with pytest.raises(InputError, match="Invalid tool_choice"):
        collect_evidence(make_endpoint(request={"tool_choice": "nonsense"}), QUESTIONS, "llama")


def test_question_over_context_length_records_error_and_run_continues():
    long_question = Question("Which? " * 40_000, ("This", "That"), 0)
    dataset = Dataset("facts", (long_question, *QUESTIONS.questions))
    evidence = collect_evidence(make_endpoint(logprobs=True), dataset, "llama")
    assert "context" in evidence.error_messages[0]
    assert evidence.counts.sum(1).tolist() == [0, 20, 20, 20]
