"""Loads transformers in its fastest configurations: on the GPU, or on the CPU with oneDNN."""

import copy
from collections.abc import Callable

import jax
import torch
import transformers


def load_peers(model: str, dtype: str) -> dict[str, transformers.PreTrainedModel]:
    """Returns the candidate configurations of the model in transformers, by name."""
    transformers.logging.disable_progress_bar()
    peer = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    if jax.default_backend() == "gpu":
        return {"transformers": peer.to("cuda")}
    if dtype != "float32":  # oneDNN rejects bfloat16 on a processor that only emulates it.
        return {"transformers": peer}
    return {"transformers": peer, "transformers with oneDNN": convert_to_onednn(peer)}


def convert_to_onednn(model: transformers.PreTrainedModel) -> transformers.PreTrainedModel:
    """Returns a copy whose linear layers use oneDNN with prepacked weights.

    PyTorch's default, MKL, reaches under half that rate on AMD Zen 5, which would inflate speedups.
    """
    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.forward = _pack_linear(layer.weight, layer.bias)
        elif hasattr(layer, "act_fn") and torch.is_tensor(getattr(layer, "gate_up_proj", None)):
            layer.forward = _pack_experts(layer)
    return model


def _pack_linear(weight: torch.Tensor, bias: torch.Tensor | None = None) -> Callable:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.data, 1024)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")


def _pack_experts(layer: torch.nn.Module) -> Callable:
    """Returns the forward function of stacked experts without biases, and frees their weights."""
    weights = zip(layer.gate_up_proj, layer.down_proj, strict=True)
    projections = [(_pack_linear(gate_up), _pack_linear(down)) for gate_up, down in weights]
    del layer.gate_up_proj, layer.down_proj

    def run_experts(x: torch.Tensor, experts: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        sums = torch.zeros_like(x)
        for expert in experts.unique().tolist():
            (gate_up, down), (rows, ranks) = projections[expert], torch.where(experts == expert)
            gate, up = gate_up(x[rows]).chunk(2, dim=1)
            sums.index_add_(0, rows, down(layer.act_fn(gate) * up) * weights[rows, ranks, None])
        return sums

    return run_experts
