"""SIGKILL, SIGINT or a full disk leaves no partial file, and rerunning the command resumes."""

import re
import signal

import numpy as np
import pytest

import ucq_jax
from tests import tiny

# The real command, which receives a signal just before it caches its third batch.
INTERRUPTED_RUN_SCRIPT = """
import os, runpy
from ucq_jax.storage.logit_cache import LogitCache

batch_numbers, original_append = iter(range(1, 99)), LogitCache.append
def append(self, results):
    if next(batch_numbers) == 3:
        os.kill(os.getpid(), {signal})
    original_append(self, results)
LogitCache.append = append
runpy.run_module("launch.run", run_name="__main__")
"""
# A write beyond this size fails, as it does on a full disk.
FULL_DISK_SCRIPT = """
import resource, runpy
resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
runpy.run_module("launch.run", run_name="__main__")
"""
QUESTIONS = tiny.make_questions(200)


@pytest.fixture
def flags(tiny_model, tmp_path):
    tiny.write_questions(tmp_path / "sums.csv", QUESTIONS)
    # The report of `logit` compiles no simulation of votes.
    return f"--models={tiny_model}", "--datasets=sums.csv", "--methods=logit", "--out=out"


@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_resumed_run_produces_the_same_evidence(
    run_python, launch, flags, tiny_model, tmp_path, signal_number, status
):
    script = INTERRUPTED_RUN_SCRIPT.format(signal=int(signal_number))
    run_python("-c", script, *flags, cwd=tmp_path, status=status)
    assert not (tmp_path / "out/evidence").exists()
    output = launch("run", *flags)
    assert 0 < int(re.search(r"stored logits of (\d+) of 200", output)[1]) < 200
    resumed = ucq_jax.read_evidence(tmp_path / "out/evidence/tiny__sums.parquet")
    uninterrupted = tiny.collect_tiny_evidence(tiny_model, QUESTIONS)
    np.testing.assert_allclose(resumed.logits, uninterrupted.logits, atol=1e-5)
    np.testing.assert_array_equal(resumed.counts, uninterrupted.counts)


def test_full_disk_preserves_cached_logits_and_leaves_no_partial_file(
    run_python, launch, flags, tmp_path
):
    read_only_cache = {"jax_persistent_cache_min_compile_time_secs": 1e9}
    output = run_python("-c", FULL_DISK_SCRIPT, *flags, cwd=tmp_path, status=1, **read_only_cache)
    assert re.fullmatch(r"Error: out/\S+: File too large\. .* are kept\.", output.splitlines()[-1])
    assert not [*tmp_path.glob("out/**/*.partial"), *tmp_path.glob("out/report.html")]
    assert "reusing the stored logits" in launch("run", *flags)
