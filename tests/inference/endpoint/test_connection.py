"""API keys, redaction and retries. These tests connect only to sockets that they create."""

import itertools
import json
import logging
import socket
import string
import traceback
import types
from urllib.parse import quote

import hypothesis
import pytest
from hypothesis import strategies

from tests.inference.endpoint.helpers import (
    collect_from_server,
    make_dataset,
    make_inference_config,
)
from tests.mock_server import DISCONNECT, MockServer, Response, make_error_response
from ucq_jax.errors import EndpointError, InputError
from ucq_jax.inference.endpoint import auth, retry
from ucq_jax.inference.endpoint.backend import Endpoint
from ucq_jax.inference.endpoint.redaction import Redactor
from ucq_jax.inference.evidence import collect_evidence

KEY = "sk-test-0123456789abcdef"


@pytest.fixture(autouse=True)
def key_variables(monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY + "\n")
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", f"secret-{name}")
    monkeypatch.setenv("TYPESAFE_API_KEY", "secret-TYPESAFE")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: secret-1\nX-Team: secret-2")


@pytest.mark.parametrize(
    ("url", "key"),
    [
        ("https://api.openai.com/v1", "secret-API_KEY"),
        ("https://eu.api.openai.com/v1", "secret-API_KEY"),
        ("https://api.typesafe.ai/v1", "secret-TYPESAFE"),
        ("https://api.typesafe.ai.example/v1", auth.PLACEHOLDER_KEY),
        ("https://api.openai.com.example/v1", auth.PLACEHOLDER_KEY),
        ("https://api.openai.com:8443/v1", auth.PLACEHOLDER_KEY),
        ("https://host.example/https://api.openai.com/", auth.PLACEHOLDER_KEY),
    ],
)
def test_vendor_key_is_selected_only_for_vendor_hosts(url, key):
    assert auth.resolve_api_key(url, None) == key
    assert auth.resolve_api_key(url, "MY_KEY") == KEY


@pytest.mark.parametrize(("name", "key"), [(None, auth.PLACEHOLDER_KEY), ("MY_KEY", KEY)])
def test_third_party_host_receives_no_openai_variables(name, key):
    with MockServer() as server:
        collect_from_server(server, 1, api_key_env=name)
    [request] = server.requests
    assert request.headers["authorization"] == f"Bearer {key}"
    assert "secret" not in str(request)


@pytest.mark.parametrize("name", [KEY, "BROKEN_KEY"])
def test_missing_or_malformed_key_raises_without_leaking(name, monkeypatch):
    monkeypatch.setenv("BROKEN_KEY", f"{KEY}\nmore")
    with pytest.raises(InputError, match="--api_key_env") as exc_info:
        auth.resolve_api_key("http://127.0.0.1/v1", name)
    assert KEY not in str(exc_info.value)


@pytest.mark.parametrize(
    "url",
    [
        f"http://me:{KEY}@127.0.0.1/v1",
        f"http://127.0.0.1/v1?key={KEY}",
        f"http://127.0.0.1:{KEY}/v1",
        *["", "127.0.0.1:8080", "ftp://127.0.0.1", "http://", "http://[", "http://127.0.0.1/v 1"],
    ],
)
def test_invalid_url_raises_without_leaking_credentials(url):
    with pytest.raises(InputError, match="--endpoint") as exc_info:
        Endpoint(make_inference_config(url))
    assert KEY not in str(exc_info.value)


@pytest.mark.parametrize("suffix", ["/", "/chat/completions"])
def test_url_may_include_trailing_slash_or_path(suffix):
    with MockServer() as server:
        assert collect_from_server(server, 1, endpoint=server.url + suffix).counts.sum() == 20


def test_redirects_are_not_followed():
    with MockServer() as target_server:
        redirect = Response(307, b"", (("location", f"{target_server.url}/chat/completions"),))
        server = MockServer(intercept=lambda request: redirect)
        with server, pytest.raises(InputError, match=f"redirects to {target_server.url}"):
            collect_from_server(server, api_key_env="MY_KEY")
    assert not target_server.requests


@pytest.mark.parametrize(
    "response",
    [
        make_error_response(401, f"Incorrect API key provided: {KEY}"),
        make_error_response(400, "x" * 490 + KEY),
        Response(403, f"<html>\x1b[2J{KEY}</html>".encode()),
        Response(200, {"error": {"code": 401, "message": f"Bad key {KEY}"}}),
    ],
)
def test_echoed_key_is_redacted_from_errors_logs_and_cache(response, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    server = MockServer(lambda prompt, seed: f"A. {KEY}")
    server.intercept = lambda request: len(server.requests) > 1 and response
    with server, pytest.raises(InputError, match=r"\[key\]") as exc_info:
        collect_from_server(server, cache_directory=tmp_path, api_key_env="MY_KEY")
    [cache_text] = [path.read_text() for path in tmp_path.glob("replies/*")]
    assert "A. [key]" in cache_text
    assert KEY[:9] not in "".join(
        [*traceback.format_exception(exc_info.value), caplog.text, cache_text]
    )
    assert str(exc_info.value).isprintable()


@hypothesis.settings(derandomize=True, max_examples=40, deadline=None)
@hypothesis.given(strategies.text(string.punctuation + "aZ0", min_size=4, max_size=20))
def test_secret_is_redacted_in_every_encoding(suffix):
    secret = f"sk-9{suffix}"
    encodings = [
        secret,
        quote(secret, safe=""),
        quote(quote(secret, safe="")),
        json.dumps(secret)[1:-1].replace("/", "\\/"),
        json.dumps(json.dumps(secret)[1:-1])[1:-1],
        "".join(f"\\u{ord(character):04X}" for character in secret),
    ]
    for encoded in encodings:
        assert Redactor(secret, {}).redact_message(f"Bad {encoded} here").startswith("Bad [key]")
        redacted = Redactor("A", {"auth": [{"token": secret}]}).redact_message(
            f"A bad {encoded} here"
        )
        assert redacted.startswith("A bad [a value of --request]")


def test_request_value_is_redacted_from_errors_but_not_replies():
    extra_fields = {"user": "hunter2/hunter2", "choice": ["The answer is C"]}
    with MockServer(lambda prompt, seed: "The answer is C") as server:
        evidence = collect_from_server(server, 1, request=extra_fields)
        assert evidence.counts.tolist() == [[0, 0, 20, 0]]
        server.intercept = lambda request: make_error_response(
            401, f"Rejected: {request.body['user']}"
        )
        with pytest.raises(InputError, match=r"Rejected: \[a value of --request\]"):
            collect_from_server(server, 1, request=extra_fields)


@pytest.mark.parametrize("mapping_type", [frozendict, types.MappingProxyType])
def test_request_mapping_of_any_type_is_sent_and_redacted(mapping_type):
    secret = "hunter2/hunter2"
    extra_fields = mapping_type({"tags": (mapping_type({"user": secret}),)})
    server = MockServer(intercept=lambda r: make_error_response(401, f"Rejected: {secret}"))
    with server, pytest.raises(InputError, match=r"Rejected: \[a value of --request\]") as exc_info:
        collect_from_server(server, 1, request=extra_fields)
    assert secret not in str(exc_info.value)
    assert server.requests[0].body["tags"] == [{"user": secret}]


def test_error_includes_upstream_provider_message():
    response = make_error_response(
        402, "Provider returned error", metadata={"raw": '{"detail": "No credit"}'}
    )
    with MockServer(intercept=lambda r: response) as server, pytest.raises(InputError) as exc_info:
        collect_from_server(server)
    assert "No credit" in str(exc_info.value)


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (
            make_error_response(401, "Incorrect API key"),
            "401 for 'm': Incorrect API key. Check the key",
        ),
        (
            make_error_response(404, "The model does not exist"),
            "The model does not exist. Check --models",
        ),
        (make_error_response(429, "Quota exceeded", code="insufficient_quota"), "Quota exceeded"),
        (Response(404, {"error": "model 'm' not found"}), "model 'm' not found"),
        (Response(200, b"<html>Sign in</html>"), "no chat completion: <html>Sign in"),
        (make_error_response(400, "Invalid value for 'max_tokens'"), "Invalid value"),
    ],
)
def test_permanent_error_raises_immediately_with_server_message(response, message):
    server = MockServer(intercept=lambda request: response)
    with server, pytest.raises(InputError, match=message) as exc_info:
        collect_from_server(server, 100)
    assert len(server.requests) == 1
    # Only a rejected field is the caller's error.
    assert isinstance(exc_info.value, EndpointError) == (response.status != 400)


def test_transient_errors_are_retried():
    failures = iter(
        [DISCONNECT, *(make_error_response(status, "Busy") for status in (408, 429, 500, 503, 529))]
    )
    with MockServer(intercept=lambda request: next(failures, None)) as server:
        assert collect_from_server(server, 1).counts.sum() == 20
    assert len(server.requests) == 7


@pytest.mark.parametrize("header", [("retry-after-ms", "7"), ("retry-after", "0.007")])
def test_rate_limit_is_retried_with_retry_after_delay(header, caplog):
    caplog.set_level(logging.DEBUG, "ucq_jax")
    responses = itertools.repeat(make_error_response(429, "Slow down", headers=[header]), 15)
    with MockServer(intercept=lambda request: next(responses, None)) as server:
        assert collect_from_server(server, 1).counts.sum() == 20
    assert caplog.text.count("Retrying in 0.007 s") == 15


@pytest.mark.parametrize("retry_after", ["86400", "Fri, 01 Jan 2100 00:00:00 GMT"])
def test_excessive_retry_after_raises_immediately(retry_after):
    response = make_error_response(429, "Come back later", headers=[("retry-after", retry_after)])
    server = MockServer(intercept=lambda request: response)
    with server, pytest.raises(EndpointError, match="Come back later"):
        collect_from_server(server)
    assert len(server.requests) == 1


def test_persistent_outage_raises_after_retry_timeout(monkeypatch):
    monkeypatch.setattr(retry, "RETRY_TIMEOUT_SECONDS", 0)
    server = MockServer(
        intercept=lambda r: len(server.requests) > 1 and make_error_response(503, "Out of order")
    )
    with server, pytest.raises(EndpointError, match="Out of order"):
        collect_from_server(server, concurrency=1)
    assert len(server.requests) == 2


def test_only_a_rate_limit_extends_the_timeout_before_the_first_success(monkeypatch):
    monkeypatch.setattr(retry, "INITIAL_RETRY_TIMEOUT_SECONDS", 0)
    failures = iter([make_error_response(429, "Slow down"), make_error_response(503, "Busy")])
    server = MockServer(intercept=lambda request: next(failures, None))
    with server, pytest.raises(EndpointError, match="Busy"):
        collect_from_server(server, 1)


def test_each_success_restarts_the_retry_timeout(monkeypatch):
    server = MockServer(
        intercept=lambda r: len(server.requests) % 2 and make_error_response(503, "Busy")
    )
    clock = types.SimpleNamespace(monotonic=lambda: 100.0 * len(server.requests))
    monkeypatch.setattr(retry, "time", clock)
    with server:
        assert collect_from_server(server, 3, concurrency=1).counts.sum() == 60


def test_connection_failure_error_names_url(monkeypatch):
    monkeypatch.setattr(retry, "INITIAL_RETRY_TIMEOUT_SECONDS", 0)
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{bound_socket.getsockname()[1]}/v1"
        with pytest.raises(EndpointError, match=f"No valid response from {url}"):
            collect_evidence(Endpoint(make_inference_config(url)), make_dataset(1), "m")
