"""`load_model` and `save_model`."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from tests import tiny
from tests.model.family_cases import write_case_model
from tests.model.helpers import (
    compute_plain_logits,
    load_reference_model,
    make_random_prompts,
    update_json,
)
from ucq_jax import InputError, load_model, save_model
from ucq_jax.model.loading.checkpoint import resolve_checkpoint
from ucq_jax.model.loading.weights import build_abstract_decoder

pytestmark = pytest.mark.usefixtures("fast_compilation")

INPUT_IDS = np.stack(make_random_prompts(24, 24))


def compute_loss(model):
    logits = model(INPUT_IDS[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, INPUT_IDS[:, 1:]).mean()


def assert_same_parameters(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, nnx.state(actual), nnx.state(expected))


@pytest.fixture(scope="module")
def saved_directory(tiny_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    save_model(load_model(tiny_model), directory)
    return directory


@pytest.mark.parametrize("case", ["llama", "granitemoe", "qwen3_5"])
def test_gradients_match_transformers(tmp_path, case):
    torch = pytest.importorskip("torch")
    model = load_model(write_case_model(tmp_path, case))
    loss, gradients = nnx.jit(nnx.value_and_grad(compute_loss))(model)

    reference, input_ids = load_reference_model(tmp_path), torch.tensor(INPUT_IDS).long()
    expected_loss = reference(input_ids, labels=input_ids, use_cache=False).loss
    expected_loss.backward()
    assert loss == pytest.approx(expected_loss.item(), abs=1e-4)
    # The layouts differ, but the sorted elements of all gradients do not depend on the layout.
    actual = np.concatenate(jax.tree.leaves(gradients), axis=None)
    expected = np.concatenate([x.grad for x in reference.parameters()], axis=None)
    np.testing.assert_allclose(np.sort(actual), np.sort(expected), rtol=1e-3, atol=1e-5)
    expected_table = reference.get_input_embeddings().weight.grad
    np.testing.assert_allclose(gradients.embedding.table[...], expected_table, rtol=1e-3, atol=1e-5)


def test_trained_model_is_saved_and_used_by_the_runner(tmp_path):
    model = load_model(tiny.write_model(tmp_path / "base", tie_word_embeddings=True))
    optimizer = nnx.Optimizer(model, optax.sgd(0.5), wrt=nnx.Param)

    @nnx.jit
    def train_step(model, optimizer):
        loss, gradients = nnx.value_and_grad(compute_loss)(model)
        optimizer.update(model, gradients)
        return loss

    losses = [train_step(model, optimizer) for _ in range(3)]
    assert losses[0] > losses[1] > losses[2]
    shutil.rmtree(tmp_path / "base")  # The model holds all that it saves.
    save_model(model, tmp_path / "tuned")
    assert_same_parameters(load_model(tmp_path / "tuned"), model)

    question, prompt = tiny.make_questions(1)[0], "{question}{options}"
    evidence = tiny.collect_tiny_evidence(tmp_path / "tuned", [question], prompt=prompt)
    tokenizer = tiny.make_local_model(tmp_path / "tuned").tokenizer
    [tokens] = tokenizer.encode(["What is 0 + 0?A. 0\nB. 1\nC. 2"])
    expected = compute_plain_logits(model, tokens)[-1, tokenizer.letter_token_ids[:3]]
    np.testing.assert_allclose(evidence.logits[0], expected, atol=1e-4)


@pytest.mark.parametrize("case", ["gpt_oss", "gemma4 with shared keys", "qwen3_5", "mixtral"])
def test_every_parameter_has_its_own_name_and_is_restored(tmp_path, case):
    model = load_model(write_case_model(tmp_path / "base", case), dtype="bfloat16")
    _, specs = build_abstract_decoder(model.config)
    assert len({spec.name for spec, _ in specs}) == len(jax.tree.leaves(model))
    save_model(model, tmp_path / "saved")
    assert_same_parameters(load_model(tmp_path / "saved", dtype="bfloat16"), model)


def test_restore_casts_to_the_requested_dtype(saved_directory, tiny_model):
    restored = load_model(saved_directory, dtype="bfloat16")
    assert {x.dtype for x in jax.tree.leaves(restored)} == {jnp.dtype("bfloat16")}
    assert_same_parameters(restored, load_model(tiny_model, dtype="bfloat16"))


def test_right_padding_and_other_rows_do_not_change_logits(tiny_model):
    model = load_model(tiny_model)
    batched = nnx.jit(lambda model: model(INPUT_IDS))(model)
    assert batched.shape == (2, 24, 264)
    np.testing.assert_allclose(batched[1, :9], model(INPUT_IDS[1:, :9].tolist())[0], atol=1e-5)


def test_revision_follows_the_saved_weights(saved_directory, tiny_model, tmp_path):
    revision = resolve_checkpoint(str(saved_directory)).revision
    copied = shutil.copytree(saved_directory, tmp_path / "copy")
    assert resolve_checkpoint(str(copied)).revision == revision
    model = load_model(tiny_model)
    model.norm.weight[...] += 1
    save_model(model, tmp_path / "changed")
    assert resolve_checkpoint(str(tmp_path / "changed")).revision != revision


def test_save_overwrites_nothing(tiny_model, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(InputError, match="not an empty directory"):
        save_model(load_model(tiny_model), tmp_path)
    assert [(x.name, json.loads(x.read_text())) for x in tmp_path.iterdir()] == [
        ("config.json", {})
    ]


def test_changed_architecture_is_not_saved(tiny_model, tmp_path):
    model = load_model(tiny_model)
    model.classifier = nnx.Linear(32, 2, rngs=nnx.Rngs(0))
    with pytest.raises(InputError, match=r"model\.classifier\.bias was added"):
        save_model(model, tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_invalid_arguments_are_rejected(tiny_model, tmp_path):
    with pytest.raises(InputError, match=r"shape \[batch, length\], not int32 \(3,\)"):
        load_model(tiny_model)([1, 2, 3])
    with pytest.raises(InputError, match="not 'float16'"):
        load_model(tiny_model, dtype="float16")
    with pytest.raises(InputError, match="must come from load_model"):
        save_model(nnx.state(load_model(tiny_model)), tmp_path)


def test_damaged_checkpoint_is_rejected(saved_directory, tmp_path):
    directory = shutil.copytree(saved_directory, tmp_path / "copy")
    update_json(directory / "config.json", intermediate_size=64)
    with pytest.raises(InputError, match=r"gate_proj.weight is float32 \(96, 32\)"):
        load_model(directory)
    update_json(directory / "config.json", intermediate_size=48)
    for path in directory.glob("orbax_weights/**/d/*"):
        path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(InputError, match="Cannot read the Orbax checkpoint"):
        load_model(directory)
