"""Times letter logits against transformers, after warm-up.

    python -m benchmarks.forward --dataset=mmlu --shots=5
    python -m benchmarks.forward --dataset=mmlu --questions=40 --peer_tokens=1000 --rounds=1

The second command suits a slow machine. The peer gets length-sorted batches of its best size, right
padding that needs no mask, no cache, and only the letters' logits at the last token. It receives
token ids and runs a few prompts of evenly spaced lengths, and its time is scaled by token count.
Our time includes tokenizing and packing. On a CPU the peer is the faster of default transformers
and `convert_to_onednn`.
"""

import copy
import dataclasses
import random
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import torch
import transformers
from absl import app, flags, logging
from absl.flags import FLAGS

from benchmarks.onednn import load_peers
from benchmarks.timing import find_fastest, report_min_target, time_interleaved
from ucq_jax.datasets.load import load_dataset
from ucq_jax.model.attention import multiply_arrays
from ucq_jax.model.config import DecoderConfig
from ucq_jax.model.language_model import LanguageModel
from ucq_jax.model.loading.checkpoint import resolve_checkpoint
from ucq_jax.model.runtime.devices import get_default_dtype
from ucq_jax.model.runtime.memory import count_flops_per_token
from ucq_jax.model.runtime.packing import count_new_tokens, sort_trees
from ucq_jax.model.runtime.prefix_tree import build_linear_trees
from ucq_jax.model.tokenizer import Tokenizer
from ucq_jax.prompting.prompts import DEFAULT_PROMPT, render_prompt
from ucq_jax.prompting.rotations import build_option_orders
from ucq_jax.records import InferenceConfig


class Measurement(NamedTuple):
    """The seconds that each side takes for all prompts.

    Attributes:
        peer: The name and batch size of the fastest peer.
        logits: Our logits for the prompts of `peer_logits`.
        num_unshared_tokens: `num_tokens` with each shared prefix counted once.
        flops: The FLOPs of the weight matmuls that the unshared tokens need.
    """

    seconds: float
    peer_seconds: float
    peer: str
    logits: np.ndarray
    peer_logits: np.ndarray
    num_tokens: int
    num_unshared_tokens: int
    flops: int

    @property
    def max_difference(self) -> float:
        """The maximum absolute difference between the two sides' logits."""
        return np.abs(self.logits - self.peer_logits).max()


def measure_letter_logits(
    model: str, texts: Sequence[str], dtype: str, num_rounds: int = 3, peer_tokens: int = 8000
) -> Measurement:
    """Times the letter logits after `texts`. `model` is a Hub id or a directory."""
    checkpoint = resolve_checkpoint(model)
    checkpoint.fetch_tokenizer()
    tokenizer = Tokenizer(checkpoint)
    letter_ids = tokenizer.letter_token_ids
    language_model = LanguageModel(checkpoint, dtype, letter_ids)
    prompts = tokenizer.encode(texts)
    num_tokens = sum(map(len, prompts))
    stride = min(len(prompts), max(1, round(num_tokens / peer_tokens)))
    rows = np.argsort([-len(prompt) for prompt in prompts])[stride // 2 :: stride]
    peer_prompts = [prompts[row] for row in rows]

    def compute_logits() -> np.ndarray:
        batches = language_model.compute_letter_logits(tokenizer.encode(texts))
        order, logits, _ = map(np.concatenate, zip(*batches, strict=True))
        return logits[np.argsort(order)]

    batch_sizes = (8192, 32768) if jax.default_backend() == "gpu" else (512, 1024, 2048)
    peers = {}
    for name, peer in load_peers(model, dtype).items():
        run_peer_batches(peer, peer_prompts[:1], letter_ids, batch_sizes[0])  # Warm-up.
        for batch_tokens in batch_sizes:
            run = partial(run_peer_batches, peer, peer_prompts, letter_ids, batch_tokens)
            peers[f"{name} in batches of {batch_tokens} tokens"] = run
    fastest_peer = find_fastest(peers)
    logits, peer_logits = compute_logits()[rows], peers[fastest_peer]()
    compute_logits()  # With a cached prefix, the last batch can have an uncompiled length.
    seconds, peer_seconds = time_interleaved(num_rounds, compute_logits, peers[fastest_peer])

    trees = build_linear_trees(prompts, language_model.config.original_max_position_embeddings)
    num_unshared_tokens = sum(count_new_tokens([trees[i] for i in sort_trees(trees)]))
    return Measurement(
        seconds=seconds,
        peer_seconds=peer_seconds * num_tokens / sum(map(len, peer_prompts)),
        peer=fastest_peer,
        logits=logits,
        peer_logits=peer_logits,
        num_tokens=num_tokens,
        num_unshared_tokens=num_unshared_tokens,
        flops=count_useful_flops(language_model.config, num_unshared_tokens, len(prompts)),
    )


def draw_prompts(spec: str, num_questions: int, shots: int = 0, rotations: int = 1) -> list[str]:
    """Returns the prompts of `num_questions` questions.

    With `shots`, they come from as few subjects as possible. Questions share their examples within
    a subject, so a sparse sample would understate prefix sharing.
    """
    dataset = load_dataset(spec, shots=shots, limit=None if shots else num_questions)
    subjects = sorted({question.subject for question in dataset.questions})
    random.Random(0).shuffle(subjects)
    questions = sorted(dataset.questions, key=lambda question: subjects.index(question.subject))
    inference_config = InferenceConfig(
        "local", prompt=DEFAULT_PROMPT, shots=shots, examples=dataset.examples, rotations=rotations
    )
    prompts = []
    for question in questions[:num_questions]:
        for order in build_option_orders(question, inference_config):
            options = tuple(question.options[option] for option in order)
            prompts.append(
                render_prompt(dataclasses.replace(question, options=options), inference_config)
            )
    return prompts


def count_useful_flops(config: DecoderConfig, num_tokens: int, num_prompts: int) -> int:
    """Returns the weight matmul FLOPs. After the last layer's QKV, only last tokens are needed."""
    last_layer = config.specialize_for_layer(-1)
    qkv_flops = 2 * config.width * sum(last_layer.get_qkv_sizes())
    skipped_flops = (
        count_flops_per_token(copy.replace(config, layers=config.layers[-1:])) - qkv_flops
    )
    return num_tokens * count_flops_per_token(config) - (num_tokens - num_prompts) * skipped_flops


@torch.inference_mode()
def run_peer_batches(
    model: transformers.PreTrainedModel,
    prompts: list[np.ndarray],
    letter_ids: list[int],
    batch_tokens: int,
) -> np.ndarray:
    """Returns the letters' logits for prompts that are sorted longest first."""
    logits, remaining = [], [torch.tensor(prompt, device=model.device).long() for prompt in prompts]
    while remaining:
        batch_size = max(1, batch_tokens // len(remaining[0]))
        batch, remaining = remaining[:batch_size], remaining[batch_size:]
        padded = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True)
        hidden_states = model.model(padded, use_cache=False).last_hidden_state
        last_states = hidden_states[range(len(batch)), [len(prompt) - 1 for prompt in batch]]
        logits.append(last_states @ model.lm_head.weight[letter_ids].T)
    return torch.cat(logits).float().cpu().numpy() / getattr(model.config, "logits_scaling", 1)


def measure_matmul_rate(dtype: str, sizes: Sequence[int] = ()) -> float:
    """Returns the FLOP/s of square matmuls on all devices, at the fastest of `sizes`."""
    multiply = jax.jit(partial(multiply_arrays, "ij,jk->ik"))

    def measure_rate(size: int) -> float:
        matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
        [elapsed_seconds] = time_interleaved(
            5, lambda: multiply(matrix, matrix).block_until_ready()
        )
        return 2 * size**3 / elapsed_seconds * jax.device_count()

    default_sizes = (1024, 2048, 4096) if jax.default_backend() == "cpu" else (8192, 16384)
    return max(map(measure_rate, sizes or default_sizes))


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    dtype = FLAGS.dtype or get_default_dtype()
    texts = draw_prompts(FLAGS.dataset, FLAGS.questions, FLAGS.shots, FLAGS.rotations)
    result = measure_letter_logits(FLAGS.model, texts, dtype, FLAGS.rounds, FLAGS.peer_tokens)
    num_prompts = len(texts)
    print(
        f"{FLAGS.model}, {FLAGS.shots} shots, {num_prompts} prompts of "
        f"{result.num_tokens / num_prompts:.0f} tokens "
        f"({result.num_unshared_tokens / num_prompts:.0f} not shared): "
        f"{num_prompts / result.seconds:.2f} per second. "
        f"Logits differ by at most {result.max_difference:.1e}."
    )
    target = 5 if FLAGS.shots else 2.5 if FLAGS.rotations > 1 else 2
    name = f"{result.peer}, {num_prompts / result.peer_seconds:.2f} per second"
    report_min_target(name, result.peer_seconds / result.seconds, target)
    achieved_flops, peak_flops = result.flops / result.seconds, measure_matmul_rate(dtype)
    name = f"useful {achieved_flops / 1e9:,.0f} of {peak_flops / 1e9:,.0f} GFLOP/s"
    report_min_target(
        name, 100 * achieved_flops / peak_flops, 70 if jax.default_backend() == "gpu" else 80, "%"
    )


if __name__ == "__main__":  # Defining the flags here keeps the module importable by others.
    flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A Hub id or directory.")
    flags.DEFINE_string("dataset", "mmlu", "A benchmark name, file or directory.")
    flags.DEFINE_string(
        "dtype", None, "The dtype of both sides. The default depends on the device."
    )
    flags.DEFINE_integer("shots", 0, "Examples in each prompt.")
    flags.DEFINE_integer("rotations", 1, "Orders of each question's options.")
    flags.DEFINE_integer("questions", 200, "The number of questions.")
    flags.DEFINE_integer(
        "peer_tokens", 8000, "The approximate number of tokens that the peer runs."
    )
    flags.DEFINE_integer("rounds", 3, "The number of timed runs of each side.")
    app.run(main)
