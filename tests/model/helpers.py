"""Runs the model with its results in input order, and computes references with transformers."""

import json

import numpy as np
from flax import nnx
lazy import torch
lazy import transformers

from ucq_jax.model.language_model import LanguageModel
from ucq_jax.model.loading.checkpoint import resolve_checkpoint
from ucq_jax.model.runtime import devices
lazy from ucq_jax.model.tokenizer import Tokenizer

LETTER_IDS = [3, 1, 200, 263]


def use_accelerator_path(monkeypatch, batch_lengths=(256,)):
    """Selects an accelerator's kernels and packing on any device, with batches of a small size."""
    tiles = devices.ACCELERATOR_TILES._replace(keys=128, gathered_keys=2**12)
    config = devices.make_accelerator_batch_config(512)
    config = config._replace(batch_lengths=batch_lengths, tiles=tiles)
    monkeypatch.setattr(devices, "choose_batch_config", lambda *_: config)


def load_tokenizer(name, **options):
    checkpoint = resolve_checkpoint(str(name))
    checkpoint.fetch_tokenizer()
    return Tokenizer(checkpoint, **options)


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load_language_model(directory, dtype="float32", letter_ids=LETTER_IDS):
    return LanguageModel(resolve_checkpoint(str(directory)), dtype, letter_ids)


def make_random_prompts(*lengths, seed=0, prefix=()):
    rng = np.random.default_rng(seed)
    return [np.int32([*prefix, *rng.integers(264, size=length)]) for length in lengths]


def compute_letter_outputs(model, prompts):
    """Returns a row for each prompt: its letter logits, followed by the log-sum-exp."""
    indices, logits, logsumexp = map(
        np.concatenate, zip(*model.compute_letter_logits(prompts), strict=True)
    )
    assert sorted(indices) == list(range(len(prompts)))
    return np.column_stack([logits, logsumexp])[np.argsort(indices)]


def compute_plain_logits(model, tokens):
    return np.asarray(_call_model(model, np.int32(tokens)[None])[0])


@nnx.jit
def _call_model(model, input_ids):
    return model(input_ids)


def compute_likelihoods(model, sequences, starts):
    indices, values = map(
        np.concatenate, zip(*model.compute_log_likelihoods(sequences, starts), strict=True)
    )
    assert sorted(indices) == list(range(len(sequences)))
    return values[np.argsort(indices)]


def compute_reference_logits(reference_model, tokens):
    with torch.no_grad():
        return reference_model(torch.tensor(tokens).long()[None], use_cache=False).logits[0]


def compute_reference_letter_outputs(reference_model, prompts, letter_ids=LETTER_IDS):
    last_logits = [compute_reference_logits(reference_model, prompt)[-1] for prompt in prompts]
    return np.array(
        [[*logits[letter_ids].tolist(), logits.logsumexp(0).item()] for logits in last_logits]
    )


def compute_reference_likelihoods(reference_model, sequences, starts):
    values = []
    for tokens, start in zip(sequences, starts, strict=True):
        logprobs = compute_reference_logits(reference_model, tokens[:-1]).log_softmax(1).numpy()
        values.append(sum(logprobs[i - 1, tokens[i]] for i in range(start, len(tokens))))
    return np.array(values)


def make_random_reference_model(config):
    """Returns a model with random norm weights and biases, so that omitting one is detected."""
    torch.manual_seed(0)
    model = _get_auto_class(config).from_config(config, dtype=torch.float32)
    for name, tensor in model.state_dict().items():
        tensor.normal_(float("norm" in name or "scal" in name), 0.2)
    return model.eval()


def load_reference_model(directory, **options):
    torch.set_num_threads(1)  # OpenMP threads spin-wait when parallel tests share the cores.
    auto_class = _get_auto_class(transformers.AutoConfig.from_pretrained(directory))
    return auto_class.from_pretrained(
        directory, dtype="float32", attn_implementation="eager", **options
    )


def _get_auto_class(config):
    if hasattr(config, "text_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM
