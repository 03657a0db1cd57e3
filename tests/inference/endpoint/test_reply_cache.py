"""The reply cache is reused only for matching settings, and survives a killed process."""

import dataclasses
import json
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.inference.endpoint.helpers import (
    collect_from_server,
    get_votes,
    make_dataset,
    make_inference_config,
)
from tests.mock_server import MockServer, Response, make_error_response
from ucq_jax.errors import InputError
from ucq_jax.inference.endpoint.backend import Endpoint
from ucq_jax.inference.evidence import collect_evidence
from ucq_jax.records import Dataset
from ucq_jax.storage.reply_cache import CachedReply, ReplyCache, ReplyCacheEntry


def sample_reply(prompt, seed):
    return random.Random(seed).choice("AAAABBBCCD?")


@pytest.fixture
def server():
    with MockServer(sample_reply) as mock_server:
        yield mock_server


@pytest.mark.parametrize(
    "overrides",
    [
        {"model": "other"},
        {"prompt": "Pick one.\n{question}\n{options}"},
        {"shots": 1, "examples": make_dataset(9).questions[-1:]},
        {"temperature": 0.7},
        {"top_p": 0.9},
        {"max_tokens": 100},
        {"seed": 1},
        {"system": "Be brief."},
        {"request": {"top_k": 0}},
    ],
)
def test_changed_setting_neither_reuses_nor_deletes_replies(server, tmp_path, overrides):
    original = collect_from_server(server, cache_directory=tmp_path)
    server.reply = lambda prompt, seed: "D"
    changed = collect_from_server(server, cache_directory=tmp_path, **overrides)
    assert changed.counts[:, 3].tolist() == [20] * 3
    server.requests.clear()
    assert get_votes(collect_from_server(server, cache_directory=tmp_path)) == get_votes(original)
    assert not server.requests


def test_other_endpoint_does_not_reuse_replies(server, tmp_path):
    collect_from_server(server, cache_directory=tmp_path)
    with MockServer() as other:
        collect_from_server(other, cache_directory=tmp_path)
    assert len(other.seeds) == 60


@pytest.mark.parametrize(
    ("overrides", "num_requests"),
    [({"text": "New?"}, 1), ({"options": ("a", "b", "c", "d")}, 1), ({"answer": 3}, 0)],
)
def test_only_changed_question_is_requested_again(tmp_path, overrides, num_requests):
    first, *other_questions = make_dataset(3).questions
    edited = Dataset("renamed", (*other_questions, dataclasses.replace(first, **overrides)))
    with MockServer() as server:
        collect_from_server(server, cache_directory=tmp_path)
        collect_evidence(
            Endpoint(make_inference_config(server.url)),
            edited,
            "relabeled",
            cache_directory=tmp_path,
        )
    assert len(server.requests) == 3 + num_requests


def test_equivalent_settings_reuse_replies(server, tmp_path):
    collect_from_server(server, cache_directory=tmp_path, request={"a": 1, "b": 2})
    server.requests.clear()
    collect_from_server(
        server,
        cache_directory=tmp_path,
        request={"b": 2, "a": 1},
        temperature=1,
        endpoint=server.url + "/",
    )
    assert not server.requests


def test_each_sample_is_requested_once_across_limits_and_sample_sizes(server, tmp_path):
    with MockServer(sample_reply) as reference:
        for num_questions, samples in [(3, 10), (5, 30), (2, 4), (6, 20), (5, 30)]:
            cached = collect_from_server(
                server, num_questions, cache_directory=tmp_path, samples=samples
            )
            expected = collect_from_server(reference, num_questions, samples=samples)
            assert get_votes(cached) == get_votes(expected)
    assert sorted(server.seeds) == sorted(set(reference.seeds))


@pytest.mark.parametrize(
    "corrupt_line",
    [b'{"question": "ab', b"\0\0\xff\n", b'{"question":"a","first":0,"replies":[[1,0]]}'],
)
def test_corrupt_line_loses_only_its_replies(tmp_path, corrupt_line):
    with MockServer() as server:
        original = collect_from_server(server, cache_directory=tmp_path)
        [path] = tmp_path.glob("replies/*")
        corrupt_content = b"".join(path.read_bytes().splitlines(keepends=True)[:-1]) + corrupt_line
        path.write_bytes(corrupt_content)
        for _ in range(2):
            resumed = collect_from_server(server, cache_directory=tmp_path)
            assert get_votes(resumed) == get_votes(original)
    assert len(server.requests) == 3 + 1
    assert path.read_bytes().startswith(corrupt_content)


@pytest.mark.parametrize(
    ("header", "message"),
    [({"format": "ucq_jax replies", "version": 4}, "version 4"), ([], "not a file of stored")],
)
def test_newer_or_unknown_format_raises_and_is_unmodified(server, tmp_path, header, message):
    collect_from_server(server, cache_directory=tmp_path)
    [path] = tmp_path.glob("replies/*")
    path.write_text(json.dumps(header))
    with pytest.raises(InputError, match=message):
        collect_from_server(server, cache_directory=tmp_path)
    assert json.loads(path.read_text()) == header


@pytest.mark.parametrize("length", [0, 30])
def test_truncated_header_does_not_disable_cache(tmp_path, length):
    with MockServer() as server:
        collect_from_server(server, cache_directory=tmp_path)
        [path] = tmp_path.glob("replies/*")
        path.write_bytes(path.read_bytes()[:length])
        for _ in range(2):
            collect_from_server(server, cache_directory=tmp_path)
    assert len(server.requests) == 3 + 3


def test_concurrent_writers_lose_no_line(tmp_path):
    # Each append reopens the file, so threads race as processes do.
    url, num_writers = "http://127.0.0.1/v1", 8
    barrier = threading.Barrier(num_writers)
    long_reply = (CachedReply("A" * 20_000, False),)  # Longer than a file's buffer.

    def append_entries(writer_index):
        cache = ReplyCache(tmp_path, url, make_inference_config(url))
        barrier.wait()
        for i in range(40):
            cache.append(
                ReplyCacheEntry(key=str(writer_index), first_sample_index=i, replies=long_reply)
            )

    with ThreadPoolExecutor(num_writers) as pool:
        list(pool.map(append_entries, range(num_writers)))
    actual = [
        (entry.key, entry.first_sample_index)
        for entry in ReplyCache(tmp_path, url, make_inference_config(url)).read()
    ]
    assert sorted(actual) == [
        (str(writer_index), i) for writer_index in range(num_writers) for i in range(40)
    ]


def test_resume_repeats_request_boundaries_for_per_request_seeding(tmp_path):
    def build_request_seeded_response(request):
        if request.body.get("n", 1) > 6:
            return make_error_response(400, "n must be at most 6")
        letters = random.Random(request.body["seed"]).choices("ABCD?", k=request.body.get("n", 1))
        return Response(200, {"choices": [{"message": {"content": x}} for x in letters]})

    with MockServer(intercept=build_request_seeded_response) as server:
        original = collect_from_server(server, 8, cache_directory=tmp_path)
        [path] = tmp_path.glob("replies/*")
        path.write_text("".join(path.read_text().splitlines(keepends=True)[::2]))
        resumed = collect_from_server(server, 8, cache_directory=tmp_path)
    assert get_votes(resumed) == get_votes(original)


def start_inference_process(server, num_questions, cache_directory):
    arguments = [server.url, str(num_questions), str(cache_directory)]
    command = [sys.executable, "-m", "tests.inference.endpoint.helpers", *arguments]
    return subprocess.Popen(command, cwd=Path(__file__).parents[3], stderr=subprocess.PIPE)


def count_cached_replies(cache_directory):
    [path] = cache_directory.glob("replies/*")
    complete_lines = path.read_text().split("\n")[1:-1]
    return sum(len(json.loads(line)["replies"]) for line in complete_lines)


def test_run_survives_transient_errors_and_sigkill(tmp_path):
    rng, halfway, killed = random.Random(0), threading.Event(), threading.Event()

    def select_reply(prompt, seed):
        return "ABCD"[seed * seed // 7 % 4] if seed % 101 else "?"

    def sample_transient_error(request):
        if len(server.seeds) > 1_500:
            halfway.set()
        if len(server.seeds) > 2_200:
            killed.wait(300)  # Prevents the child from finishing before SIGKILL.
        return rng.random() < 0.2 and make_error_response(rng.choice([429, 500, 503]), "Try again")

    with MockServer(select_reply, intercept=sample_transient_error) as server:
        with start_inference_process(server, 150, tmp_path) as child:
            reached = halfway.wait(300)
            child.kill()
        killed.set()
        assert reached
        assert child.returncode == -signal.SIGKILL
        num_cached = count_cached_replies(tmp_path)
        resumed = collect_from_server(server, 150, cache_directory=tmp_path)
    with MockServer(select_reply) as reference:
        uninterrupted = collect_from_server(reference, 150)
    assert resumed.counts.sum(1).tolist() == [20] * 150
    assert get_votes(resumed) == get_votes(uninterrupted)
    assert 1_000 < num_cached < 3_000
    # Only the requests in flight at SIGKILL are sent twice.
    assert len(server.seeds) - len(reference.seeds) <= 16 * 20


def test_sigint_exits_without_waiting_and_preserves_replies(tmp_path):
    blocked, released = threading.Event(), threading.Event()

    def wait_after_first_request(request):
        if len(server.requests) > 1:
            blocked.set()
            released.wait()

    with (
        MockServer(intercept=wait_after_first_request) as server,
        start_inference_process(server, 50, tmp_path) as child,
    ):
        try:
            assert blocked.wait(120)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=60)[1].endswith(b"KeyboardInterrupt\n")
        finally:
            child.kill()
            released.set()
    assert count_cached_replies(tmp_path) == 20


def test_interrupted_endpoint_stops_requests_and_is_reusable(server, tmp_path):
    def send_sigint(description, num_finished, num_prompts):
        if num_finished == 5:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    endpoint = Endpoint(make_inference_config(server.url), concurrency=2)
    with pytest.raises(KeyboardInterrupt):
        collect_evidence(
            endpoint, make_dataset(1000), "m", cache_directory=tmp_path, progress=send_sigint
        )
    server.requests.clear()
    evidence = collect_evidence(endpoint, make_dataset(40), "m", cache_directory=tmp_path)
    assert evidence.counts.sum() == 40 * 20
    requested_prompts = {request.body["messages"][0]["content"] for request in server.requests}
    assert len(requested_prompts) <= 40
