"""Reads output directories of format version 1, which did not cache logits by prompt."""

import contextlib
import copy
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
lazy import orbax.checkpoint as ocp  # Slow to import, and needed only for version 1 checkpoints.

from ucq_jax.records import Evidence, InferenceConfig
from ucq_jax.storage import evidence as evidence_files
from ucq_jax.storage.files import validate_format_version, write_text
from ucq_jax.storage.jsonl import read_log_version
from ucq_jax.storage.schema import decode_inference_config

_LOG = logging.getLogger(__name__)
_MARKER_FILE_NAME = ".began-as-version-1"
_MARKER_TEXT = "Here, --limit and --shots choose questions by row, as format version 1 did.\n"


def is_v1_directory(directory: Path) -> bool:
    """Returns whether a run of format version 1 ever wrote inference results to `directory`."""
    return (
        (directory / _MARKER_FILE_NAME).exists()
        or any(directory.glob("checkpoints/*/*/_METADATA"))
        or 1 in map(read_log_version, directory.glob("replies/*.jsonl"))
        or any(_find_v1_inference_evidence(directory))
    )


def mark_v1_directory(directory: Path) -> None:
    """Writes a marker file, so that `is_v1_directory` remains true after a migration."""
    if is_v1_directory(directory) and not (directory / _MARKER_FILE_NAME).exists():
        write_text(directory / _MARKER_FILE_NAME, _MARKER_TEXT)


def read_v1_logits(directory: Path, evidence: Evidence) -> Iterator[tuple[int, np.ndarray, float]]:
    """Yields (row, logits, letter mass) for each row of `evidence` that has stored logits."""
    rows = {fingerprint: row for row, fingerprint in enumerate(evidence.fingerprints.tolist())}
    for path, config in _find_v1_inference_evidence(directory):
        if _get_logit_config(config) == _get_logit_config(evidence.inference_config):
            stored = evidence_files.read_evidence(path, labelled=False)
            assert stored.logits is not None
            assert stored.letter_mass is not None
            for index, fingerprint in enumerate(stored.fingerprints.tolist()):
                if fingerprint in rows:
                    yield rows[fingerprint], stored.logits[index], stored.letter_mass[index]
    checkpoint = _restore_latest_checkpoint(_get_checkpoint_directory(directory, evidence))
    for row, values in enumerate(checkpoint):
        if not np.isnan(values[-1]):
            yield row, values[:-1], values[-1]


def delete_v1_checkpoints(directory: Path, evidence: Evidence) -> None:
    """Deletes the checkpoints of `evidence`. Call it after their logits are cached by prompt."""
    checkpoint_directory = _get_checkpoint_directory(directory, evidence)
    shutil.rmtree(checkpoint_directory, ignore_errors=True)
    with contextlib.suppress(OSError):  # Checkpoints of other evidence may remain.
        checkpoint_directory.parent.rmdir()


def _get_logit_config(config: InferenceConfig) -> InferenceConfig:
    """Returns `config` with constants in the fields that version 1 logits do not depend on."""
    return copy.replace(
        config, model="", samples=0, temperature=1.0, top_p=1.0, seed=0, chat_format=None
    )


def _find_v1_inference_evidence(directory: Path) -> Iterator[tuple[Path, InferenceConfig]]:
    for path in [*directory.glob("evidence/*.parquet"), *directory.glob("replaced/*.parquet")]:
        metadata = evidence_files.read_metadata(path)
        if metadata and metadata["format_version"] == 1:
            config = decode_inference_config(metadata["recipe"])
            if config.runs_inference:
                yield path, config


def _get_checkpoint_directory(directory: Path, evidence: Evidence) -> Path:
    return directory.absolute() / "checkpoints" / evidence_files.compute_evidence_hash(evidence)


def _restore_latest_checkpoint(directory: Path) -> np.ndarray:
    """Returns [N, K + 1]: each question's logits and letter mass, or NaN if not yet computed."""
    step_paths = [path for path in directory.glob("*") if path.name.isdigit()]
    for path in sorted(step_paths, key=lambda path: -int(path.name)):
        single_process = ocp.options.MultiprocessingOptions(active_processes={0})
        handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=single_process)
        try:
            state = ocp.Checkpointer(handler, multiprocessing_options=single_process).restore(path)
            version, table = int(state["format_version"]), np.array(state["array"])
        except Exception:  # Orbax and TensorStore raise many exception types for a corrupt file.
            _LOG.warning("The checkpoint %s is corrupt, so its logits will be recomputed.", path)
            continue
        validate_format_version(path, version, 1)
        return table
    return np.empty((0, 0))
