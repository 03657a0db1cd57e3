"""`constraint` uses a JSON schema only where the model needs it and the server enforces it."""

import json
import time

import pytest

from tests.inference.endpoint.helpers import (
    collect_from_server,
    get_prompt,
    get_votes,
    make_inference_config,
    make_prompts,
)
from tests.mock_server import MockServer, Response, make_error_response
from ucq_jax.errors import DeadlineExceededError, InputError
from ucq_jax.inference.backend import InferenceContext
from ucq_jax.inference.endpoint.backend import Endpoint
from ucq_jax.inference.endpoint.constraint import decode_constrained_reply

PROSE = "Let me think about this"


def enforce_schema(request):
    """Answers a constrained request with the second value of its enum."""
    if response_format := request.body.get("response_format"):
        names = response_format["json_schema"]["schema"]["properties"]["answer"]["enum"]
        choice = {"message": {"content": json.dumps({"answer": names[1]}, indent=2)}}
        return Response(200, {"choices": [choice] * request.body.get("n", 1)})
    return None


def count_constrained(server):
    return sum("response_format" in request.body for request in server.requests)


@pytest.mark.parametrize("reply", ["C", " c.", "**C**"])
def test_bare_answers_cost_no_extra_request_and_share_the_free_cache(reply, tmp_path):
    with MockServer(lambda *_: reply, intercept=enforce_schema) as server:
        evidence = collect_from_server(server, 7, constraint="auto", cache_directory=tmp_path)
        collect_from_server(server, 7, constraint="off", cache_directory=tmp_path)
    assert evidence.inference_config.constraint == "off"
    assert (len(server.requests), count_constrained(server)) == (7, 0)


@pytest.mark.parametrize(
    "reply", [PROSE, "The answer is C", {"message": {"content": PROSE}, "finish_reason": "length"}]
)
def test_other_replies_enable_the_schema_for_all_questions(reply, tmp_path):
    with MockServer(lambda *_: reply, intercept=enforce_schema) as server:
        for _ in range(2):  # The rerun makes the same choice from the cache.
            evidence = collect_from_server(server, 7, constraint="auto", cache_directory=tmp_path)
            assert evidence.inference_config.constraint == "on"
            assert get_votes(evidence) == ([[0, 20, 0, 0]] * 7, [0] * 7)
    assert count_constrained(server) == 7
    assert server.requests[-1].body["max_tokens"] == 16 + 24


def test_refusals_among_bare_answers_do_not_enable_the_schema():
    refusal = {"message": {"content": None, "refusal": "No."}}
    with MockServer(lambda _, seed: "C" if seed % 2 else refusal) as server:
        collect_from_server(server, 1, constraint="auto")
    assert not count_constrained(server)


def test_constrained_trial_reuses_the_detected_limit_on_n():
    def limit_n(request):
        if request.body["n"] > 10:
            return make_error_response(400, "n must be at most 10")
        return enforce_schema(request)

    with MockServer(lambda *_: PROSE, intercept=limit_n) as server:
        collect_from_server(server, 1, constraint="auto")
    assert count_constrained(server) == 2


def test_deadline_in_constrained_trial_leaves_the_constraint_unresolved():
    retry_later = make_error_response(429, "Later", headers=[("retry-after", "100")])
    server = MockServer(
        lambda *_: PROSE, intercept=lambda r: "response_format" in r.body and retry_later
    )
    endpoint = Endpoint(make_inference_config(server.url, constraint="auto"))
    context = InferenceContext("test", deadline=time.monotonic() + 0.3)
    with server, pytest.raises(DeadlineExceededError):
        endpoint.run_inference(make_prompts(1), context)
    assert endpoint.inference_config.constraint == "auto"


@pytest.mark.parametrize("unconstrained_reply", ["C", "The answer is C"])
def test_schema_that_is_enforced_for_only_some_prompts_is_not_used(unconstrained_reply):
    server = MockServer(
        lambda prompt, _: unconstrained_reply if "Sum 0?" in prompt else PROSE,
        intercept=lambda r: "Sum 0?" not in get_prompt(r) and enforce_schema(r),
    )
    with server:
        evidence = collect_from_server(server, 2, constraint="auto")
    assert evidence.inference_config.constraint == "off"


def test_truncated_json_is_not_reported_as_a_schema_violation():
    reply = {"message": {"content": '{"answer": "'}, "finish_reason": "length"}
    with MockServer(lambda *_: reply) as server:
        [note] = collect_from_server(server, 1, constraint="on").notes
    assert "truncated 40 of the 40" in note


@pytest.mark.parametrize(
    "response", [None, make_error_response(400, "Bad response_format"), Response(422, b"No")]
)
def test_ignored_or_rejected_schema_is_not_used(response):
    server = MockServer(
        lambda *_: "The answer is C", intercept=lambda r: "response_format" in r.body and response
    )
    with server:
        evidence = collect_from_server(server, 7, constraint="auto")
    assert evidence.inference_config.constraint == "off"
    assert get_votes(evidence) == ([[0, 0, 20, 0]] * 7, [0] * 7)
    assert len(server.requests) - count_constrained(server) == 7


def test_forced_constraint_reports_a_server_that_does_not_enforce_it():
    with MockServer(lambda *_: '{"answer": "Z"}') as server:
        evidence = collect_from_server(server, 1, constraint="on")
        server.intercept = lambda request: make_error_response(400, "Bad response_format")
        with pytest.raises(InputError, match="--constraint=off"):
            collect_from_server(server, 1, constraint="on")
    assert get_votes(evidence) == ([[0, 0, 0, 0]], [40])
    assert evidence.invalid_replies.tolist() == ['{"answer": "Z"}']
    assert "did not enforce the schema" in evidence.notes[0]


def test_own_grammar_excludes_the_schema():
    request = {"grammar": "root ::= [A-D]"}
    with MockServer(lambda *_: PROSE, intercept=enforce_schema) as server:
        collect_from_server(server, 1, constraint="auto", request=request)
        with pytest.raises(InputError, match="conflicts with the --request field 'grammar'"):
            collect_from_server(server, 1, constraint="on", request=request)
    assert not count_constrained(server)


def test_free_replies_of_format_version_2_stay_in_use(tmp_path):
    with MockServer(lambda *_: "The answer is C", intercept=enforce_schema) as server:
        collect_from_server(server, cache_directory=tmp_path)
        [path] = tmp_path.glob("replies/*")
        path.write_text(path.read_text().replace('"version": 3', '"version": 2'))
        collect_from_server(server, constraint="auto", cache_directory=tmp_path)
    assert len(server.requests) == 3


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"answer":"a"}', 0),
        ('{\n  "answer": "a b"\n \t \t', 1),
        ('{"answer": "\\u00e9 \\"x\\""}', 2),
        ('{"answer": "a', None),
        ('{"answer": "a", "answer": "a b"}', None),
        ('{"answer": "\\x"}', None),
    ],
)
def test_constrained_reply_is_decoded_exactly(text, expected):
    assert decode_constrained_reply(text, ("a", "a b", 'é "x"')) == expected
