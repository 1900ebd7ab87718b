"""Shrinks the default configuration of any of transformers' models."""

import copy
import dataclasses

import transformers

WORDS = 99
LAYERS = 4


def _each(names, value):
    return dict.fromkeys(names.split(), value)


SMALL = {
    **_each("hidden_size d_model n_embd n_embed dim emb_dim embed_dim embedding_size embedding_dim", 32),
    **_each("word_embed_proj_dim lru_width attention_hidden_size input_embedding_size output_embedding_size", 32),
    **_each("intermediate_size ffn_dim d_ff dff d_inner n_inner hidden_dim encoder_ffn_dim decoder_ffn_dim", 48),
    **_each("ffn_hidden_size dim_ff intermediate_size_mlp dense_intermediate_size feed_forward_size", 48),
    **_each(
        "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size", 16
    ),
    **_each("moe_shared_expert_intermediate_size share_expert_dim", 16),
    **_each("num_attention_heads encoder_attention_heads decoder_attention_heads n_head n_heads num_heads", 4),
    **_each("attention_heads num_encoder_attention_heads num_decoder_attention_heads swa_num_attention_heads", 4),
    **_each("num_key_value_heads num_kv_heads swa_num_key_value_heads linear_num_key_heads index_n_heads", 2),
    **_each("num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers", LAYERS),
    **_each("num_encoder_layers num_blocks", LAYERS),
    **_each("head_dim d_kv d_head dim_head kv_channels global_head_dim swa_head_dim v_head_dim index_head_dim", 8),
    **_each("linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_state state_size ssm_state_size", 8),
    **_each("mamba_d_head mamba_head_dim mamba_headdim mamba_chunk_size chunk_size hidden_size_per_layer_input", 8),
    **_each("num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads", 8),
    **_each("kv_lora_rank q_lora_rank o_lora_rank laurel_rank", 16),
    **_each("rotary_dim qk_rope_head_dim qk_nope_head_dim linear_num_value_heads linear_num_heads", 4),
    **_each("num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts n_group n_groups o_groups", 2),
    **_each("mamba_n_groups zero_expert_num depth", 2),
    **_each("topk_group first_k_dense_replace pad_token_id pad_index", 1),
    **_each("bos_token_id num_kv_shared_layers num_nextn_predict_layers", 0),
    **_each("vocab_size vocab_size_per_layer_input", WORDS),
    **{"sliding_window": 5, "index_topk": 64, "eos_token_id": 2, "decoder_start_token_id": 0, "init_std": 0.1},
    **{"initializer_range": 0.1},
}
# What the general rule leaves inconsistent.
SPECIAL = {
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "mamba2": {"num_heads": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1]},
    "falcon_h1": {"mamba_d_ssm": 64},
    "xmod": {"default_language": "en_XX"},
    "reformer": {"axial_pos_shape": [4, 6], "axial_pos_embds_dim": [16, 16], "attn_layers": ["local"] * 2},
    "qwen2_5_vl_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "kolibri1_1": {
        "head_dim": 16,
        "index_head_dim": 16,
        "index_layers": [1],
        "num_local_experts": 8,
        "index_num_heads": 2,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 8,
        "indexer_budget": 64,
        "indexer_compress_ratio": 4,
    },
    "zamba": {"attention_head_dim": 16, "attention_hidden_size": 64, "tie_word_embeddings": False},
    "zaya": {"num_experts_per_tok": 1},
    "qwen3_5_text": {"head_dim": 32},
    "qwen3_5_moe_text": {"head_dim": 32},
}
# Some defaults leave these out.
NEEDED = ("head_dim", "pad_token_id", "num_experts_per_tok", "n_routed_experts", "num_key_value_heads")
DRAWS = ("drop", "jitter", "noise")


def _is_number(value):
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def _first_layers(kinds):
    """Every kind of layer is among them."""
    distinct = [kind for place, kind in enumerate(kinds) if kind not in kinds[:place]]
    return (distinct + kinds[-1:] * LAYERS)[:LAYERS] if len(distinct) <= LAYERS else kinds[:LAYERS]


def settings_of(default):
    names = {field.name for field in dataclasses.fields(default)}
    layers = getattr(default, "num_hidden_layers", None)
    settings = {"is_decoder": True} if "is_decoder" in names else {}
    for name in names:
        value = vars(default).get(name)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = type(value)(**settings_of(value))
        elif name in SMALL and (_is_number(value) or (value is None and name in NEEDED)):
            settings[name] = SMALL[name]
        elif _is_number(value) and any(word in name for word in DRAWS):
            settings[name] = type(value)(0)
        elif isinstance(value, (list, tuple)) and len(value) == layers:
            settings[name] = [SMALL[name]] * LAYERS if name in SMALL else _first_layers(list(value))
    if "qk_rope_head_dim" in names:
        settings |= {"num_key_value_heads": 4} | ({"head_dim": 4} if "head_dim" in names else {})
    return settings | copy.deepcopy(SPECIAL.get(default.model_type, {}))


def tiny_config(kind, **changes):
    default = transformers.AutoConfig.for_model(kind)
    return type(default)(**settings_of(default) | changes)
