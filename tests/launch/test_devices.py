"""Compares eight virtual devices, and two processes over loopback, with a single device."""

import os
import socket

import numpy as np
import pytest
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

import ucq_jax
from tests import tiny
from tests.launch.processes import start_python, wait_for_output
from tests.model.helpers import (
    compute_likelihoods,
    compute_plain_logits,
    load_language_model,
    make_random_prompts,
)
from ucq_jax.cli.console import configure_gpu_memory

# The real command, on devices too small to replicate the weights.
SHARDED_RUN_SCRIPT = """
import runpy
from ucq_jax.model.runtime import devices

choose_placement = devices.choose_placement
devices.choose_placement = lambda size: choose_placement(size)._replace(is_sharded=True)
runpy.run_module("launch.run", run_name="__main__")
"""
SHARDED_MODEL_SCRIPT = """
from flax import nnx
from ucq_jax.model.runtime import devices
import numpy as np, sys, ucq_jax

devices.get_device_bytes = lambda: 40_000
original = ucq_jax.load_model(sys.argv[1])
ucq_jax.save_model(original, "saved")
for model in original, ucq_jax.load_model("saved"):
    weight = model.layers[0].feed_forward.mlp.gate_up.weight[...]
    print([shard.data.shape for shard in weight.addressable_shards])
np.save("logits.npy", nnx.jit(lambda model: model(np.arange(8)[None]))(model))
"""
LIKELIHOODS_SCRIPT = """
from ucq_jax.model import language_model
from ucq_jax.model.loading.checkpoint import resolve_checkpoint
import numpy as np, sys

model = language_model.LanguageModel(resolve_checkpoint(sys.argv[1]), "float32", [0])
batches = model.compute_log_likelihoods(np.load("sequences.npy"), [6] * 12)
indices, values = map(np.concatenate, zip(*batches))
np.save("values.npy", values[np.argsort(indices)])
"""


@pytest.fixture(scope="module")
def flags(tiny_model, tmp_path_factory):
    quiz = tiny.write_questions(
        tmp_path_factory.mktemp("quiz") / "quiz.csv", tiny.make_questions(90)
    )
    report_flags = "--splits=700", "--alphas=0.1,0.5", "--methods=frequency,logit"
    return f"--models={tiny_model}", f"--datasets={quiz}", *report_flags


@pytest.fixture(scope="module")
def single_device_run(run_python, flags, tmp_path_factory):
    directory = tmp_path_factory.mktemp("single_device_run")
    run_python("-m", "launch.run", *flags, cwd=directory)
    return directory


def assert_equal_results(*directories):
    actual, expected = (
        ucq_jax.read_evidence(f / "results/evidence/tiny__quiz.parquet") for f in directories
    )
    np.testing.assert_allclose(actual.logits, expected.logits, atol=1e-4)
    actual, expected = (
        (directory / "results/coverage.csv").read_text() for directory in directories
    )
    assert actual == expected


@pytest.mark.parametrize(
    "command", [("-m", "launch.run"), ("-c", SHARDED_RUN_SCRIPT)], ids=["replicated", "sharded"]
)
def test_eight_devices(run_python, flags, single_device_run, tmp_path, command):
    run_python(*command, *flags, cwd=tmp_path, jax_num_cpu_devices=8)
    assert "8 x cpu" in (tmp_path / "results/report.html").read_text()
    assert_equal_results(tmp_path, single_device_run)


def test_model_too_large_for_one_device_is_sharded(run_python, tiny_model, tmp_path):
    output = run_python("-c", SHARDED_MODEL_SCRIPT, tiny_model, cwd=tmp_path, jax_num_cpu_devices=8)
    assert output.count(str([(2 * 48 // 8, 32)] * 8)) == 2
    expected = compute_plain_logits(ucq_jax.load_model(tiny_model), range(8))
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy")[0], expected, atol=1e-4)
    # Eight devices saved this checkpoint, and one restores it.
    restored = compute_plain_logits(ucq_jax.load_model(tmp_path / "saved"), range(8))
    np.testing.assert_array_equal(restored, expected)


def test_log_likelihoods_match_on_eight_devices(run_python, tiny_model, tmp_path):
    sequences = np.array(make_random_prompts(*[12] * 12))
    sequences[:5, :6] = 1  # One large tree and seven small ones load the devices unevenly.
    np.save(tmp_path / "sequences.npy", sequences)
    run_python("-c", LIKELIHOODS_SCRIPT, tiny_model, cwd=tmp_path, jax_num_cpu_devices=8)
    expected = compute_likelihoods(load_language_model(tiny_model), sequences, [6] * 12)
    np.testing.assert_allclose(np.load(tmp_path / "values.npy"), expected, atol=1e-4)


def test_only_the_main_process_writes(flags, single_device_run, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    cluster = {"JAX_COORDINATOR_ADDRESS": address, "JAX_NUM_PROCESSES": "2"}
    directories, processes = [tmp_path / "main", tmp_path / "worker"], []
    for process_id, directory in enumerate(directories):
        directory.mkdir()
        command = "-c", SHARDED_RUN_SCRIPT, *flags, "--distributed"
        processes.append(
            start_python(*command, cwd=directory, JAX_PROCESS_ID=str(process_id), **cluster)
        )
    try:
        for process in processes:
            wait_for_output(process)
    finally:
        processes[1].kill()
    assert "2 x cpu" in (directories[0] / "results/report.html").read_text()
    assert_equal_results(directories[0], single_device_run)
    assert not list(directories[1].iterdir())


def test_gpu_memory_fraction_is_raised_unless_already_set(monkeypatch):
    for environment, fraction in ({}, 0.95), ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}, 0.5):
        monkeypatch.setattr(os, "environ", environment)
        configure_gpu_memory()
        assert generate_pjrt_gpu_plugin_options()["memory_fraction"] == fraction
