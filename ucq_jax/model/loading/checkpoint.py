"""Resolves a model in a directory or on the Hugging Face Hub to its files and revision."""

import concurrent.futures
import contextlib
import dataclasses
import fnmatch
import hashlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path

import httpx2
import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import disable_progress_bars

from ucq_jax.errors import InputError
from ucq_jax.records import hash_json

_LOG = logging.getLogger(__name__)
PROCESSOR_TEMPLATE = "chat_template.json"
_TOKENIZER_FILES = (
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    PROCESSOR_TEMPLATE,
)
SAFETENSORS_PATTERN, PYTORCH_PATTERN = "model*.safetensors", "pytorch_model*.bin"
ORBAX_DIRECTORY = "orbax_weights"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """One revision of a local directory or of a Hub repository.

    Attributes:
        name: A Hub id, or the directory's absolute path.
        revision: The Hub commit, or a hash of the directory's contents.
        directory: Contains the config. `download_files` adds a repository's other files.
    """

    name: str
    revision: str
    directory: Path
    on_hub: bool
    is_adapter: bool

    def download_files(self, *patterns: str) -> None:
        """Downloads the files that match `patterns` and are not cached."""
        if self.on_hub:
            with _translate_hub_errors(self.name):
                hub.snapshot_download(self.name, revision=self.revision, allow_patterns=[*patterns])


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """One revision of a model: a base model and an optional LoRA adapter."""

    base: Snapshot
    adapter: Snapshot | None = None

    @property
    def name(self) -> str:
        """The Hub id or absolute path that the user passed."""
        return (self.adapter or self.base).name

    @property
    def revision(self) -> str:
        """The revisions of the adapter and of the base model, joined by "+"."""
        return "+".join(snapshot.revision for snapshot in (self.adapter, self.base) if snapshot)

    @property
    def directory(self) -> Path:
        """The directory with the base model's config.json and weights."""
        return self.base.directory

    @property
    def tokenizer_directory(self) -> Path:
        """The adapter's directory if it contains a tokenizer, and otherwise the base model's."""
        if self.adapter and any(self.adapter.directory.glob("tokenizer*")):
            return self.adapter.directory
        return self.base.directory

    def fetch_tokenizer(self) -> None:
        """Downloads the config and tokenizer, so that prompts are validated before the weights."""
        with disable_progress_bars():
            for snapshot in filter(None, (self.adapter, self.base)):
                snapshot.download_files("config.json", *_TOKENIZER_FILES)

    def fetch_weights(self, expected_bytes: int) -> None:
        """Downloads the weights: safetensors if the repository has them, or else .bin shards."""
        is_cached = bool(_find_weights(self.directory))
        if self.base.on_hub and not is_cached:
            _LOG.info("Downloading %s (about %.1f GB), once.", self.base.name, expected_bytes / 1e9)
        with disable_progress_bars() if is_cached else contextlib.nullcontext():
            if self.adapter:
                self.adapter.download_files(*ADAPTER_WEIGHTS)
            for pattern in SAFETENSORS_PATTERN, PYTORCH_PATTERN:
                self.base.download_files(pattern, pattern.replace("*", "") + ".index.json")
                if any(self.directory.glob(pattern)):
                    break


def resolve_checkpoint(name: str, revision: str = "") -> Checkpoint:
    """Resolves a model without loading it. For a Hub model, `revision` defaults to the latest."""
    model_revision, _, base_revision = revision.partition("+")
    snapshot = _resolve_snapshot(name, model_revision)
    if not snapshot.is_adapter:
        return Checkpoint(snapshot)
    path = snapshot.directory / ADAPTER_CONFIG
    try:
        config = json.loads(path.read_bytes())
        base_name = config["base_model_name_or_path"]
        base = _resolve_snapshot(base_name, base_revision or config.get("revision") or "")
    except InputError as error:
        raise InputError(f"{path} names a base model that is not found. {error}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} must be JSON with a base_model_name_or_path.") from error
    if base.is_adapter:
        raise InputError(
            f"{path}: base_model_name_or_path={base_name!r} is an adapter. Set it to a full model."
        )
    return Checkpoint(base, adapter=snapshot)


def list_tokenizer_files(directory: Path) -> list[Path]:
    """Returns the files in `directory` that define the tokenizer and its chat template."""
    return [x for pattern in _TOKENIZER_FILES for x in directory.glob(pattern) if x.is_file()]


def _resolve_snapshot(name: str, revision: str) -> Snapshot:
    """Resolves `name`. An adapter next to full weights, as after a merge, is the full model."""
    directory = Path(name).expanduser()
    is_adapter = (directory / ADAPTER_CONFIG).exists() and not _find_weights(directory)
    if is_adapter or (directory / "config.json").exists():
        path, content_hash = str(directory.absolute()), _hash_directory(directory)
        return Snapshot(path, content_hash, directory, on_hub=False, is_adapter=is_adapter)
    if directory.exists() or name.startswith((".", "~")) or directory.is_absolute():
        raise InputError(f"{name} is not a model directory: it has no config.json.")
    with _translate_hub_errors(name):
        try:
            config = hub.hf_hub_download(name, "config.json", revision=revision or None)
            directory = Path(config).parent
            is_adapter = _is_adapter_on_hub(name, directory)
        except errors.EntryNotFoundError:
            config = hub.hf_hub_download(name, ADAPTER_CONFIG, revision=revision or None)
            directory, is_adapter = Path(config).parent, True
    return Snapshot(name, directory.name, directory, on_hub=True, is_adapter=is_adapter)


def _is_adapter_on_hub(name: str, snapshot_directory: Path) -> bool:
    """Classifies a repository that has a config.json, without requests if weights are cached."""
    if _find_weights(snapshot_directory):
        return False
    try:
        hub.hf_hub_download(name, ADAPTER_CONFIG, revision=snapshot_directory.name)
    except errors.EntryNotFoundError:
        return False
    if any((snapshot_directory / file).exists() for file in ADAPTER_WEIGHTS):
        return True
    filenames = hub.list_repo_files(name, revision=snapshot_directory.name)
    return not (
        fnmatch.filter(filenames, SAFETENSORS_PATTERN) or fnmatch.filter(filenames, PYTORCH_PATTERN)
    )


def _find_weights(directory: Path) -> list[Path]:
    for pattern in f"{ORBAX_DIRECTORY}/**", SAFETENSORS_PATTERN, PYTORCH_PATTERN:
        if paths := [path for path in directory.glob(pattern) if not path.is_dir()]:
            break
    return paths


def _hash_directory(directory: Path) -> str:
    """Hashes file contents, so that a copy keeps its revision and an in-place update does not."""

    def hash_file(path: Path) -> tuple[str, str]:
        with path.open("rb") as file:
            return path.name, hashlib.file_digest(file, "sha256").hexdigest()

    weight_files = _find_weights(directory) or list(directory.glob("adapter_*.*"))
    metadata_files = [*directory.glob("config.json"), *list_tokenizer_files(directory)]
    # Stored revisions do not cover this file. A predictor stores the chat format that it yields.
    metadata_files = [path for path in metadata_files if path.name != PROCESSOR_TEMPLATE]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return hash_json(sorted(pool.map(hash_file, metadata_files + weight_files)))


@contextlib.contextmanager
def _translate_hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise InputError(
            f"{name} is gated. Accept its license at https://huggingface.co/{name}, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from error
    except (errors.HFValidationError, errors.HfHubHTTPError) as error:
        raise InputError(
            f"{name} is neither a local directory nor an accessible model on the Hugging Face Hub. "
            f"Check the name. A private model needs HF_TOKEN. ({_get_first_line(error)})"
        ) from error
    except (
        errors.LocalEntryNotFoundError,
        errors.OfflineModeIsEnabled,
        httpx2.TransportError,
    ) as error:
        raise InputError(
            f"{name} is not a local directory or a cached model, and the download from the Hugging "
            "Face Hub failed. Check the name and the network. "
            f"({_get_first_line(error.__cause__ or error)})"
        ) from error


def _get_first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:120]
