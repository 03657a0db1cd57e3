"""Random weights in a published model's shape, and questions of MMLU's lengths, with no network.

Each word is one token, so that the prompts are as long as real ones.
"""

import csv
import json
import math
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import tokenizers
from safetensors.numpy import save_file

from ucq_jax.model.families import parse_config
from ucq_jax.model.loading.weights import get_tensor_shapes
from ucq_jax.records import LETTERS

_SHAPE_KEYS = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "rope_theta",
    "tie_word_embeddings",
)


def _make_shape(*values: object, **options: object) -> dict:
    return dict(zip(_SHAPE_KEYS, values, strict=True), max_position_embeddings=4096, **options)


# The configs of the paper's six models.
SHAPES = {
    name: _make_shape(*values)
    for name, *values in (
        ("Qwen2.5-7B", "qwen2", 152_064, 3584, 18_944, 28, 28, 4, 1e6, False),
        ("Qwen2.5-3B", "qwen2", 151_936, 2048, 11_008, 36, 16, 2, 1e6, True),
        ("Llama-3.1-8B", "llama", 128_256, 4096, 14_336, 32, 32, 8, 5e5, False),
        ("Llama-3.2-1B", "llama", 128_256, 2048, 8192, 16, 32, 8, 5e5, True),
        ("Vicuna-7B", "llama", 32_000, 4096, 11_008, 32, 32, 32, 1e4, False),
        ("Vicuna-13B", "llama", 32_000, 5120, 13_824, 40, 40, 40, 1e4, False),
    )
}
# The other keys of these configs have their families' defaults.
EXPERT_SHAPES = {
    "granite-3.1-1b-a400m": _make_shape(
        "granitemoe",
        49_155,
        1024,
        512,
        24,
        16,
        8,
        1.5e6,
        True,
        num_local_experts=32,
        num_experts_per_tok=8,
    ),
    "Qwen3-30B-A3B": _make_shape(
        "qwen3_moe", 151_936, 2048, 6144, 48, 32, 4, 1e6, False, head_dim=128
    ),
    "gpt-oss-20b": _make_shape(
        "gpt_oss", 201_088, 2880, 2880, 24, 64, 8, 1.5e5, False, num_local_experts=32
    ),
}
ALL_SHAPES = {
    **SHAPES,
    **EXPERT_SHAPES,
    "Qwen3.5-9B": _make_shape("qwen3_5_text", 248_320, 4096, 12_288, 32, 16, 4, 1e7, False),
}
TINY = {
    "vocab_size": 1100,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "head_dim": 8,
    "hidden_size": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
_WORDS = [f"w{i}" for i in range(1000)]
_TEMPLATE = (
    "<s> {% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
_POOL_SIZE = 2**22 + 15  # These random values are drawn once, and tiled to fill all weights.
_SHARD_BYTES = 2 * 10**9


def write_model(directory: Path, shape: dict) -> None:
    """Writes a bfloat16 checkpoint that both this package and transformers can load."""
    directory.mkdir()
    config = {"rms_norm_eps": 1e-6, **shape}
    (directory / "config.json").write_text(json.dumps(config))
    rng = np.random.default_rng(0)
    shapes = get_tensor_shapes(parse_config(config))
    random_values = (0.02 * rng.standard_normal(_POOL_SIZE)).astype(jnp.bfloat16)
    # Each matrix is a view of this, since filling fresh memory would take most of the time.
    pool = np.resize(random_values, _POOL_SIZE + max(map(math.prod, shapes.values())))
    shard, weight_map = {}, {}
    for tensor_count, (name, tensor_shape) in enumerate(shapes.items(), 1):
        values = pool[rng.integers(_POOL_SIZE) :][: math.prod(tensor_shape)].reshape(tensor_shape)
        shard[name] = np.ones_like(values) if "norm" in name else values
        if tensor_count == len(shapes) or sum(x.nbytes for x in shard.values()) > _SHARD_BYTES:
            filename = f"model-{tensor_count:05}.safetensors"
            save_file(shard, directory / filename, metadata={"format": "pt"})
            shard, weight_map = {}, weight_map | dict.fromkeys(shard, filename)
    index = {"metadata": {}, "weight_map": weight_map}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    _write_tokenizer(directory)


def write_questions(directory: Path, num_questions: int, num_subjects: int = 4) -> Path:
    """Writes quiz_test.csv and quiz_dev.csv (5 examples per subject). Returns the former's path."""
    rng = np.random.default_rng(0)

    def draw_text(median_length: int) -> str:
        return " ".join(
            rng.choice(_WORDS, min(1 + int(rng.lognormal(np.log(median_length), 0.8)), 400))
        )

    for split, num_rows in ("dev", 5 * num_subjects), ("test", num_questions):
        rows = [
            (
                draw_text(35),
                *(draw_text(6) for _ in range(4)),
                "ABCD"[i % 3],
                f"subject {i % num_subjects}",
            )
            for i in range(num_rows)
        ]
        with (directory / f"quiz_{split}.csv").open("w", newline="") as filename:
            csv.writer(filename).writerows([("question", *"ABCD", "answer", "subject"), *rows])
    return directory / "quiz_test.csv"


def _write_tokenizer(directory: Path) -> None:
    vocabulary = {word: i for i, word in enumerate(["<unk>", *LETTERS, *_WORDS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(directory / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": _TEMPLATE}
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
