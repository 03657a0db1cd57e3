"""Imports the slow libraries once, then runs each request in a forked child process.

Each line of stdin is a JSON request with `arguments` (`-m MODULE ...` or `-c CODE ...`, as for
`python`), `cwd`, `output_path` and `jax_config`. Each line of stdout is a child's exit status.
The server never initializes a JAX backend, whose threads would not survive a fork.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import sys
import warnings

import jax

PRELOADED_MODULES = (
    "joblib",
    "matplotlib.backends.backend_agg",
    "transformers.tokenization_utils_tokenizers",
    "ucq_jax.experiment",
    "ucq_jax.inference.endpoint.backend",
    "ucq_jax.inference.local",
    "ucq_jax.model.language_model",
    "ucq_jax.prediction.batch",
    "ucq_jax.prediction.calibrate",
    "ucq_jax.report.terminal",
)


def run_request(arguments, cwd, output_path, jax_config):
    os.chdir(cwd)
    sys.path[0] = cwd
    output = os.open(output_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(output, sys.stdout.fileno())
    os.dup2(output, sys.stderr.fileno())
    for name, value in jax_config.items():
        jax.config.update(name, value)
    mode, target, *sys.argv[1:] = arguments
    if mode == "-m":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        exec(target, vars(sys.modules["__main__"]))


def main():
    gc.disable()
    for name in PRELOADED_MODULES:
        importlib.import_module(name)
    with contextlib.suppress(ImportError):
        importlib.import_module("pandas")  # PyArrow imports it on first use, if it is installed.
    # A PDF would draw each figure a second time. tests/report checks those files.
    sys.modules["ucq_jax.report.layout.canvas"].encode_pdf = lambda block: b""
    gc.freeze()
    gc.enable()
    # The only other threads are those of OpenBLAS and jemalloc, which both handle a fork.
    warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
    for line in sys.stdin:
        if not (pid := os.fork()):
            run_request(**json.loads(line))
            return  # The child exits through the interpreter's normal shutdown.
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


if __name__ == "__main__":
    main()
