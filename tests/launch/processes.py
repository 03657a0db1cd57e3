"""Runs Python commands in subprocesses, and checks their exit status and output."""

import json
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

TIMEOUT_SECONDS = 300


def build_environment(variables):
    """Returns the environment of a subprocess: offline, with bytecode caching and `variables`."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | variables
    # Without bytecode, each subprocess would compile every library from source.
    if environment.pop("PYTHONDONTWRITEBYTECODE", None):
        session_cache = Path(os.environ["JAX_COMPILATION_CACHE_DIR"])
        environment["PYTHONPYCACHEPREFIX"] = str(session_cache / "bytecode")
    return environment


def start_python(*arguments, cwd, **variables):
    """Starts a new interpreter, offline and with the additional environment `variables`."""
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=build_environment(variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_for_output(process, status=0):
    """Returns the output of `process`, which must exit with `status` and without a traceback."""
    try:
        output = process.communicate(timeout=TIMEOUT_SECONDS)[0]
    finally:
        process.kill()
    assert_exit_status(process.returncode, status, output)
    return output


def assert_exit_status(actual, expected, output):
    assert "Traceback" not in output, output
    assert actual == expected, output


class ForkServer:
    """The client of fork_server.py, whose children start with the slow imports already loaded."""

    def __init__(self, directory):
        self._output_path = directory / "output.txt"
        variables = {
            "HF_HOME": str(directory / "empty_hub_cache"),
            "TRANSFORMERS_VERBOSITY": "error",  # The commands set this before importing it.
        }
        self._process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("fork_server.py")],
            env=build_environment(variables),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            process_group=0,
        )

    def run_python(self, *arguments, cwd, status=0, **jax_config):
        """Returns the output of `python *arguments`, checked as in `wait_for_output`."""
        request = {
            "arguments": list(map(str, arguments)),
            "cwd": str(cwd),
            "output_path": str(self._output_path),
            "jax_config": jax_config,
        }
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if not select.select([self._process.stdout], [], [], TIMEOUT_SECONDS)[0]:
            self.close()
            raise TimeoutError(self._output_path.read_text())
        actual_status = int(self._process.stdout.readline())
        output = self._output_path.read_text()
        assert_exit_status(actual_status, status, output)
        return output

    def close(self):
        """Kills the server and its children."""
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.communicate()
