"""Indexes the tensors in safetensors and PyTorch files, without reading their values."""

import contextlib
import functools
import json
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors

from ucq_jax.errors import InputError
from ucq_jax.model.loading.checkpoint import PYTORCH_PATTERN, SAFETENSORS_PATTERN

_SAFETENSORS_DTYPES = {
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    "U8": "uint8",
}


class LazyTensor(NamedTuple):
    """A tensor on disk.

    Attributes:
        read_lora: Returns the float32 factors A and B of an update B A to this matrix.
    """

    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], np.ndarray]
    read_lora: Callable[[], tuple[np.ndarray, np.ndarray]] | None = None


def index_file(path: Path) -> dict[str, LazyTensor]:
    """Returns the tensors in a safetensors or PyTorch file."""
    with _translate_read_errors(path):
        return _index_pickle(path) if path.suffix == ".bin" else _index_safetensors(path)


def find_weight_files(directory: Path) -> list[Path]:
    """Returns the weight files of the model in `directory`, preferring safetensors."""
    for pattern in SAFETENSORS_PATTERN, PYTORCH_PATTERN:
        if (unsharded_path := directory / pattern.replace("*", "")).exists():
            return [unsharded_path]
        if paths := sorted(directory.glob(pattern)):
            # The index excludes stale shards from an earlier save.
            for index_path in directory.glob(f"{unsharded_path.name}.index.json"):
                with _translate_read_errors(index_path):
                    filenames = set(json.loads(index_path.read_bytes())["weight_map"].values())
                paths = [path for path in paths if path.name in filenames]
            return paths
    raise InputError(
        f"{directory} has no weights: no {SAFETENSORS_PATTERN} and no {PYTORCH_PATTERN}."
    )


def _index_safetensors(path: Path) -> dict[str, LazyTensor]:
    # The library validates the file, but its NumPy backend cannot read float8.
    with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_offset = file.tell()

    def read_tensor(shape: tuple[int, ...], dtype: str, start: int, stop: int) -> np.ndarray:
        data = np.fromfile(path, np.uint8, stop - start, offset=data_offset + start)
        return data.view(jnp.dtype(dtype)).reshape(shape)

    tensors = {}
    for name, entry in header.items():
        if name != "__metadata__":
            shape, dtype = (
                tuple(entry["shape"]),
                _SAFETENSORS_DTYPES.get(entry["dtype"], entry["dtype"]),
            )
            read = functools.partial(read_tensor, shape, dtype, *entry["data_offsets"])
            tensors[name] = LazyTensor(shape, dtype, read)
    return tensors


def _index_pickle(path: Path) -> dict[str, LazyTensor]:
    try:
        import torch
    except ImportError as error:
        raise InputError(f"{path} is a PyTorch file. To read it: pip install torch") from error

    def load_state_dict() -> dict[str, Any]:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)

    def read_tensor(name: str, dtype: str) -> np.ndarray:
        tensor = load_state_dict()[name].detach().contiguous()
        return tensor.view(torch.uint8).numpy().view(dtype).copy()

    tensors = {}
    for name, tensor in load_state_dict().items():
        dtype = str(tensor.dtype).removeprefix("torch.")
        read = functools.partial(read_tensor, name, dtype)
        tensors[name] = LazyTensor(tuple(tensor.shape), dtype, read)
    return tensors


@contextlib.contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        safetensors.SafetensorError,
        pickle.UnpicklingError,
        json.JSONDecodeError,
        RuntimeError,
    ) as error:
        raise InputError(
            f"{path} is corrupt or contains objects other than tensors. Download it again."
        ) from error
