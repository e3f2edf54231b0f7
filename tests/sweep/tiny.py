"""Builds any architecture small, by shrinking the sizes in its default config."""

import copy
import re

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING, CONFIG_MAPPING_NAMES

KINDS = sorted(CONFIG_MAPPING_NAMES)
VOCABULARY, WORDS = 160, 100  # Special tokens get the numbers from WORDS on.
_MOST_NUMBERS = 30e6

_TASKS = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MULTIMODAL_LM")
_TASKS += ("MASKED_LM", "CAUSAL_LM")

# By a setting's name. Nothing grows.
_DEPTHS = {
    r"(num_|n_)?(\w+_)?(hidden_layers|layers?)|(\w+_)?depth|num_blocks": 2,
    r"(\w*text_|encoder_|decoder_|src_|tgt_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"(\w+_)?(intermediate_size|intermediate_dim|ffn_dim|ffn_hidden_size)(_mlp)?": 24,
    r"d_ff|mlp_dim|n_inner|dff|d_inner": 24,
    r"\w*(num|n)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"sliding_window(_size)?|attention_chunk_size|index_topk|local_attention": 6,
    r"max_position_embeddings|n_positions": 1024,
    r"num_queries|num_denoising|entity_vocab_size|num_latents": 8,
    r"mamba_chunk_size|mamba_d_state|(ssm_)?state_size": 8,
}
_WIDTHS = {
    r"(\w+_)?(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|d_model)": 32,
    r"n_embd|emb_dim|dim|d_embed|word_embed_proj_dim|projection_dim|output_dim": 32,
    r"(\w+_)?(num|n)_(attention_|query_)?heads?|(\w+_)?attention_heads|linear_num_\w+_heads": 2,
    r"(\w+_)?(key_value|kv)_heads": 2,
    r"(\w+_)?head_dim|d_kv|dim_head|d_head|kv_channels|\w+_lora_rank|mamba_d_head": 16,
    r"qk_rope_head_dim|qk_nope_head_dim|rotary_dim|hidden_size_per_layer_input": 8,
    r"mamba_n_heads|mamba_num_heads": 4,
    r"max_source_positions": 12,
}
# Rotary sections and the like are tied to the usual head sizes.
_WIDER = [
    {pattern: {32: 2 * head, 16: head}.get(size, size) for pattern, size in _WIDTHS.items()}
    for head in (64, 128)
]
# For settings that default to None, though the model needs them.
_MISSING = dict(head_dim=16, num_key_value_heads=2, vocab_size=VOCABULARY, prediction_length=4)
_MISSING |= dict(num_experts_per_tok=2, n_routed_experts=4, n_shared_experts=1, num_experts=4)
_MISSING |= dict(top_k_experts=2, moe_intermediate_size=24, vocabulary_map={"<image>": WORDS})
_FIXED = re.compile(r"num_feat_extract_layers|\w*(_id|_idx|_index|feature_layer)|\w*shared_layers")

# What the rules get wrong, and features that the default config leaves off.
_SPECIAL = {
    "gemma4_text": dict(
        num_hidden_layers=4,
        num_kv_shared_layers=2,
        layer_types=["sliding_attention", "full_attention"] * 2,
        global_head_dim=16,
    ),
    "minimax_m3_vl_text": dict(
        layer_types=["full_attention", "minimax_m3_sparse"], index_block_size=2, index_topk_blocks=2
    )
    | dict(num_key_value_heads=2, index_n_heads=2),
    "gemma3n_text": dict(num_kv_shared_layers=0),
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1),
    "bamba": dict(attn_layer_indices=[1], mamba_n_heads=4, mamba_d_head=16),
    "granitemoehybrid": dict(layer_types=["mamba", "attention"], mamba_n_heads=4, mamba_d_head=16),
    "mamba2": dict(num_heads=4, n_groups=1),
    "nemotron_h": dict(n_groups=1),
    "recurrent_gemma": dict(num_hidden_layers=3, lru_width=32),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"]),
    "mimi": dict(upsample_groups=32, codebook_dim=32, vector_quantization_hidden_dimension=32),
    "audio-spectrogram-transformer": dict(max_length=32, num_mel_bins=32),
    "swin": dict(image_size=64, window_size=2, num_heads=[1] * 4),
    "vivit": dict(image_size=32, num_frames=4),
    "videoprism_vision_model": dict(image_size=36, num_frames=2),
    "vjepa2": dict(crop_size=32, frames_per_clip=2),
    "swin2sr": dict(image_size=8),
    "donut-swin": dict(image_size=64, window_size=2, num_heads=[1] * 4),
    **{kind: dict(image_size=32) for kind in ("convnext", "convnextv2", "dinov3_convnext")},
    "sam3_lite_text_text_model": dict(num_hidden_layers=3),
    "xmod": dict(default_language="en_XX"),
    # Of its three million ReLUs, rounding flips one whatever the weights.
    "efficientloftr": dict(activation_function="gelu", mlp_activation_function="gelu"),
    "yolos": dict(image_size=[64, 64], num_detection_tokens=4),
    "vits": dict(speaking_rate=1e4),
    "glm5_next_text": dict(index_kpool=2),
    "longcat_flash": dict(head_dim=8, num_key_value_heads=2),
    "dbrx": dict(attn_config=dict(rope_theta=1e4, kv_n_heads=1, clip_qkv=8.0)),
}


def classes(kind):
    """The model classes to try, the most complete first."""
    tables = [f"MODEL_FOR_{task}_MAPPING_NAMES" for task in _TASKS] + ["MODEL_MAPPING_NAMES"]
    others = [name for name in vars(modeling_auto) if re.fullmatch(r"MODEL_\w+_NAMES", name)]
    names = [getattr(modeling_auto, table, {}).get(kind) for table in tables + others]
    names = [name if isinstance(name, str) else name[0] for name in names if name]
    return [getattr(transformers, n) for n in dict.fromkeys(names) if hasattr(transformers, n)][:2]


def configs(kind):
    """Functions that make ever less shrunken configs, since sizes are often tied together."""
    for rules in (*(_DEPTHS | widths for widths in (_WIDTHS, *_WIDER)), _DEPTHS):
        for derive in (True, False):
            yield lambda rules=rules, derive=derive: _shrunk(CONFIG_MAPPING[kind](), rules, derive)


def built(cls, config, seed):
    """With weights large enough that every one of them matters."""
    with torch.device("meta"):
        model = cls._from_config(copy.deepcopy(config))
    if sum(x.numel() for x in (*model.parameters(), *model.buffers())) > _MOST_NUMBERS:
        raise MemoryError("It stays too large.")
    torch.manual_seed(seed)
    model = cls._from_config(config, dtype=torch.float32).eval()
    for weight in model.parameters():
        if weight.is_floating_point() and weight.numel():
            fan = max(weight[0].numel(), weight.shape[-1]) if weight.dim() > 1 else 100
            weight.data.add_(torch.randn_like(weight), alpha=fan**-0.5)
    return model


def _shrunk(config, rules, derive):
    """With `derive`, the config's class works out the settings that have no default."""
    settings, known = {}, {k: v for k, v in vars(config).items() if not k.startswith("_")}
    for name, value in known.items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = _shrunk(value, rules, derive)
        elif type(value) is int and (size := _size(name, value, rules)) != value:
            settings[name] = size
        elif re.search(r"eos_token_id", name) and isinstance(value, list):
            settings[name] = 1
        elif name == "depths":
            settings[name] = [min(depth, 2) for depth in value]
    settings |= _fewer_layers(known, settings)
    if known.get("pad_token_id", 0) is None:
        settings["pad_token_id"] = 0
    if settings.get("num_key_value_heads") and (
        known["num_key_value_heads"] < known.get("num_attention_heads", 0)
    ):
        settings["num_key_value_heads"] = 1
    if derive:
        derived = [name for name in settings if getattr(type(config), name, None) is None]
        settings = {
            name: value
            for name, value in settings.items()
            if name not in derived or type(value) is not int or re.search("token|experts", name)
        }
    else:
        settings |= {name: x for name, x in _MISSING.items() if known.get(name, 0) is None}
    return type(config)(**settings | _SPECIAL.get(config.model_type, {}))


def _size(name, value, rules):
    if re.search(r"token_(id|index)$|^(pad|bos|eos)_index$", name) and value >= WORDS:
        return WORDS + value % (VOCABULARY - WORDS)
    sizes = [size for pattern, size in rules.items() if re.fullmatch(pattern, name)]
    return value if _FIXED.fullmatch(name) else min([value, *sizes])


def _fewer_layers(known, settings):
    """Lists with an entry for each layer keep one layer of each sort. Images get few patches."""
    found, patch = {}, known.get("patch_size")
    if "depths" not in known and type(patch) is type(size := known.get("image_size")):
        if type(patch) is int:
            found["image_size"] = min(size, 4 * patch)
        elif patch is not None:
            found["image_size"] = [min(whole, 4 * part) for whole, part in zip(size, patch)]
    count = next((n for n in ("num_hidden_layers", "num_layers", "depth") if n in settings), None)
    lists = {
        name: value
        for name, value in known.items()
        if count and isinstance(value, (list, tuple)) and len(value) == known[count]
    }
    if not lists:
        return found
    sorts = [repr(sort) for sort in zip(*lists.values())]
    kept = sorted({0, *map(sorts.index, sorts)})[:4]
    kept = kept if len(kept) > 1 else [0, 1]
    return found | {count: len(kept)} | {n: [value[i] for i in kept] for n, value in lists.items()}
