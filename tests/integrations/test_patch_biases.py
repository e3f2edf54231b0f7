"""Models that add their position bias without transformers' attention interface, or in a mask."""

import copy
import functools
import pickle

import pytest
import torch
from patch_models import (
    Shapes,
    assert_same,
    assert_same_generation,
    assert_same_step,
    base_model,
    batch,
    distance,
    pair,
    refuse,
    step,
    transformers,
    with_lora,
)

import lorawave as lw
from lorawave import ops

full = pytest.mark.full
pytestmark = pytest.mark.filterwarnings("ignore:lorawave left")

_THREE_HEADS = dict(hidden_size=24, num_attention_heads=3)
_GLOBAL = dict(encoder_attention_type="transient-global", global_block_size=4)
VARIANTS = {
    "bloom": ("bloom", _THREE_HEADS),
    "mpt": ("mpt", _THREE_HEADS | dict(attn_config=dict(clip_qkv=1.0, softmax_scale=0.5))),
    "falcon": ("falcon", dict(alibi=True, multi_query=False, parallel_attn=False)),
    "falcon-eager": ("falcon", dict(alibi=True, implementation="eager")),
    "falcon-rotary": ("falcon", dict(new_decoder_architecture=True, num_kv_heads=1)),
    "mpnet": ("mpnet", {}),
    "local": ("longt5", {}),
    "transient-global": ("longt5", _GLOBAL),
}
REWRITTEN = ["bloom", "mpt", "mpnet", "local", "transient-global"]


def variants(*quick, among=VARIANTS):
    marked = [name if name in quick else pytest.param(name, marks=full) for name in among]
    return pytest.mark.parametrize("name", marked)


def built(name, **settings):
    kind, own = VARIANTS[name]
    return base_model(kind, **own | settings)


def first_attention(model, report):
    return model.get_submodule(report.fused[0])


@pytest.fixture
def interpreted():
    with lw.emulate("interpreter") as launched:
        yield launched


@variants("bloom", "mpt", "falcon", "mpnet", "transient-global")
def test_a_step_builds_nothing_quadratic(name, interpreted):
    plain, patched, report = pair(built(name))
    inputs = batch(plain, length=23)
    with Shapes() as shapes:
        found = step(patched, inputs)
    assert_same(found, step(plain, inputs))
    assert not shapes.ending_in((23, 23), (23, 5), (23, 6))  # The last two are tokens by blocks.
    assert all(report.calls.values())


@variants()
def test_compiled_kernels_with_adapters(name, place):
    plain, patched, _ = pair(with_lora(built(name)).to(place.device), strict="falcon" not in name)
    assert_same_step(plain, patched, batch(plain, length=23))


@variants()
def test_pads_anywhere(name, interpreted):
    """BLOOM and Falcon count real tokens, and LongT5 moves tokens to a row's last whole block."""
    plain, patched, _ = pair(built(name))
    inputs = batch(plain, "left", length=23)
    inputs["attention_mask"][0, 7:12] = 0
    if not plain.config.is_encoder_decoder:
        inputs["labels"][0, 7:13] = -100
    assert_same_step(plain, patched, inputs)
    del inputs["attention_mask"]
    assert_same_step(plain, patched, inputs)


@full
@pytest.mark.parametrize("length", [3, 6, 8, 150])
def test_few_and_many_global_blocks(length, interpreted):
    plain, patched, _ = pair(built("transient-global"))
    inputs = batch(plain, "right" if length > 4 else None, length)
    found, expected = step(patched, inputs), step(plain, inputs)
    # Without a whole block, their table's gradient is 0 where transformers leaves it None.
    assert_same({name: x for name, x in found.items() if name in expected or x.any()}, expected)


@variants("mpt", among=[name for name in VARIANTS if name != "mpnet"])
@pytest.mark.parametrize("cache", [pytest.param("dynamic", marks=full), "static"])
def test_generate(name, cache, interpreted):
    plain, patched, _ = pair(built(name))
    if cache == "static" and getattr(plain.config, "alibi", False):
        pytest.skip("Falcon's ALiBi takes no static cache.")
    assert_same_generation(plain, patched, batch(plain, "left"), cache_implementation=cache)


@variants()
def test_bfloat16_is_as_accurate_as_unpatched(name, interpreted):
    plain, patched, _ = pair(built(name).bfloat16())
    wide, ours, theirs = copy.deepcopy(plain).double(), 0.0, 0.0
    for autocast in (False, True) * 3:
        exact = step(wide, inputs := batch(plain, length=23))
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            ours += distance(step(patched, inputs), exact)
            theirs += distance(step(plain, inputs), exact)
    assert ours <= 2 * theirs


def with_attention_dropout(name):
    model = built(name).train()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    for module in [m for m in model.modules() if type(m).__name__.endswith("Attention")]:
        for setting in ("attention_dropout", "attn_dropout_p", "dropout"):
            if isinstance(held := getattr(module, setting, None), torch.nn.Dropout):
                held.p = 0.0 if hasattr(module, "layer_norm") or hasattr(module, "attn") else 0.25
            elif held is not None and not getattr(module, "is_decoder", False):
                setattr(module, setting, 0.25)
    return model


@variants("bloom")
def test_dropout_reaches_the_kernel_and_a_checkpoint_replays_it(name, interpreted, monkeypatch):
    model, chances, attention = with_attention_dropout(name), set(), ops.attention
    monkeypatch.setattr(
        ops, "attention", lambda *x, **k: chances.add(k["dropout_p"]) or attention(*x, **k)
    )
    lw.patch(model, strict=True)
    inputs, results = batch(model) | {"use_cache": False}, []
    for seed, checkpointed in ((2, False), (1, False), (1, True)):
        if checkpointed and model.supports_gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": True})
        torch.manual_seed(seed)
        results.append(step(model, inputs))
    assert max(chances) == 0.25 and results[0]["loss"] != results[1]["loss"]
    assert_same(results[2], results[1])
    chances.clear()
    model.eval()(**inputs)
    assert chances == {0.0}


@variants("mpnet", among=[*REWRITTEN, "falcon-eager"])
def test_output_attentions(name, interpreted):
    plain, patched, report = pair(built(name), strict=False)
    inputs = batch(plain) | {"output_attentions": True}
    key = "encoder_attentions" if plain.config.is_encoder_decoder else "attentions"
    torch.testing.assert_close(patched(**inputs)[key], plain(**inputs)[key])
    assert "output_attentions" in str(report)


@variants(among=[*REWRITTEN, "falcon"])
def test_a_kernel_that_does_not_fit(name, interpreted, monkeypatch):
    plain, patched, report = pair(built(name), strict=False)
    refuse(monkeypatch, ops, "attention", "It does not fit.")
    assert_same_step(plain, patched, batch(plain))
    assert not report.fused and set(report.unfused.values()) == {"It does not fit"}


@variants(among=REWRITTEN)
def test_float64_keeps_its_own_code(name, interpreted):
    plain, patched, report = pair(built(name), strict=False)
    assert_same_step(plain.double(), patched.double(), batch(plain))
    assert not report.fused and not interpreted


@variants("bloom", among=REWRITTEN)
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_forward_that_was_replaced(name, when, interpreted, monkeypatch):
    plain, patched, report = pair(built(name), strict=False)
    cls = type(first_attention(plain, report))
    stock = cls.forward

    @functools.wraps(stock)
    def halved(*args, **kwargs):
        out, *rest = stock(*args, **kwargs)
        return out / 2, *rest

    monkeypatch.setattr(cls, "forward", halved)
    report = lw.patch(patched) if when == "before" else report
    assert_same_step(plain, patched, batch(plain))
    assert f"the forward of {cls.__name__}" in str(report)


@pytest.mark.parametrize(
    ("name", "owner", "helper"),
    [
        ("mpnet", "MPNetEncoder", "relative_position_bucket"),
        pytest.param("local", None, "_make_3block_relative_position_ids", marks=full),
        pytest.param("transient-global", None, "_create_global_aggregates", marks=full),
    ],
)
def test_code_that_computes_something_else(name, owner, helper, interpreted, monkeypatch):
    kind = VARIANTS[name][0]
    source = getattr(getattr(transformers.models, kind), f"modeling_{kind}")
    holder = getattr(source, owner) if owner else source
    stock = getattr(holder, helper)
    wrap = staticmethod if owner else lambda function: function
    monkeypatch.setattr(holder, helper, wrap(lambda *x, **k: stock(*x, **k).roll(1, -1)))
    plain, patched, report = pair(built(name), strict=False)
    assert_same_step(plain, patched, batch(plain))
    assert "does not compute what lorawave expects" in str(report)


@full
@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("bloom", dict(slow_but_exact=True, pretraining_tp=2), "slow_but_exact"),
        ("transient-global", dict(global_block_size=3), "no power of 2"),
    ],
)
def test_settings_that_keep_the_models_own_code(name, settings, reason, interpreted):
    plain, patched, report = pair(built(name, **settings), strict=False)
    assert_same_step(plain, patched, batch(plain))
    assert reason in str(report)


@full
def test_mpnet_with_a_mask_of_the_users(interpreted):
    plain, patched, report = pair(built("mpnet"), strict=False)
    assert_same_step(plain, patched, batch(plain) | {"attention_mask": torch.randn(2, 1, 13, 13)})
    assert not report.fused
    x = torch.randn(2, 5, 16)
    assert torch.equal(*(m.mpnet.encoder.compute_position_bias(x) for m in (plain, patched)))


@variants(among=[*REWRITTEN, "falcon"])
def test_a_device_map(name, interpreted):
    hooks = pytest.importorskip("accelerate.hooks")
    patched = copy.deepcopy(plain := built(name))
    hooks.attach_execution_device_hook(patched, "cpu")
    report = lw.patch(patched, strict=True)
    assert hasattr(first_attention(patched, report), "_hf_hook")
    assert_same_step(plain, patched, batch(plain))
    assert all(report.calls.values())


@variants(among=REWRITTEN)
def test_copies_and_unpatching(name, interpreted):
    plain, patched, report = pair(built(name), strict=False)
    inputs, module = batch(plain), report.fused[0]
    for twin in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert_same_step(plain, twin, inputs)
        assert twin.get_submodule(module)._lorawave.calls
    lw.unpatch(patched.get_submodule(module))
    assert_same_step(plain, patched, inputs)
    lw.unpatch(patched)
    interpreted.clear()
    assert_same_step(plain, patched, inputs)
    assert not interpreted
    assert [(type(m), {*vars(m)}) for m in patched.modules()] == [
        (type(m), {*vars(m)}) for m in plain.modules()
    ]


@variants()
def test_torch_compile(name, interpreted):
    plain, patched, report = pair(built(name))
    torch.compiler.reset()
    graphs, backend = [], torch._dynamo.lookup_backend("aot_eager")
    patched.compile(backend=lambda *x: graphs.append(x[0]) or backend(*x), fullgraph=True)
    for length in (13, 18):  # The second makes the length symbolic.
        assert_same_step(plain, patched, batch(plain, length=length) | {"use_cache": False})
    assert all("lorawave.attention" in graph.code for graph in graphs) and not report.unfused


@full
def test_pretrained_mpnet(place):
    name = "sentence-transformers/all-mpnet-base-v2"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModel.from_pretrained(name, add_pooling_layer=False)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    plain, patched, report = pair(with_lora(model, target_modules=["q"]).to(place.device))
    texts = ["A kernel adds the bias as it goes. " * 17, "Short."]
    inputs, results = tokenizer(texts, padding=True, return_tensors="pt").to(place.device), []
    for each in (patched, plain):
        out = each(**inputs).last_hidden_state
        (loss := out[..., ::2].square().mean()).backward()
        gradients = {n: p.grad for n, p in each.named_parameters() if p.grad is not None}
        results.append({"loss": loss.detach(), "out": out.detach() / 1e3, **gradients})
    assert_same(*results)
    assert all(report.calls.values()) and any("relative_attention" in n for n in results[0])
