"""`lora_linear` with packed weights, with DoRA, and with few tokens."""

import pytest
import torch
from operator_cases import BF16, F16, F32, assert_matches, broadly, full, interpreted, layer, leaves

import lorawave as lw
from lorawave import jit, ops, reference
from lorawave.dsl.errors import ArgumentError
from lorawave.kernels import tuning

GPUS = ["sm_90a", "gfx942"]
on_gpus = pytest.mark.parametrize("place", [full(x) for x in GPUS], indirect=True)


def four_bit(weight, **options):
    """As stored by bitsandbytes, and as it decodes that."""
    functional = pytest.importorskip("bitsandbytes.functional")
    codes, state = functional.quantize_4bit(weight.float(), **{"quant_type": "nf4"} | options)
    return ops.PackedWeight.four_bit(codes, state), functional.dequantize_4bit(codes, state)


def float8(weight, block=(32, 16), dtype=torch.float8_e4m3fn, kind=F32):
    sides = block or weight.shape
    counts = [-(-n // side) for n, side in zip(weight.shape, sides)]
    scales = ((torch.rand(counts, device=weight.device) + 0.5) / 64).to(kind)
    spread = scales.float().repeat_interleave(sides[0], 0).repeat_interleave(sides[1], 1)
    spread = spread[: weight.shape[0], : weight.shape[1]]
    codes = (weight / spread).to(dtype)
    packed = ops.PackedWeight.float8(codes, scales if block else scales.squeeze(), block)
    return packed, codes.float() * spread


def assert_packed_matches(place, pack, inputs, frozen=(), **options):
    """The twin gets the weight as its own library decodes it."""
    packed, decoded = pack(inputs.pop("weight").to(place.device))

    def call(library, x, **rest):
        weight = packed if library is ops else decoded.to(x.dtype)
        return library.lora_linear(x, weight, scaling=2.0, seed=3, **rest, **options)

    assert_matches(call, inputs, place, frozen)
    twin = reference.packed.unpacked(*packed, F32)
    torch.testing.assert_close(twin, decoded, rtol=1e-5, atol=0)


def kernels_of(target, function):
    with lw.emulate(target) as launched:
        function()
    return [kernel.name for kernel in launched]


@broadly
@pytest.mark.parametrize(
    "options",
    [
        dict(),
        dict(quant_type="fp4", compress_statistics=True),
        dict(blocksize=32, compress_statistics=True, quant_storage=BF16),
        dict(blocksize=128, quant_storage=F32),
        dict(blocksize=1024, compress_statistics=True),
    ],
    ids=str,
)
@pytest.mark.parametrize("tokens", [1, 20])
def test_four_bit_weights_as_stored(place, options, tokens):
    """Blocks straddle rows, and the smallest are more than one group."""
    inputs = layer(tokens, 168, 72, 4) | {"bias": torch.randn(72)}
    assert_packed_matches(place, lambda x: four_bit(x, **options), inputs)


@pytest.mark.parametrize(
    ("tokens", "dtype"), [(2, BF16), full(20, BF16), full(70, BF16), full(2, F16), full(70, F16)]
)
def test_nf4_with_double_quantisation(place, tokens, dtype):
    inputs = layer(tokens, 576, 72, 8, dtype)
    assert_packed_matches(place, lambda x: four_bit(x, compress_statistics=True), inputs)


@broadly
@pytest.mark.parametrize(
    "options",
    [dict(), dict(block=None, dtype=torch.float8_e5m2), dict(kind=torch.float8_e8m0fnu)],
    ids=str,
)
@pytest.mark.parametrize("tokens", [1, 20])
def test_float8_weights(place, options, tokens):
    assert_packed_matches(place, lambda x: float8(x, **options), layer(tokens, 72, 50, 4, BF16))


@pytest.mark.parametrize("tokens", [4, full(20)])
def test_float8_weights_with_long_rows(place, tokens):
    options = {"dtype": torch.float8_e5m2} if place.name == "trn2" else {}  # It has no e4m3.
    assert_packed_matches(place, lambda x: float8(x, **options), layer(tokens, 384, 50, 4, BF16))


@on_gpus
@pytest.mark.parametrize("pack", [lambda x: four_bit(x, compress_statistics=True), float8])
@pytest.mark.parametrize("tokens", [1, 20, 70])
def test_packed_weights_on_gpus(place, pack, tokens):
    """The backward pass has only `unpack` to add, which 70 tokens run forward too."""
    assert_packed_matches(place, pack, layer(tokens, 192, 72, 8, BF16), ("x", "lora_a", "lora_b"))


@pytest.mark.parametrize(("rank", "first"), [(16, "token_down"), (256, "slab_down")])
def test_sixteen_tokens_each_take_a_pass_only_over_a_small_adapter(processors, rank, first):
    processors(None)
    calls, given = [], layer(16, 1024, 64, rank, BF16)
    with lw.emulate("sm_90a"), jit.intercepted(lambda kernel, _: calls.append(repr(kernel))):
        ops.lora_linear(**given)
    assert first in calls[0]


def test_few_tokens_never_write_the_weight_out():
    x, weight, *adapter = layer(70, 64, 32, 4, BF16).values()
    packed = four_bit(weight)[0]
    few, many = (
        kernels_of("interpreter", lambda n=n: ops.lora_linear(x[:n], packed, *adapter))
        for n in (1, 70)
    )
    assert (few, many) == (["token_down", "token_up"], ["lora_down", "unpack", "lora_up"])


@pytest.mark.parametrize("tokens", [1, 20, 150])
def test_a_cpu_takes_long_rows_in_strips(tokens):
    x, weight, *adapter = layer(tokens, 320, 32, 4, BF16).values()
    for each in (weight, four_bit(weight)[0]):
        names = kernels_of("interpreter", lambda y=each: ops.lora_linear(x, y, *adapter))
        assert names == ["lora_down", "strip_up"]


def test_strips_leave_work_for_every_thread():
    for threads, columns in [(1, 768), (2, 384), (16, 96)]:
        assert tuning.strip_tiles(128, 576, 2048, 4, False, threads) == (128, columns, 576)


@pytest.mark.parametrize(
    ("tokens", "dtype"),
    [(1, F32), (5, F32), (20, F32), full(1, BF16), full(150, F32), full(150, BF16)],
)
def test_long_rows(place, tokens, dtype):
    inputs = layer(tokens, 1100, 130, 8, dtype) | {"bias": torch.randn(130)}
    assert_adapter_matches(place, inputs, 0.1, ("weight",))


@interpreted
def test_only_the_codes_are_saved(place):
    inputs, saved = leaves(layer(20, 64, 48, 4, BF16), "cpu"), []
    inputs["weight"] = four_bit(inputs["weight"].detach())[0]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        ops.lora_linear(**inputs)
    assert max(x.nbytes for x in saved) < 64 * 48 * 2


def test_wrong_packed_weights_are_refused():
    x, weight, *adapter = layer(3, 64, 32, 4).values()
    codes, packing = four_bit(weight, compress_statistics=True)[0]
    eight = float8(weight)[0]
    wrong = {
        "weight.codes": ops.PackedWeight(codes[:-1], packing),
        "weight.absmax": ops.PackedWeight(codes, packing._replace(scales=packing.scales[:-1])),
        "K=64": four_bit(weight.T.contiguous())[0],
        "whole bytes": four_bit(weight[:, :63].contiguous())[0],
        "weight.scales": ops.PackedWeight.float8(eight.codes, eight.packing.scales.T, (32, 16)),
    }
    for words, packed in wrong.items():
        with pytest.raises(ArgumentError, match=words):
            ops.lora_linear(x, packed, *adapter)
    with pytest.raises(ArgumentError, match="'codes' has dtype"):
        ops.PackedWeight.float8(weight, torch.ones(()))


def dora(tokens, features, outputs, rank, dtype):
    inputs = layer(tokens, features, outputs, rank, dtype)
    return inputs | {"bias": torch.randn(outputs), "magnitude": torch.randn(outputs)}


def assert_adapter_matches(place, inputs, p=0.0, frozen=()):
    def call(library, **x):
        return library.lora_linear(**x, scaling=2.0, dropout_p=p, seed=3)

    assert_matches(call, inputs, place, frozen)


@broadly
@pytest.mark.parametrize("p", [0.0, 0.2, full(1.0)])
@pytest.mark.parametrize(
    "sizes",
    [(300, 600, 70, 20, F32), (2, 40, 30, 3, BF16), (33, 40, 30, 8, F16), (0, 8, 8, 2, F32)],
)
def test_dora(place, sizes, p):
    inputs = dora(*sizes)
    inputs["magnitude"][0] = 0
    assert_adapter_matches(place, inputs, p)


@pytest.mark.full
def test_dora_on_a_four_bit_weight(place):
    inputs = dora(70, 576, 72, 8, BF16)
    assert_packed_matches(place, lambda x: four_bit(x, compress_statistics=True), inputs)


@on_gpus
@pytest.mark.parametrize("p", [0.0, 0.1])
def test_dora_on_gpus(place, p):
    assert_adapter_matches(place, dora(70, 520, 72, 8, BF16), p, ("weight", "bias"))


def test_a_wrong_magnitude_is_refused():
    with pytest.raises(ArgumentError, match="'magnitude' has shape"):
        ops.lora_linear(**layer(3, 8, 6, 2), magnitude=torch.ones(8))


@broadly
@pytest.mark.parametrize("dtype", [F32, F16, BF16])
@pytest.mark.parametrize("tokens", [1, 3])
def test_single_tokens(place, tokens, dtype):
    inputs = layer(tokens, 1100, 50, 40, dtype) | {"bias": torch.randn(50)}
    assert_adapter_matches(place, inputs, 0.1)


@on_gpus
@pytest.mark.parametrize(("tokens", "p"), [(2, 0.1), (17, 0.0), (40, 0.0), (70, 0.1)])
def test_a_contraction_is_cut_when_tiles_are_few(place, processors, monkeypatch, tokens, p):
    processors(None)
    monkeypatch.setattr(tuning, "WIDE_CUT", 512)
    inputs = layer(tokens, 2056 if tokens == 70 else 1096, 1032 if tokens == 17 else 136, 8, BF16)
    assert_adapter_matches(place, inputs, p, ("weight",))
    given = leaves(inputs, "cpu") | {"weight": inputs["weight"]}
    names = kernels_of(place.name, lambda: ops.lora_linear(**given).sum().backward())
    forward = {"token_down", "token_up"} if tokens == 2 else {"slab_down", "slab_up"}
    assert {*forward, "lora_gradients"} <= set(names)
