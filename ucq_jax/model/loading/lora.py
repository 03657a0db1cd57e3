"""Reads a PEFT LoRA adapter, which changes a base weight W to W + scale B A."""

import functools
import json
import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ucq_jax.errors import InputError
from ucq_jax.model.config import DecoderConfig
from ucq_jax.model.loading.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from ucq_jax.model.loading.tensor_files import LazyTensor, index_file

_MERGE_HINT = "Merge the adapter with PEFT's merge_and_unload, and use the merged directory."
# Options that are implemented, that the stored tensors determine, or that affect only training.
# Any other must be disabled, so that an option from a later PEFT is rejected and not ignored.
_ACCEPTED_OPTIONS = {
    "alpha_pattern",
    "auto_mapping",
    "base_model_name_or_path",
    "eva_config",
    "exclude_modules",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "lora_alpha",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "r",
    "rank_pattern",
    "revision",
    "target_modules",
    "use_rslora",
}
_SUPPORTED_VALUES = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM"),
    "bias": ("none",),
    # The others, such as PiSSA, also change the base weights.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
_TENSOR_NAME = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_[AB]\.weight")


class AdapterConfig(NamedTuple):
    """The options of the adapter in `directory`.

    Attributes:
        alpha_pattern: Overrides of `alpha`, by a regular expression for a module name's suffix.
        use_rslora: Whether the scale is alpha / sqrt(rank), instead of alpha / rank.
    """

    directory: Path
    alpha: float
    alpha_pattern: dict[str, float]
    use_rslora: bool

    def compute_scale(self, module: str, rank: int) -> float:
        """Returns the factor of B A for `module`."""
        overrides = (
            alpha
            for pattern, alpha in self.alpha_pattern.items()
            if re.fullmatch(rf"(.*\.)?({pattern})", module)
        )
        return next(overrides, self.alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def read_adapter_config(directory: Path) -> AdapterConfig:
    """Reads the adapter's config, and raises `InputError` for an option that is not implemented."""
    path = directory / ADAPTER_CONFIG
    options = json.loads(path.read_bytes())
    for name, value in options.items():
        is_supported = value in _SUPPORTED_VALUES[name] if name in _SUPPORTED_VALUES else not value
        if not is_supported and name not in _ACCEPTED_OPTIONS:
            raise InputError(f"{path}: {name} {value!r} is not implemented. {_MERGE_HINT}")
    return AdapterConfig(
        directory=directory,
        alpha=options.get("lora_alpha", 8),
        alpha_pattern=options.get("alpha_pattern") or {},
        use_rslora=options.get("use_rslora", False),
    )


def attach_adapter(
    base_tensors: dict[str, LazyTensor], adapter: AdapterConfig, config: DecoderConfig
) -> dict[str, LazyTensor]:
    """Returns `base_tensors` with `read_lora` set on those that `adapter` updates."""
    paths = [path for name in ADAPTER_WEIGHTS if (path := adapter.directory / name).exists()]
    if not paths:
        expected_files = " and no ".join(ADAPTER_WEIGHTS)
        raise InputError(f"{adapter.directory} has no weights: no {expected_files}.")
    path, tensors = paths[0], dict(base_tensors)
    factors = index_file(path)
    for name in factors:
        match = _TENSOR_NAME.fullmatch(name)
        if not match:
            raise InputError(f"{path}: tensor {name} is not a LoRA matrix. {_MERGE_HINT}")
        module = match["module"]
        target = config.rename_tensor(f"{module}.weight")
        if target is None:  # The text decoder does not use this module.
            continue
        if ".experts" in module:
            raise InputError(
                f"{path}: tensor {name} adapts an expert, which is not implemented. {_MERGE_HINT}"
            )
        a, b = (factors.get(f"base_model.model.{module}.lora_{x}.weight") for x in "AB")
        if not (a and b and target in tensors and _has_matching_shapes(tensors[target], a, b)):
            raise InputError(
                f"{path}: tensor {name} does not match the shapes of the base model. "
                f"Check base_model_name_or_path in {ADAPTER_CONFIG}."
            )
        scale = adapter.compute_scale(module, rank=a.shape[0])
        read_lora = functools.partial(_read_factors, a, b, scale)
        # As float32, the tensor is held in the compute dtype and never in a narrower one.
        tensors[target] = tensors[target]._replace(dtype="float32", read_lora=read_lora)
    return tensors


def _has_matching_shapes(weight: LazyTensor, a: LazyTensor, b: LazyTensor) -> bool:
    rank = a.shape[:1]
    return a.shape == rank + weight.shape[1:] and b.shape == weight.shape[:1] + rank


def _read_factors(a: LazyTensor, b: LazyTensor, scale: float) -> tuple[np.ndarray, np.ndarray]:
    return a.read().astype(np.float32), scale * b.read().astype(np.float32)
