"""Tiny configs that exercise each family's options."""

from tests import tiny

BASE_CONFIG = tiny.MODEL_CONFIG | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SLIDING, FULL = "sliding_attention", "full_attention"
WINDOW = {"sliding_window": 40}
ORIGINAL = {"original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 32.0, **ORIGINAL}
LONGROPE = {"type": "longrope", "short_factor": [1, 1.3, 2], "long_factor": [1.5, 4, 9]}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 12, **WINDOW}
GEMMA3 = GEMMA | {
    "sliding_window_pattern": 2,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
QWEN3_MOE = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 12,
    "norm_topk_prob": True,
    "num_hidden_layers": 4,
    "decoder_sparse_step": 2,
    "mlp_only_layers": [3],
    "attention_bias": True,
    "use_sliding_window": True,
    **WINDOW,
}
GPT_OSS = {"head_dim": 8, "swiglu_limit": 1.5, "swiglu_alpha": 1.2, **EXPERTS, **WINDOW}
MINISTRAL3 = {
    "head_dim": 8,
    "rope_parameters": YARN | {"rope_theta": 1e4, "llama_4_scaling_beta": 0.4},
    "sliding_window": 90,
}
GEMMA4 = {"head_dim": 8, "global_head_dim": 16, "hidden_size_per_layer_input": 0, **WINDOW}
GEMMA4_SHARED = GEMMA4 | {
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 24,
    "vocab_size_per_layer_input": 264,
    "final_logit_softcapping": 3.0,
}
GEMMA4_MOE = GEMMA4 | {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "attention_bias": True,
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 12,
    "use_bidirectional_attention": "vision",
    "tie_word_embeddings": False,
}
QWEN3_5 = {
    "head_dim": 16,
    "attention_bias": True,
    "num_hidden_layers": 3,
    "full_attention_interval": 3,
    "linear_num_value_heads": 4,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "linear_conv_kernel_dim": 3,
}
CASES = {
    "llama": ("llama", {"num_key_value_heads": 4, "tie_word_embeddings": True}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16}),
    "mistral": ("mistral", WINDOW),
    "mistral with layer types": ("mistral", {"layer_types": [FULL, SLIDING], **WINDOW}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "max_window_layers": 1, **WINDOW}),
    "qwen3": ("qwen3", {"head_dim": 16, "rope_scaling": YARN}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "granite": ("granite", GRANITE),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", {"num_hidden_layers": 4, "rope_scaling": YARN, **WINDOW}),
    "gemma2": ("gemma2", {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, **GEMMA}),
    "gemma3": ("gemma3_text", GEMMA3),
    "phi3": ("phi3", WINDOW),
    "phi4": ("phi3", {"partial_rotary_factor": 0.75, "rope_scaling": LONGROPE, **ORIGINAL}),
    "granitemoe": ("granitemoe", GRANITE | EXPERTS),
    "mixtral": ("mixtral", EXPERTS | WINDOW),
    "qwen3_moe": ("qwen3_moe", QWEN3_MOE),
    "olmoe": ("olmoe", {"num_experts": 5, "num_experts_per_tok": 2, "clip_qkv": 1.2}),
    "gpt_oss": ("gpt_oss", GPT_OSS),
    "ministral3": ("ministral3", MINISTRAL3),
    "gemma4 with shared keys": ("gemma4_text", GEMMA4_SHARED),
    "gemma4 with experts": ("gemma4_text", GEMMA4_MOE),
    "qwen3_5": ("qwen3_5_text", QWEN3_5),
}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 1, "image_size": 28, "patch_size": 14}
_QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
_QWEN_VISION |= {"out_hidden_size": 32, "deepstack_visual_indexes": []}
_MROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 1, 1]}
# The `model_type`, the text config and the other keys of multimodal checkpoints.
MULTIMODAL_CASES = {
    "gemma3": ("gemma3", GEMMA3, {"vision_config": _VISION, "mm_tokens_per_image": 4}),
    "gemma4": ("gemma4", GEMMA4_SHARED, {"vision_config": _VISION | {"num_key_value_heads": 1}}),
    "mistral3": ("mistral3", {"model_type": "mistral"}, {"vision_config": _VISION}),
    "mistral3 with ministral3": (
        "mistral3",
        MINISTRAL3 | {"model_type": "ministral3"},
        {"vision_config": _VISION, "tie_word_embeddings": False},
    ),
    "qwen3_vl": (
        "qwen3_vl",
        {"head_dim": 8, "rope_parameters": _MROPE | {"mrope_interleaved": True}},
        {"vision_config": _QWEN_VISION, "tie_word_embeddings": True},
    ),
    "qwen3_5": ("qwen3_5", QWEN3_5, {"vision_config": _QWEN_VISION}),
}


def write_case_model(directory, name, **changes):
    """Writes a random model of `CASES[name]`, without PyTorch."""
    model_type, config = CASES[name]
    return tiny.write_model(directory, model_type=model_type, **BASE_CONFIG | config | changes)
