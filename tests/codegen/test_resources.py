"""The library's 16-bit kernels use the matrix instructions, spill nothing, and assemble cleanly."""

import re

import pytest
import torch
from operator_cases import BF16, F16, full, heads, layer, leaves

import lorawave as lw
from lorawave import jit, ops
from lorawave.codegen import targets
from lorawave.codegen.resources import find_ptxas, ptxas_log
from lorawave.ops import layer as halves
from lorawave.ops.layer import Dropout, Heads, Hidden, Linear, Norm, Output
from lorawave.ops.packed import Packing

INSTRUCTIONS = {
    "sm_90a": "wgmma.mma_async",
    "sm_80": "mma.sync",
    "gfx942": "v_mfma_f32",
    "gfx950": "v_mfma_f32",
}
TOKENS = 1024


def attention(size, dtype=BF16, kv_heads=4, bias=None, wrap=None, **options):
    inputs = heads(2, 4, TOKENS, TOKENS, size, dtype, kv_heads)
    inputs = leaves(inputs | ({} if bias is None else {"bias": bias}), "cpu")
    return ops.attention(**inputs | ({"bias": wrap(inputs["bias"])} if wrap else {}), **options)


def causal_t5(size):
    return attention(size, bias=torch.zeros(32, 4), wrap=ops.T5Bias, causal=True)


def causal_grouped(size):
    return attention(size, F16, kv_heads=2, causal=True)


def padded_t5_with_dropout(size):
    return attention(
        size,
        bias=torch.zeros(32, 4),
        wrap=lambda table: ops.T5Bias(table, bidirectional=True),
        key_mask=torch.ones(2, TOKENS, dtype=torch.bool),
        dropout_p=0.1,
        seed=1,
    )


def dense_bias(size):
    return attention(size, bias=torch.zeros(1, 4, TOKENS, TOKENS, dtype=BF16))


def adapter(features, outputs):
    made = leaves(layer(1, features, outputs, 16), "cpu")
    return ops.Lora(made["lora_a"], made["lora_b"], 2.0, 0.1, seed=1)


def trained(*shape):
    return torch.zeros(shape, dtype=BF16, requires_grad=True)


def qkv(size):
    x, weight = trained(2, TOKENS, 512), trained(8 * size, 512)
    three = [adapter(512, count * size) for count in (4, 2, 2)]
    parts = ops.fused_qkv_projection(x, weight, trained(8 * size), 4, 2, size, lora=three)
    return torch.cat(parts, 1)


def output(size):
    given = trained(2, 4, TOKENS, size), trained(512, 4 * size), trained(512)
    residual = trained(2, TOKENS, 512)
    return ops.fused_output_projection_residual(*given, residual, lora=adapter(4 * size, 512))


def lora(rank, tokens=TOKENS, width=512):
    inputs = leaves(layer(tokens, width, width, rank, BF16), "cpu")
    return ops.lora_linear(**inputs, dropout_p=0.1, seed=1)


def loss(width):
    target = torch.zeros(TOKENS, dtype=torch.int64)
    x, weight = trained(TOKENS, width), trained(4000, width).detach()
    return ops.linear_cross_entropy(x, weight, target)


def quantizer(group):
    weight, shape = torch.zeros(512, 512, dtype=BF16), (512, 512 // group, group)
    low, span = torch.ones(2, *shape[:2], 1, requires_grad=True)
    adapters = trained(32, 512), trained(512, 32)
    return ops.asymmetric_quantize_lora(weight, shape, *adapters, low, span, 0, 15, 16, 1e-16)


def linear(features, outputs, p):
    made = adapter(features, outputs)
    dropout = Dropout(torch.tensor(1), outputs, p) if p else Dropout()
    return Linear(torch.zeros(outputs, features, dtype=BF16), None, made.a, made.b, 2.0, dropout)


def norm(size):
    return Norm(torch.ones(size, dtype=BF16), eps=1e-6)


def attention_half(p, width=2048, size=128):
    """With dropout, it also has Qwen 3's norms."""
    three = [linear(width, n, p) for n in (width, width // 4, width // 4)]
    turn = torch.ones(2, 1, TOKENS, size, dtype=BF16)
    made = Heads(size, norm(width), *three, *[norm(size) if p else Norm()] * 2, *turn)
    end = Output(linear(width, width, p))
    return halves.attention_half(trained(2, TOKENS, width), made, end, causal=True)


def mlp_half(p, width=2048):
    """With dropout, it also has Gemma's activation and last norm."""
    two = [linear(width, 4 * width, p) for _ in range(2)]
    hidden = Hidden("gelu_tanh" if p else "silu", norm(width), *two)
    end = Output(linear(4 * width, width, p), norm=norm(width) if p else Norm())
    return halves.mlp_half(trained(2, TOKENS, width), hidden, end)


def compiled_for(target, forward):
    """Every kernel of the forward and backward passes. None of them runs."""
    calls = []
    with lw.emulate(target), jit.intercepted(lambda *call: calls.append(call)):
        result = forward()
        result.backward(torch.zeros_like(result))
    return list(dict.fromkeys(lw.compile(kernel, *x, target=target) for kernel, x in calls))


def faults(kernel):
    assembly = kernel.stages["asm"]
    instruction = INSTRUCTIONS.get(kernel.target, "v_wmma_f32")
    multiplies = " mma(" in kernel.stages["graph"] and kernel.name != "dora_gain"  # It is float32.
    if multiplies and instruction not in assembly:
        yield f"has no {instruction}"
    if kernel.target.startswith("gfx"):
        spilled = kernel.resources["spill_bytes"]
    else:
        log = ptxas_log(assembly.encode(), targets.GPUS[kernel.target].arch)
        spilled = int(re.search(r"(\d+) bytes spill stores", log)[1])
        # Among these is "wgmma.mma_async instructions are serialized".
        yield from re.findall(r"(?:Potential Performance Loss|warning).*", log)
    if spilled:
        yield f"spills {spilled} bytes"


BY_HEAD = causal_t5, causal_grouped, padded_t5_with_dropout, dense_bias, qkv, output
PROBLEMS = [(forward, size) for forward in BY_HEAD for size in (64, 128)]
PROBLEMS += [(lora, 16), (lora, 64), (loss, 2048), (quantizer, 64)]
PROBLEMS += [(half, p) for half in (attention_half, mlp_half) for p in (0.0, 0.1)]
BRIEF = [("sm_90a", causal_t5, 128), ("gfx942", causal_t5, 128)]
EVERY = [(target, *problem) for target in INSTRUCTIONS for problem in PROBLEMS]


@pytest.mark.parametrize(
    ("target", "forward", "size"), [case if case in BRIEF else full(*case) for case in EVERY]
)
def test_forward_and_backward(target, forward, size):
    assert_clean(target, forward, size)


@pytest.mark.full
@pytest.mark.parametrize("target", ["cpu", "sm_75", "sm_120", "gfx1100", "gfx1201", "trn2"])
@pytest.mark.parametrize(("forward", "size"), [(attention_half, 0.1), (mlp_half, 0.1), (loss, 512)])
def test_a_layer_and_the_loss_compile_for_the_other_targets(target, forward, size):
    assert len(compiled_for(target, lambda: forward(size))) > 3


@pytest.mark.full
@pytest.mark.parametrize("target", ["gfx1100", "gfx1201"])
@pytest.mark.parametrize(
    ("forward", "size"), [(padded_t5_with_dropout, 128), (dense_bias, 128), (mlp_half, 0.1)]
)
def test_the_kernels_with_most_registers_do_not_spill_on_rdna(target, forward, size):
    assert_clean(target, forward, size)


@pytest.mark.full
@pytest.mark.parametrize("target", ["sm_75", "gfx942", "gfx1100"])
def test_float32_heads_of_256_fit_64_kib(target):
    kernels = compiled_for(target, lambda: attention(256, torch.float32, causal=True))
    assert {"attention", "attention_dq", "attention_dkv"} <= {x.name for x in kernels}


def long_causal(size, length=16384):
    return ops.attention(**leaves(heads(1, 16, length, length, size, BF16, 8), "cpu"), causal=True)


@pytest.mark.full
@pytest.mark.parametrize("forward", [causal_t5, padded_t5_with_dropout, long_causal])
def test_hoppers_own_backward_passes_of_attention(forward):
    assert_clean("sm_90a", forward, 128)


@pytest.mark.full
@pytest.mark.parametrize("size", [32, 64, 96])
def test_five_products_in_narrow_heads(size):
    assert_clean("sm_90a", long_causal, size)


@pytest.mark.full
@pytest.mark.parametrize("size", [192, 256])
def test_deep_products_on_hopper(size):
    """Only the pass for `dv` may spill, at 256."""
    kernels = compiled_for("sm_90a", lambda: long_causal(size))
    found = [x for kernel in kernels for x in faults(kernel)]
    assert len(found) <= (size == 256) and all(x.startswith("spills") for x in found)


@pytest.mark.full
@pytest.mark.parametrize("size", [192, 256])
def test_wide_keys_and_values_in_one_launch(size):
    assert_clean("sm_90a", lambda size: long_causal(size, 2048), size)


def narrow_lora(width):
    return lora(16, 8192, width)


def narrow_output(count):
    given = trained(1, count, 8192, 64), trained(64 * count, 64 * count), None
    return ops.fused_output_projection_residual(*given, trained(1, 8192, 64 * count))


def short_lora(tokens):
    return lora(16, tokens, 576)


@pytest.mark.full
@pytest.mark.parametrize(
    ("forward", "size"),
    [
        *((forward, size) for forward in (causal_t5, padded_t5_with_dropout) for size in (64, 128)),
        *((narrow_lora, width) for width in (576, 768)),
        *((short_lora, tokens) for tokens in (512, 1024, 2048, 3072)),
        (qkv, 64),
        (output, 64),
        (narrow_output, 9),
    ],
)
def test_tiles_for_grids_that_do_not_fill_a_gpu(processors, forward, size):
    processors(None)
    assert_clean("sm_90a", forward, size)


def four_bit(outputs, features):
    """NF4's layout, with double quantisation."""
    blocks, byte = outputs * features // 64, torch.uint8
    nested = torch.zeros(256), torch.zeros(-(-blocks // 256)), torch.zeros(())
    scales = torch.zeros(blocks, dtype=byte), torch.zeros(16), *nested
    packing = Packing("four_bit", (outputs, features), (64,), *scales)
    return ops.PackedWeight(torch.zeros(32 * blocks, 1, dtype=byte), packing)


@pytest.mark.full
@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
@pytest.mark.parametrize(
    ("tokens", "packed", "dora", "rank"),
    [
        *((tokens, packed, False, 16) for tokens in (1, 8, 32, 100) for packed in (False, True)),
        (4096, True, True, 16),
        (4096, False, False, 256),
        (16384, False, False, 256),
    ],
)
def test_variants_of_lora(processors, target, tokens, packed, dora, rank):
    def forward(width):
        inputs = leaves(layer(tokens, width, width, rank, BF16), "cpu")
        inputs["weight"] = four_bit(width, width) if packed else inputs["weight"].detach()
        magnitude = torch.ones(width, requires_grad=True) if dora else None
        return ops.lora_linear(**inputs, dropout_p=0.1 * (rank == 16), seed=1, magnitude=magnitude)

    processors(None)
    assert_clean(target, forward, 4096)


def assert_clean(target, forward, size):
    if target.startswith("sm") and find_ptxas() is None:
        pytest.skip("needs ptxas")
    kernels = compiled_for(target, lambda: forward(size))
    assert sum(" mma(" in kernel.stages["graph"] for kernel in kernels) >= 2
    found = [f"{kernel.name} {fault}" for kernel in kernels for fault in faults(kernel)]
    assert not found, "; ".join(found)
