"""Both ways to compute a mixture of experts, against a NumPy loop over tokens."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from ucq_jax.model.config import ExpertConfig
from ucq_jax.model.families import parse_config
from ucq_jax.model.layers import experts
from ucq_jax.model.layers.builder import LayerBuilder, LoadedParameter


def make_mixture(config):
    rng = np.random.default_rng(0)

    def draw_parameter(spec):
        values = rng.normal(0, 0.3, spec.shape) if len(spec.shape) > 1 else np.ones(spec.shape)
        return LoadedParameter(jnp.float32(values))

    decoder_config = parse_config({"model_type": "granitemoe", **tiny.MODEL_CONFIG})
    return experts.MixtureOfExperts(LayerBuilder(draw_parameter, decoder_config, 0), config)


def compute_with_loop(mixture, x):
    router, gate_up, down = (
        np.asarray(x[...]) for x in (mixture.router.weight, mixture.gate_up, mixture.down)
    )
    outputs = np.zeros_like(x)
    for row, token in enumerate(x / np.sqrt((x * x).mean(1, keepdims=True))):
        probabilities = scipy.special.softmax(router @ token)
        for expert in np.argsort(-probabilities)[: mixture.config.num_active]:
            gate, up = np.split(gate_up[expert] @ token, 2)
            hidden = gate * scipy.special.expit(gate) * up
            outputs[row] += probabilities[expert] * down[expert] @ hidden
    return outputs


@pytest.mark.parametrize("static_shapes", [True, False])
def test_no_token_is_dropped_however_uneven_the_routing(monkeypatch, static_shapes):
    monkeypatch.setattr(experts, "_MAX_STATIC_ELEMENTS", 100_000)  # Several groups of blocks.
    mixture = make_mixture(ExpertConfig(7, 3, intermediate_size=10, renormalize=False))
    run_mixture = jax.jit(lambda x: mixture(x, static_shapes))
    rng = np.random.default_rng(1)
    for spread in 0.001, 0.5, 100:  # From the same experts for all tokens to an even routing.
        x = np.float32(rng.normal(size=32) + spread * rng.normal(size=(600, 32)))
        np.testing.assert_allclose(run_mixture(x), compute_with_loop(mixture, x), atol=1e-4)


@given(st.lists(st.integers(0, 300), min_size=1, max_size=12), st.integers(1, 64))
def test_block_count_suffices_for_any_routing(counts, block_size):
    num_tokens = max(*counts, 1)
    num_active = max(1, -(-sum(counts) // num_tokens))
    config = ExpertConfig(len(counts), num_active, 1)
    num_used = sum(-(-count // block_size) for count in counts)
    assert num_used <= experts._count_blocks(num_tokens, config, block_size)
