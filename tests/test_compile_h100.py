"""XLA's H100 programs for the shapes of the paper's six models and of four newer ones."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


def test_programs_compile_without_dynamic_loops_and_within_the_memory_estimate():
    if not (compiler := os.environ.get("UCQ_TEST_CUDA_COMPILER")):
        pytest.skip("UCQ_TEST_CUDA_COMPILER is not set (see BUILD.md)")
    output = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.compile_h100", "--json"],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"PYTHONPATH": compiler},
    )
    *decoder_rows, resample, simulate = json.loads(output)
    assert len(decoder_rows) == 10 * 5
    for row in decoder_rows:
        assert row["num_dynamic_loops"] == 0, row
        assert row["working_bytes"] <= row["estimated_bytes"], row
    # Drawing a split has one such loop, which also shows that these loops are detected.
    assert (resample["name"], resample["num_dynamic_loops"]) == ("resample", 1)
    assert simulate["num_kernels"] > 0
