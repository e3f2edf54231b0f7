"""The layers that run whole, as data: what each part is called in transformers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal


@dataclass(frozen=True)
class Half:
    """x + after(scale dropout(module(norm(x)))). A name of None says that there is no such part.

    `module`, `norm`, `after` and `dropout` are children of the layer, or of its entry `owner` in a
    T5 block. The other names are children of `module`. One linear may stand for all the `inputs`.
    An MLP with a child called `experts` is called as it is.
    """

    kind: Literal["self", "cross", "mlp"]
    module: str
    inputs: tuple[str, ...]
    output: str
    norm: str | None
    after: str | None = None
    dropout: str | None = None
    owner: int | None = None
    head_norms: tuple[str, str] | None = None
    activation: str = "act_fn"
    inner_dropout: str | None = None
    plain: str | None = None  # The one input of a module that has no gate.
    pair: bool = False  # Whether a module with experts gives its routing too.


@dataclass(frozen=True)
class Family:
    """The strings name attributes: of a norm, of the layer (`scale`), or of its attention."""

    halves: tuple[Half, ...]
    eps: str = "variance_epsilon"
    offset: float = 0.0  # What a norm adds to its weight.
    scale: str | None = None
    size: str = "head_dim"
    dropout: str = "attention_dropout"
    rotary: bool | str = True
    half_turns: bool = False  # Whether the rotary tables have each angle only once.
    options: tuple[tuple[str, str], ...] = ()  # Further keywords of the attention function.
    table: Literal["shared", "own", None] = None  # T5's. A shared one is among the results.


_SELF = Half("self", "self_attn", ("q_proj", "k_proj", "v_proj"), "o_proj", "input_layernorm")
_NORMED = replace(_SELF, head_norms=("q_norm", "k_norm"))
_MLP = Half("mlp", "mlp", ("gate_proj", "up_proj"), "down_proj", "post_attention_layernorm")
_AFTER_MLP = replace(_MLP, norm="pre_feedforward_layernorm", after="post_feedforward_layernorm")
_WINDOW = (("sliding_window", "sliding_window"),)
_CONFIG_WINDOW = (("sliding_window", "config.sliding_window"),)

_LLAMA = Family((_SELF, _MLP))
_QWEN2 = replace(_LLAMA, options=_WINDOW)
_GEMMA = replace(_LLAMA, eps="eps", offset=1.0)

_T5_SELF = Half(
    "self", "SelfAttention", ("q", "k", "v"), "o", "layer_norm", dropout="dropout", owner=0
)
_T5_CROSS = replace(_T5_SELF, kind="cross", module="EncDecAttention", owner=1)
_T5_MLP = Half(
    "mlp",
    "DenseReluDense",
    ("wi_0", "wi_1"),
    "wo",
    "layer_norm",
    dropout="dropout",
    owner=-1,
    activation="act",
    inner_dropout="dropout",
    plain="wi",
)
_T5 = Family(
    (_T5_SELF, _T5_CROSS, _T5_MLP),
    size="key_value_proj_dim",
    dropout="dropout",
    rotary=False,
    table="shared",
)

FAMILIES = {
    "LlamaDecoderLayer": _LLAMA,
    "MistralDecoderLayer": replace(_LLAMA, options=_CONFIG_WINDOW),
    "GraniteDecoderLayer": replace(_LLAMA, scale="residual_multiplier"),
    "SmolLM3DecoderLayer": replace(_QWEN2, rotary="use_rope"),
    "Qwen2DecoderLayer": _QWEN2,
    "Qwen2VLDecoderLayer": _QWEN2,
    "Qwen2_5_VLDecoderLayer": _QWEN2,
    "Qwen3DecoderLayer": Family((_NORMED, _MLP), options=_WINDOW),
    "Qwen3MoeDecoderLayer": Family((_NORMED, _MLP), options=_WINDOW),
    "MixtralDecoderLayer": replace(_LLAMA, options=_CONFIG_WINDOW),
    "GptOssDecoderLayer": Family(
        (_SELF, replace(_MLP, pair=True)), half_turns=True, options=(*_WINDOW, ("s_aux", "sinks"))
    ),
    "Qwen3VLTextDecoderLayer": Family((_NORMED, _MLP)),
    "GemmaDecoderLayer": _GEMMA,
    "Gemma2DecoderLayer": replace(
        _GEMMA,
        halves=(replace(_SELF, after="post_attention_layernorm"), _AFTER_MLP),
        options=(*_WINDOW, ("softcap", "attn_logit_softcapping")),
    ),
    "Gemma3DecoderLayer": replace(
        _GEMMA,
        halves=(replace(_NORMED, after="post_attention_layernorm"), _AFTER_MLP),
        options=_WINDOW,
    ),
    "Olmo2DecoderLayer": Family(
        (
            replace(_NORMED, norm=None, after="post_attention_layernorm"),
            replace(_AFTER_MLP, norm=None),
        )
    ),
    "Phi3DecoderLayer": Family(
        (
            replace(_SELF, inputs=("qkv_proj",), dropout="resid_attn_dropout"),
            replace(
                _MLP,
                inputs=("gate_up_proj",),
                dropout="resid_mlp_dropout",
                activation="activation_fn",
            ),
        ),
        options=_CONFIG_WINDOW,
    ),
    "T5Block": _T5,
    "MT5Block": _T5,
    "UMT5Block": replace(_T5, table="own"),
}

ACTIVATIONS = {
    **dict.fromkeys(("SiLU", "SiLUActivation"), "silu"),
    **dict.fromkeys(("GELU", "GELUActivation"), "gelu"),
    **dict.fromkeys(("GELUTanh", "NewGELUActivation", "FastGELUActivation"), "gelu_tanh"),
    "ReLU": "relu",
}


def family_of(layer: Any) -> Family | None:
    for cls in type(layer).__mro__:
        if cls.__name__ in FAMILIES and cls.__module__.startswith("transformers.models."):
            return FAMILIES[cls.__name__]
    return None


def rotates(family: Family, attention: Any) -> bool:
    rotary = family.rotary
    return rotary if isinstance(rotary, bool) else bool(getattr(attention, rotary))
