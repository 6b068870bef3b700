"""A tiny model of each family in the docs' table. This needs only torch and transformers."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

SHAPE = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
    "pad_token_id": 0,
}
_WINDOW = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SHARED_EXPERT = {**_EXPERTS, "shared_expert_intermediate_size": 16}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_CONV = {"layer_types": ["conv", "full_attention"], "conv_bias": True}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
_LATENT = {
    "num_key_value_heads": 4,
    "head_dim": 4,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
}
_LONGROPE = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 200}
_TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 32, "patch_size": 2}

#: By `model_type`, what a text model has besides `SHAPE`.
TEXT = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": _EXPERTS,
    "mistral": {"sliding_window": 7},
    "qwen2_moe": {"use_sliding_window": True, **_WINDOW, **_SHARED_EXPERT},  # it states its window only in its mask
    "gemma3_text": _WINDOW,
    "gemma4_text": {
        "num_hidden_layers": 4,
        "sliding_window": 7,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 16,
        "vocab_size_per_layer_input": 64,
        "hidden_size_per_layer_input": 8,
        "final_logit_softcapping": 30.0,
    },
    "deepseek_v3": {**_LATENT, "first_k_dense_replace": 1},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, **_WINDOW},
    "gpt_bigcode": {"head_dim": None, "num_key_value_heads": None},
    "lfm2": _CONV,
    "lfm2_moe": {**_CONV, **_EXPERTS, "num_dense_layers": 1},
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": {**_DELTA, **_SHARED_EXPERT},
    "qwen3_next": {**_DELTA, **_SHARED_EXPERT},
    "qwen3_vl_text": _MROPE,
    "gemma2": {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 8, "sliding_window": 7},
    "phi3": {"rope_parameters": {"rope_type": "longrope", **_LONGROPE}, "original_max_position_embeddings": 200},
    "llama4_text": {"attention_chunk_size": 8, "num_local_experts": 2, "intermediate_size_mlp": 32},
    "mamba": {"state_size": 4},
    "nemotron_h": {
        "num_hidden_layers": None,
        "layers_block_type": ["mamba", "attention"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "n_groups": 1,
        "ssm_state_size": 8,
        "chunk_size": 16,
    },
    "glm_moe_dsa": {**_LATENT, "index_topk": 8, "index_head_dim": 8, "index_n_heads": 8},
}
#: The vision towers of the models that are published with one.
TOWERS = {
    "qwen3_5": _TOWER,
    "qwen3_5_moe": _TOWER,
    "qwen3_vl": {**_TOWER, "deepstack_visual_indexes": [0]},
    "llama4": {
        **dict.fromkeys(("hidden_size", "vision_output_dim", "projector_input_dim", "projector_output_dim"), 16),
        **{"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64, "image_size": 28},
    },
    "gemma3": {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2},
}


def family_config(name, **changes):
    if name in TOWERS:
        text = family_config(f"{name}_text", **changes).to_dict()
        return AutoConfig.for_model(name, text_config=text, vision_config=TOWERS[name])
    settings = {**SHAPE, **TEXT[name], **changes}
    return AutoConfig.for_model(name, **{key: value for key, value in settings.items() if value is not None})


def family_model(name, attention="eager", **changes):
    """Random weights, large enough that the context matters, and the same for every attention."""
    torch.manual_seed(0)
    auto_class = AutoModelForImageTextToText if name in TOWERS else AutoModelForCausalLM
    model = auto_class.from_config(family_config(name, **changes), attn_implementation=attention)
    for key, weight in model.named_parameters():
        if key.endswith("A_log"):  # or a recurrent state would be gone after one token
            weight.data.fill_(-3)
        elif key.endswith(("sinks", "conv.bias")):
            weight.data.normal_()
    return model
