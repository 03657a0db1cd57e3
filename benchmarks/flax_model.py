"""Times `load_model`, `save_model` and the plain forward and backward passes, against transformers.

    python -m benchmarks.flax_model

Both sides use float32. The peer's forward pass uses oneDNN if that is faster, and its backward pass
cannot.
"""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import optax
import torch
from absl import app, flags, logging
from absl.flags import FLAGS
from flax import nnx

import ucq_jax
from benchmarks.onednn import load_peers
from benchmarks.timing import find_fastest, report_min_target, time_interleaved


def time_once(name: str, function: Callable[[], Any]) -> Any:
    """Prints the time of one call, and returns its result."""
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    print(f"{name}: {time.perf_counter() - start:.1f} s")
    return result


def compare_calls(name: str, function: Callable[[], Any], peer: Callable[[], Any]) -> None:
    """Prints the time of the first call, which compiles, and the ratio of later calls."""
    time_once(f"{name}, first call", function)
    peer()
    seconds, peer_seconds = time_interleaved(2, lambda: jax.block_until_ready(function()), peer)
    report_min_target(f"{seconds:.2f} s, against transformers", peer_seconds / seconds, 2)


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    model = time_once("load_model", partial(ucq_jax.load_model, FLAGS.model))
    with tempfile.TemporaryDirectory() as directory:
        time_once("save_model", partial(ucq_jax.save_model, model, directory))
        time_once("load_model from Orbax", partial(ucq_jax.load_model, directory))

    input_ids = np.random.default_rng(0).integers(1000, size=(FLAGS.batch_size, FLAGS.length))
    peers = load_peers(FLAGS.model, "float32")
    peer_ids = torch.tensor(input_ids, device=peers["transformers"].device)
    forward_calls = {
        name: torch.inference_mode()(lambda peer=peer: peer(peer_ids, use_cache=False).logits.cpu())
        for name, peer in peers.items()
    }
    forward = nnx.jit(lambda model, input_ids: model(input_ids))
    fastest_peer = forward_calls[find_fastest(forward_calls)]
    compare_calls("Forward", partial(forward, model, input_ids), fastest_peer)

    @nnx.jit
    @nnx.grad
    def compute_gradients(model: Any, input_ids: jax.Array) -> jax.Array:
        logits = model(input_ids)[:, :-1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, input_ids[:, 1:]).mean()

    def compute_peer_gradients() -> float:
        peers["transformers"].zero_grad()
        peers["transformers"](peer_ids, labels=peer_ids, use_cache=False).loss.backward()
        return next(peers["transformers"].parameters()).grad[0, 0].item()  # Waits for a GPU.

    compare_calls("Gradients", partial(compute_gradients, model, input_ids), compute_peer_gradients)


if __name__ == "__main__":
    flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A Hub id or directory.")
    flags.DEFINE_integer("batch_size", 4, "The number of sequences.")
    flags.DEFINE_integer("length", 96, "The number of tokens in each.")
    app.run(main)
