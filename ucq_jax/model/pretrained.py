"""Loads a model as a Flax module, and saves it in a directory that `--models` accepts."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path

from flax import nnx

from ucq_jax.distributed import is_main_process
from ucq_jax.errors import InputError
from ucq_jax.model.decoder import Decoder
from ucq_jax.model.loading.checkpoint import (
    ORBAX_DIRECTORY,
    list_tokenizer_files,
    resolve_checkpoint,
)
from ucq_jax.model.loading.load import load_weights, read_checkpoint_config
from ucq_jax.model.loading.orbax_weights import save_parameters


@dataclasses.dataclass(frozen=True)
class _SourceFiles:
    """The contents of the tokenizer's files by name, and then of config.json."""

    contents: Mapping[str, bytes] = dataclasses.field(repr=False)


def load_model(name: str | os.PathLike[str], *, dtype: str = "float32") -> Decoder:
    """Returns an `nnx.Module` that maps [B, T] token ids to [B, T, vocab_size] logits.

    Args:
        name: A Hugging Face id or a directory, as for `--models`.
        dtype: The dtype of all parameters and activations: "float32" or "bfloat16".
    """
    if dtype not in ("float32", "bfloat16"):
        raise InputError(f'dtype must be "float32" or "bfloat16", not {dtype!r}.')
    checkpoint = resolve_checkpoint(os.fspath(name))
    checkpoint.fetch_tokenizer()
    _, model = load_weights(checkpoint, read_checkpoint_config(checkpoint), dtype, math.inf)
    hf_config = json.loads((checkpoint.directory / "config.json").read_bytes())
    hf_config.pop("quantization_config", None)
    contents = {
        x.name: x.read_bytes() for x in list_tokenizer_files(checkpoint.tokenizer_directory)
    }
    contents["config.json"] = json.dumps(hf_config, indent=2).encode()
    model.source_files = nnx.static(_SourceFiles(frozendict(contents)))
    return model


def save_model(model: Decoder, directory: str | os.PathLike[str]) -> None:
    """Writes a model from `load_model` to a new or empty `directory`, with its tokenizer."""
    directory = Path(directory).expanduser().absolute()
    if not isinstance(files := getattr(model, "source_files", None), _SourceFiles):
        raise InputError(f"model must come from load_model, but is a {type(model).__name__}.")
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise InputError(
            f"{directory} is not an empty directory, and save_model overwrites nothing. "
            "Choose another directory, or delete this one."
        )
    save_parameters(model, directory / ORBAX_DIRECTORY)
    if is_main_process():
        # config.json is last, so the directory of an interrupted save is not taken for a model.
        for name, content in files.contents.items():
            (directory / name).write_bytes(content)
