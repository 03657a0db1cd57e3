"""Counts the matmul FLOPs of an optimized XLA program, and the minimum for a packed batch."""

import math
import re
from collections.abc import Sequence

import numpy as np

from ucq_jax.model.config import DecoderConfig
from ucq_jax.model.runtime.packing import Span
from ucq_jax.model.runtime.prefix_tree import Tree, build_linear_trees

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) .*\{\n((?:  .*\n)*)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"%(\S+) = \(?\w+\[([\d,]*)\]")
_MATMUL = re.compile(r' (?:dot\(|custom-call\((?=.*target="__cublas))%([^,]+),')
_CONTRACTING_DIMS = re.compile(r'lhs_contracting_dim\w+(?:=\{|":\[)([\d,"]*)')
_CALLEE = re.compile(r"(?:calls|body|to_apply)=%([\w.-]+)")
_TRIP_COUNT = re.compile(r'"known_trip_count":\{"n":"(\d+)"')


def count_matmul_flops(program: str) -> int:
    """Returns the FLOPs of the dots and cuBLAS calls in the HLO text `program`.

    A loop's body counts once for each trip. A product that XLA has rewritten as an elementwise
    multiplication and a reduction is not counted.

    Raises:
        ValueError: If a matmul is in a loop whose trip count is unknown.
    """
    computations = _COMPUTATION.findall(program)
    bodies = {name: body for _, name, body in computations}

    def count_computation(name: str) -> int:
        shapes = {x: _parse_integers(dims) for x, dims in _INSTRUCTION.findall(bodies[name])}
        flops = 0
        for line in bodies[name].splitlines():
            if matmul := _MATMUL.search(line):
                [(output, _)], [dims] = _INSTRUCTION.findall(line), _CONTRACTING_DIMS.findall(line)
                contracted_sizes = [shapes[matmul[1]][dim] for dim in _parse_integers(dims)]
                flops += 2 * math.prod(shapes[output]) * math.prod(contracted_sizes)
            callee_flops = sum(map(count_computation, _CALLEE.findall(line)))
            if callee_flops and " while(" in line:
                if not (trip_count := _TRIP_COUNT.search(line)):
                    raise ValueError(f"A loop with matmuls in {name} has no known trip count.")
                callee_flops *= int(trip_count[1])
            flops += callee_flops
        return flops

    return sum(count_computation(name) for is_entry, name, _ in computations if is_entry)


def count_min_flops(config: DecoderConfig, spans: Sequence[Span]) -> dict[str, int]:
    """Returns each program's matmul FLOPs for `spans`, without padding or masked keys.

    The last layer needs all keys and values, but the rest only for each prompt's last token.
    """
    num_tokens = sum(span.stop - span.start for span in spans)
    num_pairs = sum(sum(range(span.start + 1, span.stop + 1)) for span in spans)
    prompt_lengths = [span.stop for span in spans if span.is_last]
    query_size = config.num_attention_heads * config.head_dim
    query_flops, pair_flops = 2 * config.width * query_size, 4 * query_size
    key_value_flops = 4 * config.width * config.num_key_value_heads * config.head_dim
    mlp_size, experts = config.intermediate_size, config.specialize_for_layer(0).experts
    if experts:
        mlp_size = experts.num_active * experts.intermediate_size
    feed_forward_flops = 2 * config.width * (query_size + 3 * mlp_size)
    last_query_flops = len(prompt_lengths) * query_flops + sum(prompt_lengths) * pair_flops
    return {
        "attention": num_tokens * (query_flops + key_value_flops) + num_pairs * pair_flops,
        "last attention": num_tokens * key_value_flops + last_query_flops,
        "feed-forward": num_tokens * feed_forward_flops,
        "last feed-forward": len(prompt_lengths) * feed_forward_flops,
        "head": len(prompt_lengths) * 2 * config.width * config.vocab_size,
    }


def make_prompt_trees(num_shots: int) -> list[Tree]:
    """Returns 250 random prompts of one subject, with log-normal lengths like MMLU's.

    They share 40 tokens of template and instruction, and `num_shots` examples. A question with its
    options has a mean of about 110 tokens.
    """
    rng = np.random.default_rng(0)

    def draw_question() -> np.ndarray:
        return rng.integers(30_000, size=min(20 + int(rng.lognormal(np.log(70), 0.7)), 900))

    examples = [draw_question() for _ in range(num_shots)]
    prompts = [np.concatenate([np.arange(40), *examples, draw_question()]) for _ in range(250)]
    return build_linear_trees(prompts, max(map(len, prompts)))


def _parse_integers(text: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", text)]
