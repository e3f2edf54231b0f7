"""Tiny random models with adapters, and the comparison of a patched one with its unpatched copy."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import lorawave as lw
from lorawave.dsl.errors import TargetError

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

VOCABULARY = 50
T5_FAMILY = ("t5", "mt5", "umt5", "longt5", "switch_transformers")
ENCODERS = ("bert", "roberta", "modernbert", "mpnet")
_T5 = dict(d_model=16, d_kv=8, d_ff=24, num_layers=2, num_decoder_layers=2, num_heads=2)
_T5 |= dict(relative_attention_num_buckets=8, relative_attention_max_distance=10, dropout_rate=0.0)
_DECODER = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2)
_DECODER |= dict(num_key_value_heads=1, head_dim=8, initializer_range=0.3)
_EXPERTS = dict(num_local_experts=2, num_experts=2, num_experts_per_tok=2, moe_intermediate_size=8)
_SPECIAL = {
    "switch_transformers": dict(num_experts=2, router_jitter_noise=0.0),
    "longt5": dict(local_radius=3),
    "mixtral": _EXPERTS,
    "qwen3_moe": _EXPERTS,
    "bart": dict(decoder_layers=2, decoder_attention_heads=2, encoder_ffn_dim=8, decoder_ffn_dim=8),
    "gpt_oss": _EXPERTS | dict(sliding_window=4),
    "modernbert": dict(local_attention=4, cls_token_id=1, sep_token_id=1),
    "opt": dict(ffn_dim=8, word_embed_proj_dim=16),
}


class Shapes(TorchDispatchMode):
    """The shape of every tensor that torch makes outside our operators."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.seen.add(tuple(result.shape))
        return result

    def ending_in(self, *sizes):
        return any(shape[-2:] in sizes for shape in self.seen)


def families(*quick):
    """The families that build no mask, as parameters. All but `quick` are left to the full run."""
    from lorawave.integrations.transformers_masks import OPAQUE_MASKS

    full = pytest.mark.full
    return [kind if kind in quick else pytest.param(kind, marks=full) for kind in OPAQUE_MASKS]


def base_model(kind, implementation=None, **settings):
    sizes = _T5 if kind in T5_FAMILY else _DECODER
    if kind == "umt5":  # With SDPA, its decoder sees the future in transformers 5.17.
        implementation = "eager"
    tokens = dict(vocab_size=VOCABULARY, pad_token_id=0, bos_token_id=1, eos_token_id=1)
    settings = sizes | tokens | dict(decoder_start_token_id=0) | _SPECIAL.get(kind, {}) | settings
    if kind == "falcon":
        del settings["head_dim"]  # It works this out.
        if not hasattr(transformers.models.falcon.modeling_falcon, "ALL_ATTENTION_FUNCTIONS"):
            pytest.skip("This Falcon bypasses the attention interface.")
    config = transformers.AutoConfig.for_model(kind, **settings)
    auto = transformers.AutoModelForCausalLM
    if config.is_encoder_decoder:
        auto = transformers.AutoModelForSeq2SeqLM
    elif kind in ENCODERS:
        auto = transformers.AutoModelForMaskedLM
    return auto.from_config(config, attn_implementation=implementation).eval()


def adapter(**settings):
    """B is not zero, so that A has a gradient."""
    defaults = dict(r=4, lora_alpha=6, target_modules="all-linear", init_lora_weights=False)
    return peft.LoraConfig(**defaults | settings)


def with_lora(base, **settings):
    """T5's tables are trained too."""
    model = peft.get_peft_model(base, adapter(**settings)).eval()
    for name, parameter in model.named_parameters():
        if "relative_attention_bias" in name:
            parameter.requires_grad_()
    return model


def with_variant(model):
    """Its DoRA layers get a variant of LoRA that lorawave does not know."""
    variant = type("Novel", (peft.tuners.lora.variants.DoraLinearVariant,), {})()
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.Linear):
            module.lora_variant["default"] = variant
    return model


def trainable(model):
    for parameter in model.parameters():
        parameter.requires_grad_()
    return model


def pair(model, strict=True):
    """The model, a patched copy, and that copy's report."""
    patched = copy.deepcopy(model)
    return model, patched, lw.patch(patched, strict=strict)


@torch.no_grad()
def feed(model, cache, *tokens):
    calls = (model(torch.tensor([[x]]).to(model.device), past_key_values=cache) for x in tokens)
    return [found.logits for found in calls]


def refuse(monkeypatch, owner, name, message):
    """Gives the list of the calls that were refused. An operator draws its seed first."""
    calls = []

    def refusal(*args, dropout_p=0.0, seed=None, **_):
        calls.append(args)
        if dropout_p and seed is None:
            torch.rand(())
        raise TargetError(message)

    monkeypatch.setattr(owner, name, refusal)
    return calls


def batch(model, side="right", length=13):
    """Two sequences, one of them padded. No label is predicted from a pad."""
    ids = torch.randint(2, VOCABULARY, (2, length), device=model.device)
    mask = torch.ones_like(ids)
    if side is not None:
        mask[1, slice(-4, None) if side == "right" else slice(4)] = 0
    labels = ids.masked_fill((mask * mask.roll(1, 1)) == 0, -100)
    if model.config.is_encoder_decoder:
        labels = torch.randint(2, VOCABULARY, (2, 11), device=model.device)
    return dict(input_ids=ids * mask, attention_mask=mask, labels=labels)


def step(model, inputs):
    """The loss and every gradient, by name."""
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"loss": loss.detach(), **found}


def distance(found, expected):
    """The errors of the loss and of all gradients together, each relative to its size."""
    assert found.keys() == expected.keys()
    flat = [torch.cat([x[n].double().flatten() for n in expected]) for x in (found, expected)]
    error = flat[0] - flat[1]
    return max(abs(error[0] / flat[1][0]), error[1:].norm() / flat[1][1:].norm()).item()


def assert_same(found, expected, tolerance=1e-4):
    """In float32 the two differ by the order of their sums, and each tensor is held to that."""
    assert found.keys() == expected.keys()
    assert len(expected) > 1
    floor = 1e-2 * max(value.norm() for name, value in expected.items() if name != "loss")
    for name, value in expected.items():
        assert (found[name] - value).norm() <= tolerance * max(value.norm(), floor), name


def assert_same_step(plain, patched, inputs):
    assert_same(step(patched, inputs), step(plain, inputs))


def generated(model, inputs, tokens=5, **options):
    prompt = {name: inputs[name] for name in ("input_ids", "attention_mask")}
    return model.generate(
        **prompt,
        max_new_tokens=tokens,
        min_new_tokens=tokens,
        do_sample=False,
        return_dict_in_generate=True,
        output_logits=True,
        **{"disable_compile": True} | options,
    )


def assert_same_generation(plain, patched, inputs, **options):
    expected, found = (generated(model, inputs, **options) for model in (plain, patched))
    assert torch.equal(found.sequences, expected.sequences)
    found, expected = torch.stack(found.logits), torch.stack(expected.logits)
    assert (found - expected).norm() <= 1e-4 * expected.norm()
