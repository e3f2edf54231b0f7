"""The fake quantisers, held to the real NNCF."""

import math

import pytest
import torch
from operator_cases import BF16, F16, F32, broadly, full, interpreted, leaves, opchecked
from tensors import assert_equal
from torch._dynamo.testing import CompileCounterWithBackend

import lorawave as lw
from lorawave import check, ops, reference

try:
    from nncf.torch.quantization import quantize_functions as nncf
except ImportError:  # The twin stands in. Where NNCF is installed, `test_the_twin` vouches for it.
    nncf = reference

LAYOUTS = {
    "rows": lambda n, k, g: ((n, k), (n, 1)),
    "columns": lambda n, k, g: ((n, k), (1, k)),
    "row groups": lambda n, k, g: ((n, k // g, g), (n, k // g, 1)),
    "column groups": lambda n, k, g: ((n // g, g, k), (n // g, 1, k)),
    "groups shared by rows": lambda n, k, g: ((n, k // g, g), (1, k // g, 1)),
    "groups shared by columns": lambda n, k, g: ((n // g, g, k), (n // g, 1, 1)),
    "scalar": lambda n, k, g: ((n, k), (1,)),
}
modes = pytest.mark.parametrize("symmetric", [True, False])


def problem(symmetric, n=48, k=128, group=16, rank=8, layout="row groups", dtypes=(BF16, BF16)):
    """Half the parameters lie on the weights' own extremes, where NNCF starts them."""
    shape, given = LAYOUTS[layout](n, k, group)
    tensors = {
        "input_": torch.randn(n, k).to(dtypes[0]),
        "A": (torch.randn(rank, k) / max(rank, 1) ** 0.5).to(dtypes[1]),
        "B": (torch.randn(n, rank) / 4).to(dtypes[1]),
    }
    shared = [d for d, size in enumerate((1,) * (len(shape) - len(given)) + given) if size == 1]
    grouped = tensors["input_"].float().view(shape)
    moved = torch.where(torch.rand(given) < 0.5, 1, 0.5 + torch.rand(given))
    low, high = (f(grouped, shared).view(given) * moved for f in (torch.amin, torch.amax))
    if symmetric:
        return shape, tensors | {"scale": torch.where(high > -low, -high, -low)}
    sign = torch.where(torch.rand(given) < 0.2, -1, 1)
    return shape, tensors | {"input_low_": low, "input_range_": (high - low) * sign}


def quantized(library, shape, tensors, bits=4, **options):
    symmetric = "scale" in tensors
    function = library.symmetric_quantize_lora if symmetric else library.asymmetric_quantize_lora
    low = -(2 ** (bits - 1)) if symmetric else 0
    levels = {"level_low": low, "level_high": low + 2**bits - 1, "levels": 2**bits, "eps": 1e-16}
    return function(input_shape=shape, **tensors, **levels | options)


def results(library, shape, tensors, device="cpu", bits=4, frozen=(), call=quantized):
    """NNCF runs on the CPU and uncompiled, where its arithmetic is as its source reads.

    It sums input_low's gradient in the weight's dtype. Whole numbers keep that sum exact.
    """
    tensors = {k: x.to(device).detach().requires_grad_(k not in frozen) for k, x in tensors.items()}
    trained = {k: x for k, x in tensors.items() if x.requires_grad}
    stance = "force_eager" if library is nncf else "default"
    with torch.compiler.set_stance(stance), check.deterministic():
        out = call(library, shape, tensors, bits)
        grad = torch.randint(-2, 3, out.shape, generator=torch.Generator().manual_seed(1))
        grads = torch.autograd.grad(out, list(trained.values()), grad.to(out))
    return {k: x.detach().cpu() for k, x in zip(["out", *trained], [out, *grads])}


def assert_like_nncf(library, shape, tensors, device="cpu", bits=4, frozen=()):
    found = results(library, shape, tensors, device, bits, frozen)
    expected = results(nncf, shape, tensors, "cpu", bits, frozen)
    for name, x in expected.items():
        assert (found[name].shape, found[name].dtype) == (x.shape, x.dtype)
    y, wanted = found.pop("out"), expected.pop("out")
    span = 2 * tensors["scale"] if "scale" in tensors else tensors["input_range_"]
    step = span.abs() / (2**bits - 2)  # Room for TuneRange's widening.
    error = (y.float() - wanted.float()).abs()
    assert (
        (error <= wanted.abs() * torch.finfo(y.dtype).eps)
        .logical_or(
            (error.view(shape) <= step * (1 + 2**bits * torch.finfo(y.dtype).eps)).view(y.shape)
        )
        .all()
    )
    last_bits = 2**-21 if lw.compiled.emulation.target == "trn2" and y.dtype == F32 else 0
    assert (error > last_bits * wanted.abs()).sum() <= y.numel() // 1000
    if "input_" in found:
        assert (found.pop("input_") != expected.pop("input_")).sum() <= y.numel() // 1000
    for name, x in expected.items():
        tolerance = max(3e-5, torch.finfo(x.dtype).eps) * x.abs().max().item() if x.numel() else 0
        assert_equal(found[name], x, atol=tolerance)


@modes
def test_int4_with_groups_of_64(place, symmetric):
    shape, tensors = problem(symmetric, 136, 640, 64, 16)
    assert_like_nncf(ops, shape, tensors, place.device, frozen=("input_",))


@broadly
@modes
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("bits", [4, 8])
def test_layouts(place, symmetric, layout, bits):
    assert_like_nncf(ops, *problem(symmetric, layout=layout), place.device, bits)


@broadly
@modes
@pytest.mark.parametrize("dtypes", [(F32, F32), (F32, BF16), (F16, BF16), (F16, F16), (BF16, F32)])
def test_dtypes(place, symmetric, dtypes):
    """The adapters hold few bits, so that no order of summing B A rounds."""
    shape, tensors = problem(symmetric, dtypes=dtypes)
    tensors |= {name: (tensors[name] * 64).round() / 64 for name in "AB"}
    assert_like_nncf(ops, shape, tensors, place.device, bits=8)


@modes
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtypes", [(BF16, BF16), (F32, F32), (F16, BF16)])
def test_the_twin(symmetric, layout, dtypes):
    pytest.importorskip("nncf")
    assert_like_nncf(reference, *problem(symmetric, layout=layout, dtypes=dtypes))


@broadly
@pytest.mark.parametrize(
    "sizes",
    [
        {"n": 33, "k": 70, "group": 7, "rank": 3},
        {"n": 1, "k": 131, "rank": 1, "layout": "rows"},
        {"n": 131, "k": 1, "rank": 17, "layout": "rows"},
        {"n": 20, "k": 384, "rank": 0, "layout": "rows"},
        {"n": 20, "k": 3 * 96, "group": 96, "rank": 32},
        {"n": 128, "k": 8, "group": 64, "rank": 264, "layout": "column groups"},
    ],
    ids=str,
)
def test_sizes(place, sizes):
    assert_like_nncf(ops, *problem(False, **sizes), place.device)


@interpreted
@pytest.mark.parametrize("frozen", [("A", "B"), ("input_", "A", "input_low_"), ("input_range_",)])
def test_frozen_tensors(place, frozen):
    assert_like_nncf(ops, *problem(False), frozen=frozen)


@interpreted
@pytest.mark.parametrize("bits", [2, 3])
def test_fewer_bits(place, bits):
    assert_like_nncf(ops, *problem(True), bits=bits)


@pytest.mark.parametrize("dtype", [BF16, full(F16)])
def test_levels_on_a_tie_of_the_last_rounding(place, dtype):
    """Every 16-bit scale in [1, 2), times every level. Many products lie between two outputs."""
    scale = torch.arange(1, 2, torch.finfo(dtype).eps)[:, None].repeat(1, 8)[..., None]
    weight = (scale * torch.arange(-256, 256).view(8, 64) / 256).flatten(1).to(dtype)
    adapters = {"A": weight.new_zeros(16, 512), "B": weight.new_zeros(len(weight), 16)}
    tensors, shape = {"input_": weight, **adapters, "scale": scale}, (len(weight), 8, 64)
    for bits in (4, 8):
        with torch.compiler.set_stance("force_eager"):
            expected = quantized(nncf, shape, tensors, bits)
        found = quantized(ops, shape, {k: x.to(place.device) for k, x in tensors.items()}, bits)
        if place.name != "trn2":  # Its last bit decides these ties otherwise.
            assert_equal(found, expected)


SYMMETRIC_ROW = [-9, -8, -2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 7, 7.5, 9]


@interpreted
@pytest.mark.parametrize(
    ("row", "parameters", "levels", "grads"),
    [
        (SYMMETRIC_ROW, {"scale": 8}, [-8, -8, -2, -2, 0, 0, 2, 2, 7, 7, 7], [19.7571]),
        (SYMMETRIC_ROW, {"scale": -8}, [-7, -7, -2, -2, 0, 0, 2, 2, 7, 8, 8], [7.8048]),
        (
            [-2, -1, -0.1, 0, 0.3, 1, 2.5, 3],
            {"input_low_": -1, "input_range_": 3.5},
            [-1, -1, 0, 0, 0.25, 1, 2.5, 2.75],
            [9, 8.0133],
        ),
    ],
)
def test_ties_end_points_and_the_mirrored_grid(place, row, parameters, levels, grads):
    k = len(row)
    trained = {name: torch.tensor(float(x), requires_grad=True) for name, x in parameters.items()}
    tensors = {"input_": torch.tensor([row]), "A": torch.zeros(1, k), "B": torch.zeros(1, 1)}
    out = quantized(ops, [1, k], tensors | trained)
    out.backward(torch.arange(1.0, k + 1)[None])
    assert out[0].tolist() == levels
    assert [x.grad.item() for x in trained.values()] == pytest.approx(grads, abs=1e-4)


@modes
def test_degenerate_ranges(place, symmetric):
    """An all-zero group, a scale below eps, and intervals that lie on one side of zero."""
    shape, tensors = problem(symmetric, 8, 640, 64, 16)
    tensors["input_"][0], tensors["B"][0] = 0, 0
    if symmetric:
        tensors["scale"][:3] = torch.tensor([0, 0, -1e-20]).view(3, 1, 1)
    else:
        tensors["input_low_"][:5] = torch.tensor([0, 1, -3, -1e-3, -1]).view(5, 1, 1)
        tensors["input_range_"][:5] = torch.tensor([0, 1, 1, 2, 0]).view(5, 1, 1)
    found = results(ops, shape, tensors, place.device, frozen=("input_",))
    assert_equal(found, results(nncf, shape, tensors, frozen=("input_",)), rtol=2**-7, atol=1e-4)
    assert all(x.isfinite().all() for x in found.values())


@broadly
def test_views(place):
    shape, tensors = problem(False)
    views = {k: x.to(place.device).mT.contiguous().mT for k, x in tensors.items()}
    views["A"] = torch.cat([views["A"]] * 2, 1)[:, 128:]
    views["B"] = torch.cat([views["B"]] * 2, 1)[:, :8]  # As NNCF's elastic ranks cut them.
    assert_like_nncf(ops, shape, {k: x.cpu() for k, x in views.items()}, place.device)
    assert_equal(quantized(ops, (48, -1, 16), views), quantized(ops, shape, views))


@interpreted
@pytest.mark.parametrize("size", [(0, 32), (8, 0)])
def test_an_empty_weight(place, size):
    tensors = {"input_": torch.ones(size), "A": torch.ones(2, size[1]), "B": torch.ones(size[0], 2)}
    found = results(ops, size, tensors | {"scale": torch.ones(size[0], 1)})
    assert found["out"].shape == size and not any(x.any() for x in found.values())


@modes
def test_skip_returns_the_weight_itself(symmetric):
    shape, tensors = problem(symmetric)
    for library in (ops, reference):
        assert quantized(library, shape, tensors, skip=True) is tensors["input_"]


@interpreted
def test_autocast_rounds_the_adapters(place):
    shape, tensors = problem(True, dtypes=(F32, F32))
    with torch.autocast("cpu", BF16):
        found = quantized(ops, shape, tensors)
    assert_equal(found, quantized(ops, shape, tensors | {k: tensors[k].to(BF16) for k in "AB"}))


@pytest.mark.parametrize(
    ("symmetric", "changes", "message"),
    [
        (True, {"level_low": 0, "level_high": 15}, r"symmetric grid of 16 levels needs \(-8, 7\)"),
        (True, {"level_low": -7, "level_high": 7, "levels": 15}, "Narrow ranges"),
        (False, {"level_low": -8, "level_high": 7}, r"asymmetric grid .* needs \(0, 15\)"),
        (False, {"level_high": 511, "levels": 512}, "2 to 8 bits"),
        (True, {"levels": 16.0}, "'levels' must be an integer"),
        (True, {"shape": (48, 8, 15)}, r"not a reshape of \[48, 128\]"),
        (True, {"shape": (48, -1, -1)}, "not a reshape"),
        (True, {"shape": 6144}, "sequence of sizes"),
        (True, {"scale": torch.ones(48, 7, 1)}, r"does not broadcast to \[48, 8, 16\]"),
        (True, {"scale": torch.ones(48, 1, 16)}, r"use \[N, 1\]"),
        (True, {"shape": (96, 64), "scale": torch.ones(96, 1)}, r"use \[N, 1\]"),
        (False, {"input_low_": torch.ones(48, 1, 1)}, "but input_range_ has"),
        (True, {"A": torch.ones(8, 127)}, r"'A' has shape \[8, 127\]"),
        (True, {"B": torch.ones(48, 8)}, "'B' has dtype torch.float32"),
        (True, {"input_": torch.ones(48, 8, 16)}, r"must be \[N, K\]"),
        (True, {"scale": torch.ones(1, device="meta")}, "'scale' is on meta"),
    ],
)
def test_errors(symmetric, changes, message):
    shape, tensors = problem(symmetric)
    options = {k: x for k, x in changes.items() if k.startswith("level")}
    tensors |= {k: x for k, x in changes.items() if k in tensors}
    with pytest.raises(lw.KernelError, match=message):
        quantized(ops, changes.get("shape", shape), tensors, **options)


@broadly
@modes
def test_opcheck(place, symmetric):
    shape, tensors = problem(symmetric, 8, 32, layout="column groups", group=4)
    inputs = leaves(tensors, place.device)
    assert opchecked(lambda: quantized(ops, shape, inputs).sum().backward()) == 2


@broadly
@modes
@pytest.mark.parametrize("backend", ["aot_eager", full("inductor")])
def test_nested_compiles_make_one_graph(place, symmetric, backend):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend(backend)
    inner = torch.compile(quantized, fullgraph=True, backend=backend)
    outer = torch.compile(lambda *x: inner(*x), fullgraph=True, backend=counter)
    given = ops, *problem(symmetric), place.device
    assert_equal(results(*given, call=outer), results(*given))
    assert counter.frame_count == 1


@interpreted
@modes
def test_thirty_layer_shapes_stay_below_the_recompile_limit(place, symmetric):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("eager")
    layers = [problem(symmetric, 2 + n, 32 + 16 * (n % 2), rank=4 + n % 3) for n in range(30)]
    each = torch.compile(quantized, fullgraph=True, backend=counter)
    expected = [quantized(ops, *layer) for layer in layers]
    assert_equal([each(ops, *layer) for layer in layers], expected)
    assert counter.frame_count <= 3
    whole = torch.compile(
        lambda: [quantized(ops, *layer) for layer in layers], fullgraph=True, backend="eager"
    )
    assert_equal(whole(), expected)


def test_a_nan_stays_in_its_place(place):
    shape, tensors = problem(True, 8, 640, 64, 16)
    tensors["input_"][3, 70] = math.nan
    out = quantized(ops, shape, {k: x.to(place.device) for k, x in tensors.items()})
    assert out.isnan().nonzero().tolist() == [[3, 70]]
