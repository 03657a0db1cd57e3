"""Configures a command's process, and displays its logs and progress."""

import contextlib
import gc
import io
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator

import platformdirs
from rich import progress as rich_progress
from rich.console import Console

from ucq_jax.records.progress import ProgressCallback

_STDERR_CONSOLE = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_PROGRESS_LOG_INTERVAL_SECONDS = 30
_NUMBER_PATTERN = re.compile(r"\d[\d,.]*")


def configure_process() -> None:
    """Sets process-wide state, which the library must not: logging and unset library options."""
    gc.set_threshold(100_000)  # With the default, collection takes much of a short run.
    if isinstance(sys.stdout, io.TextIOWrapper):  # False in a notebook.
        sys.stdout.reconfigure(errors="replace")
    logger = logging.getLogger("ucq_jax")
    logger.addHandler(_CONSOLE_HANDLER)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    cache_directory = platformdirs.user_cache_path("ucq_jax") / "compiled"
    with contextlib.suppress(OSError):  # Without the cache, each run recompiles.
        cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_directory))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # Hides its warning about PyTorch.
    configure_gpu_memory()


def configure_gpu_memory() -> None:
    """Lets JAX's memory pool grow to 95 % of a GPU, instead of preallocating a fixed 75 %."""
    if not {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"} & os.environ.keys():
        os.environ["XLA_CLIENT_MEM_FRACTION"] = "0.95"
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


class _ConsoleHandler(logging.Handler):
    """Prints each distinct log message once, above the progress bar."""

    def __init__(self) -> None:
        super().__init__()
        self._printed_messages: set[str] = set()
        self._backend_warnings: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        is_from_backend = record.name.startswith("ucq_jax.inference.")
        if message in self._printed_messages or (not is_from_backend and self.has_printed(message)):
            return
        self._printed_messages.add(message)
        if is_from_backend and record.levelno >= logging.WARNING:
            self._backend_warnings.append(_NUMBER_PATTERN.sub("", message))
        _STDERR_CONSOLE.print(message)

    def has_printed(self, note: str) -> bool:
        """Returns whether `note` was logged, perhaps by a backend before all its results arrived.

        Such an early warning starts with the run's name, and has the counts up to that point.
        """
        template = _NUMBER_PATTERN.sub("", note)
        return note in self._printed_messages or any(
            warning.endswith(f": {template}") for warning in self._backend_warnings
        )


_CONSOLE_HANDLER = _ConsoleHandler()


def print_unlogged(lines: Iterable[str]) -> None:
    """Prints those of `lines` that were not already printed as log messages."""
    print(*(line for line in lines if not _CONSOLE_HANDLER.has_printed(line)), sep="\n")


@contextlib.contextmanager
def open_progress_bar() -> Iterator[ProgressCallback]:
    """Yields a callback that draws a progress bar, or logs periodically without a terminal."""
    columns = (
        rich_progress.TextColumn("{task.description}", markup=False),
        rich_progress.BarColumn(),
        rich_progress.MofNCompleteColumn(),
        rich_progress.TimeRemainingColumn(),
        rich_progress.TextColumn("left"),
    )
    is_hidden = not _STDERR_CONSOLE.is_terminal
    display = rich_progress.Progress(
        *columns,
        console=_STDERR_CONSOLE,
        transient=True,
        disable=is_hidden,
        speed_estimate_period=600,
    )
    last_log_time = display.get_time()

    def report_progress(label: str, completed: int, total: int) -> None:
        nonlocal last_log_time
        if not display.tasks:
            display.add_task(label, total=total, completed=completed)
            display.start()
            last_log_time = display.get_time()
        task = display.tasks[0]
        if task.description != label:
            display.reset(task.id, total=total, completed=completed, description=label)
        display.update(task.id, completed=completed)
        if (
            is_hidden
            and task.time_remaining
            and display.get_time() - last_log_time > _PROGRESS_LOG_INTERVAL_SECONDS
        ):
            last_log_time = display.get_time()
            _STDERR_CONSOLE.print(
                f"{label}: {completed:,} of {total:,}, {task.time_remaining:,.0f} s left"
            )
        if completed == total:
            display.remove_task(task.id)
            display.live.stop()

    try:
        yield report_progress
    finally:
        display.live.stop()
