import copy
import math
import re

import numpy as np
import pytest
from scipy import special

import ucq_jax
from tests.inference.endpoint.helpers import collect_from_server, make_inference_config
from tests.inference.endpoint.mock_decision_apis import SERVED_MODEL, create_server
from tests.mock_server import Response, make_error_response
from ucq_jax.errors import EndpointError, InputError
from ucq_jax.inference.backend import InferenceContext, Prompt
from ucq_jax.inference.endpoint.backend import Endpoint
from ucq_jax.inference.endpoint.collectors.probabilities import compute_logits
from ucq_jax.inference.endpoint.registry import create_protocol
from ucq_jax.records import Question

PROBABILITIES = [0.1, 0.6, 0.3, 0.0]
UNUSED_URL = "http://127.0.0.1:9/v1"  # For configs from which no client is created.


@pytest.fixture(params=["decisions", "systemone"])
def protocol(request):
    return request.param


def get_fixed_probabilities(prompt, names):
    return PROBABILITIES


def test_one_request_per_question_gives_cached_logits(protocol, tmp_path):
    with create_server(get_fixed_probabilities) as server:
        first = collect_from_server(server, 5, protocol=protocol, cache_directory=tmp_path)
        assert len(server.requests) == 5
        second = collect_from_server(server, 5, protocol=protocol, cache_directory=tmp_path)
    assert len(server.requests) <= 6  # One request may identify the served model.
    np.testing.assert_allclose(np.exp(first.logits), [PROBABILITIES] * 5, atol=0.004)
    np.testing.assert_array_equal(first.logits, second.logits)
    assert first.served_model == SERVED_MODEL
    assert not first.notes


def test_changed_model_does_not_reuse_cached_probabilities(tmp_path):
    def collect_choices():
        evidence = collect_from_server(server, 3, protocol="systemone", cache_directory=tmp_path)
        return evidence.logits.argmax(1).tolist()

    overrides = []
    with create_server(get_fixed_probabilities, lambda _: overrides and overrides[0]) as server:
        assert collect_choices() == [1, 1, 1]
        answers = {"answer": {"choice": "D", "probabilities": {"D": 1.0}}}
        overrides.append(Response(200, {"model": "decider-2", "answers": answers}))
        assert collect_choices() == [3, 3, 3]


def test_prompts_that_differ_only_in_their_options_have_separate_requests():
    prompts = [Prompt("Text", tuple(texts), i, 1, "") for i, texts in enumerate(["abcd", "wxyz"])]
    with create_server(get_fixed_probabilities) as server:
        endpoint = Endpoint(make_inference_config(server.url, protocol="decisions"))
        endpoint.run_inference(prompts, InferenceContext(""))
    assert len(server.requests) == 2


def test_choice_of_the_server_wins_a_tie_after_rounding(protocol):
    with create_server(lambda *_: [0.249, 0.249, 0.253, 0.249]) as server:
        evidence = collect_from_server(server, 3, protocol=protocol)
    assert evidence.logits.argmax(1).tolist() == [2, 2, 2]


def test_one_hot_probabilities_are_noted():
    with create_server(lambda *_: [0.999, 0.001, 0, 0]) as server:
        [note] = collect_from_server(server, 2, protocol="decisions").notes
    assert "For 2 of 2 prompts, the server rounded all probabilities but one to 0" in note


def test_request_has_option_texts_and_system_message(protocol):
    with create_server(get_fixed_probabilities) as server:
        collect_from_server(server, 1, protocol=protocol, system="Be exact.")
    body = server.requests[0].body
    if protocol == "decisions":
        prompt, [question] = body["input"], body["questions"]
        assert question["choices"][1] == {"value": "B", "description": "two"}
    else:
        prompt, [question] = body["state"], body["questions"].values()
        assert question["criteria"] == {"A": "one", "B": "two", "C": "three", "D": "four"}
    assert "Sum 0?" in prompt
    assert question["instructions"].startswith("Be exact.")


def test_rotations_are_mapped_to_the_original_order(protocol):
    def prefer_text_two(prompt, names):
        return [0.97 if f"{name}. two" in prompt else 0.01 for name in names]

    with create_server(prefer_text_two) as server:
        evidence = collect_from_server(server, 1, protocol=protocol, rotations=4)
    assert len(server.requests) == 4
    np.testing.assert_allclose(np.exp(evidence.logits[0]), [0.01, 0.97, 0.01, 0.01], atol=1e-3)


def test_refusal_or_oversized_input_affects_only_its_question(protocol):
    with create_server(lambda prompt, _: None if "Sum 1?" in prompt else PROBABILITIES) as server:
        evidence = collect_from_server(server, 3, protocol=protocol)
    assert len(server.requests) == 3
    assert [bool(message) for message in evidence.error_messages] == [False, True, False]
    assert not evidence.counts[1].any()


@pytest.mark.parametrize(
    "fault",
    [
        make_error_response(429, "Rate limit"),
        Response(200, b'{"answers": '),
        *({"A": 0.2, "B": 0.2}, {"A": 1.5, "B": -0.5}, {"A": math.nan}, {"A": 0.5, "yes": 0.5}),
    ],
)
def test_server_fault_is_retried_and_is_not_evidence(fault):
    if isinstance(fault, dict):
        fault = Response(200, {"answers": {"answer": {"choice": "A", "probabilities": fault}}})
    faults = [fault]
    with create_server(get_fixed_probabilities, lambda _: faults and faults.pop()) as server:
        evidence = collect_from_server(server, 1, protocol="systemone")
    assert len(server.requests) == 2
    np.testing.assert_allclose(np.exp(evidence.logits[0]), PROBABILITIES, atol=0.004)


def test_letter_beyond_the_options_is_neither_evidence_nor_cached(tmp_path):
    faults = [Response(200, {"answers": {"answer": {"choice": "E", "probabilities": {"E": 1.0}}}})]
    with create_server(get_fixed_probabilities, lambda _: faults and faults.pop()) as server:
        evidence = collect_from_server(server, 1, protocol="systemone", cache_directory=tmp_path)
        rerun = collect_from_server(server, 1, protocol="systemone", cache_directory=tmp_path)
    assert "not in the request" in evidence.error_messages[0]
    np.testing.assert_allclose(np.exp(rerun.logits[0]), PROBABILITIES, atol=0.004)


def test_rejected_extra_field_stops_the_run(protocol):
    with (
        create_server(get_fixed_probabilities) as server,
        pytest.raises((InputError, EndpointError), match="top_k"),
    ):
        collect_from_server(server, protocol=protocol, request={"top_k": 1})
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"labels": tuple(map(str, range(256)))}, "at most 255 labels, not 256"),
        ({"logprobs": True}, "Remove --logprobs"),
        ({"constraint": "on"}, "Remove --constraint=on"),
        ({"answer_pattern": "(.)"}, "Remove --answer_pattern"),
        ({"request": {"questions": []}}, "may not set 'questions'"),
    ],
)
def test_invalid_config_is_refused(protocol, overrides, message):
    with pytest.raises(InputError, match=message):
        create_protocol(make_inference_config(UNUSED_URL, protocol=protocol, **overrides))


def test_255_labels_that_all_round_to_zero_keep_the_choice():
    labels = tuple(f"label {i}" for i in range(255))
    probabilities = special.softmax(0.1 * (np.arange(255) == 7))
    with create_server(lambda *_: probabilities) as server:
        endpoint = Endpoint(make_inference_config(server.url, protocol="decisions", labels=labels))
        result = endpoint.run_inference([Prompt("Text", labels, 0, 1, "")], InferenceContext(""))
    assert result.prompt_results[0].logits.argmax() == 7


def test_choice_wins_a_tie_and_zeros_rank_last():
    for fingerprint in range(50):
        logits = compute_logits(np.array([0.33, 0.33, 0.33, 1e-30, 0, 0]), 1, fingerprint)
        assert logits.argmax() == 1
        assert logits[3] > logits[4:].max() > -np.inf
        assert special.logsumexp(logits) == pytest.approx(0)


@pytest.mark.parametrize(
    ("probabilities", "expected"), [([1, 0, 0], 0.2 * 0.005 / 2), ([0.6, 0.4, 0], 0.002)]
)
def test_zero_is_imputed_from_the_top_probability(probabilities, expected):
    logits = compute_logits(np.array(probabilities, float), 0, 0)
    assert 0.99 * expected < np.exp(logits[-1]) < 1.1 * expected  # The jitter adds up to 10 %.


def test_coverage_is_exact_when_correct_options_round_to_zero():
    # With a constant in place of 0, every set would have all options, and coverage would be 1.
    rng, num_rows = np.random.default_rng(0), 4_000
    choices = np.where(rng.random(num_rows) < 0.7, 0, rng.integers(1, 4, num_rows))
    logits = np.array([compute_logits(np.eye(4)[c], c, row) for row, c in enumerate(choices)])
    scores = (1 - np.exp(logits[:, 0])).astype(np.float32)  # Option 0 is correct.
    threshold = np.sort(scores[:2_000])[math.ceil(2_001 * 0.9) - 1]
    standard_error = math.sqrt(2 * 0.9 * 0.1 / 2_000)
    assert np.mean(scores[2_000:] <= threshold) == pytest.approx(0.9, abs=3 * standard_error)


def test_predictor_with_labels_is_saved_and_predicts(protocol, tmp_path):
    labels = ("billing", "true", "İade")

    def prefer_label_in_text(prompt, names):
        index = int(re.search(r"Ticket (\d+)", prompt)[1]) % 3
        return [0.9 if name == labels[index] else 0.05 for name in names]

    questions = [Question(f"Ticket {i}", labels, i % 3) for i in range(42)]
    with create_server(prefer_label_in_text) as server:
        flags = {"endpoint": server.url, "protocol": protocol, "labels": labels, "models": ["m"]}
        ucq_jax.calibrate(questions[:40], out=str(tmp_path / "predictor.json"), **flags)
        predictor = ucq_jax.Predictor.load(tmp_path / "predictor.json")
        predictions = predictor.predict([copy.replace(q, answer=None) for q in questions[40:]])
    assert [prediction.answer for prediction in predictions] == ["true", "İade"]
    assert {request.path for request in server.requests} == {f"/v1/{protocol}"}
