"""An append-only JSON Lines file: a header, followed by one line per result."""

import contextlib
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ucq_jax.errors import InputError
from ucq_jax.storage.files import validate_format_version

_LOG = logging.getLogger(__name__)


def read_log_version(path: Path) -> object:
    """Returns the format version in the header of `path`, or None if it has no valid header."""
    try:
        with path.open("rb") as file:
            return json.loads(file.readline())["version"]
    except FileNotFoundError, KeyError, TypeError, ValueError:
        return None


class JsonlLog:
    """An append-only log that several processes may write concurrently.

    Args:
        header: The first line of a new file. `read` validates its `format` and `version`.
    """

    def __init__(self, path: Path, header: dict[str, Any]) -> None:
        self.path, self._header = path, header

    def read[Row](self, parse: Callable[[Any], Row]) -> Iterator[Row]:
        """Yields the parsed rows. Skips lines that are truncated or that `parse` rejects."""
        num_corrupt, expected_header = 0, json.dumps(self._header).encode()
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            for line_index, line in enumerate(file):
                # The header may be truncated, or repeated by two processes that started together.
                if expected_header.startswith(line.rstrip()):
                    continue
                if line_index == 0:
                    self._validate_header(line)
                    continue
                try:
                    yield parse(json.loads(line))
                except AttributeError, KeyError, TypeError, ValueError:
                    num_corrupt += 1
        if num_corrupt:
            _LOG.info("%s: skipped %d truncated or corrupt line(s).", self.path, num_corrupt)

    def append(self, rows: Iterable[Any]) -> None:
        """Appends `rows` in a single write. After it returns, they survive a process crash."""
        lines = "".join(json.dumps(row) + "\n" for row in rows)
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a+b") as file:
                if not file.tell():
                    lines = json.dumps(self._header) + "\n" + lines
                else:
                    file.seek(-1, os.SEEK_END)
                    is_truncated = file.read(1) != b"\n"
                    lines = "\n" * is_truncated + lines
                file.write(lines.encode())
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from error

    def _validate_header(self, line: bytes) -> None:
        expected_format = self._header["format"]
        try:
            header = json.loads(line)
            has_expected_format, version = header["format"] == expected_format, header["version"]
        except KeyError, TypeError, ValueError:
            has_expected_format = False
        if not has_expected_format:
            content = expected_format.removeprefix("ucq_jax ")
            raise InputError(
                f"{self.path} is not a file of stored {content}: its first line is not a header "
                f"with format={expected_format!r}. Move or delete it."
            )
        validate_format_version(self.path, version, self._header["version"])
