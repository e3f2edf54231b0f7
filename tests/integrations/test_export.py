"""Exported modules match torch in IREE's own runtime, in a process that imports no lorawave."""

import copy

import pytest
import stock_runtime
import torch
from operator_cases import BF16, F16, F32, full, soft_cap
from torch import nn

import lorawave as lw
from lorawave import ops, reference

pytest.importorskip("iree.turbine")

from lorawave.codegen import targets
from lorawave.integrations.turbine import tracing


class Adapted(nn.Linear):
    def __init__(self, features, outputs):
        super().__init__(features, outputs)
        self.a = nn.Parameter(torch.randn(4, features) / features**0.5)
        self.b = nn.Parameter(torch.randn(outputs, 4) / 2)

    def forward(self, x, library):
        return library.lora_linear(x, self.weight, self.a, self.b, self.bias, scaling=0.5)


class Block(nn.Module):
    """Self-attention with a T5 bias, grouped heads and padding, and LoRA on every projection."""

    def __init__(self, width=64, size=16):
        super().__init__()
        self.size, self.norm = size, nn.LayerNorm(width)
        self.q, self.k, self.v, self.o = (Adapted(width, width // n) for n in (1, 2, 2, 1))
        self.table = nn.Parameter(torch.randn(32, width // size))

    def forward(self, x, key_mask, library=ops):
        x = x.to(self.table.dtype)
        q, k, v = (
            layer(self.norm(x), library).unflatten(-1, (-1, self.size)).transpose(1, 2)
            for layer in (self.q, self.k, self.v)
        )
        heads = library.attention(q, k, v, ops.T5Bias(self.table), causal=True, key_mask=key_mask)
        return wide(x + self.o(heads.transpose(1, 2).flatten(2), library))


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs, library=ops):
        return self.function(library, *inputs)


def wide(x):
    """NumPy has no bfloat16."""
    return x.to(torch.promote_types(x.dtype, F32))


def tokens(batch, length, width=64):
    return torch.randn(batch, length, width), torch.rand(batch, length) < 0.8


def run(exported, calls, folder, driver="local-task"):
    exported.save(folder / "model.vmfb")
    return stock_runtime.run(folder / "model.vmfb", "main", calls, driver)


@torch.no_grad()
def assert_matches(module, exported, calls, folder, driver="local-task", dtype=F32):
    """The tolerance rule of `lorawave.check`."""
    doubled = copy.deepcopy(module).double()
    for inputs, found in zip(calls, run(exported, calls, folder, driver)):
        doubles = (x.double() if x.is_floating_point() else x for x in inputs)
        plain, exact = module(*inputs, library=reference), doubled(*doubles, library=reference)
        if isinstance(plain, torch.Tensor):
            plain, exact = [plain], [exact]
        for y, p, e in zip(found, plain, exact, strict=True):
            floor = {F32: 2**-20, F16: 2**-11, BF16: 2**-8}[dtype] * e.abs().max()
            assert (y.shape, y.dtype) == (p.shape, p.dtype)
            assert (y - e).abs().max() <= 2 * (p - e).abs().max() + floor


def test_attention_block_with_lora(tmp_path):
    block, calls = Block(), [tokens(2, 37), tokens(2, 37)]
    exported = lw.export(block, *calls[0])
    attention = ["attention", "expand_buckets", "find_spans", "zero_padding"]
    assert sorted(exported.kernels) == sorted([*attention, "lora_down", "lora_up", "lora_up"])
    assert_matches(block, exported, calls, tmp_path)


@pytest.mark.full
def test_dynamic_sizes(tmp_path):
    block, calls = Block(), [tokens(2, 37), tokens(3, 150), tokens(1, 1)]
    free = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}
    exported = lw.export(block, *calls[0], dynamic_shapes=(free, free))
    assert_matches(block, exported, calls, tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("dynamic", [False, True])
def test_bfloat16_weights(dynamic, tmp_path):
    block, calls = Block().to(BF16), [tokens(2, 37), tokens(3, 150)]
    free = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}
    exported = lw.export(block, *calls[0], dynamic_shapes=(free, free) if dynamic else None)
    assert_matches(block, exported, calls[: 1 + dynamic], tmp_path, dtype=BF16)


class Sums(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(64), nn.RMSNorm(64, 1e-6), nn.GroupNorm(1, 37)])

    def forward(self, x, library=ops):
        x = x.to(self.norms[0].weight.dtype)
        rows = x.flatten(1)
        found = [rows.sum(1), rows.mean(1), rows.var(1), rows.norm(dim=1), rows.log_softmax(1)]
        return tuple(map(wide, [*found, *(norm(x) for norm in self.norms)]))


def test_small_bfloat16_parameters_compile_and_sums_keep_torchs_accuracy(tmp_path):
    module, calls = Sums().to(BF16), [[(torch.randn(2, 37, 64) + 1).to(BF16).float()]]
    assert_matches(module, lw.export(module, *calls[0]), calls, tmp_path, dtype=BF16)


@pytest.mark.full
def test_options_and_several_results(tmp_path):
    def attend(library, q, k, bias, offset, seed):
        options = {"window": (9, 2), "score_mod": soft_cap, "dropout_p": 0.2, "return_lse": True}
        return library.attention(q, k, k * 2, bias, query_offset=offset, seed=seed, **options)

    def inputs(number):
        scalars = torch.tensor(number), torch.tensor(number << 40)
        return torch.randn(2, 2, 5, 8), torch.randn(2, 2, 30, 8), torch.randn(5, 30), *scalars

    module, calls = Function(attend), [inputs(25), inputs(3)]
    assert_matches(module, lw.export(module, *calls[0]), calls, tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("shape", [(9, 9), (3, 1, 9), (2, 1, 9, 1), ()])
def test_a_dense_bias_stays_broadcast(shape, tmp_path):
    def attend(library, q, bias):
        return library.attention(q, q * 2, q * 3, bias, causal=True)

    module, inputs = Function(attend), [torch.randn(2, 3, 9, 8), torch.randn(shape)]
    assert_matches(module, lw.export(module, *inputs), [inputs], tmp_path)
    program, _ = tracing.trace(module, tuple(inputs), None, targets.named("cpu"))
    launches = [x for x in program.graph.nodes if tracing.NAMESPACE in str(x.target)]
    passed = [x.meta["val"] for launch in launches for x in launch.all_input_nodes]
    assert passed and max(x.numel() for x in passed) == inputs[0].numel()


@pytest.mark.full
def test_a_broadcast_bias_with_dynamic_sizes(tmp_path):
    def attend(library, q, bias):
        return library.attention(q, q * 2, q * 3, bias[:, None])

    calls = [[torch.randn(batch, 3, n, 8), torch.randn(3, n)] for batch, n in ((2, 9), (1, 70))]
    batch, length = torch.export.Dim.DYNAMIC, torch.export.Dim.DYNAMIC
    shapes, module = {"inputs": ({0: batch, 2: length}, {1: length})}, Function(attend)
    assert_matches(module, lw.export(module, *calls[0], dynamic_shapes=shapes), calls, tmp_path)


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        more = {"decoder_input_ids": ids[:, 2:]} if self.model.config.is_encoder_decoder else {}
        return wide(self.model(input_ids=ids, attention_mask=mask, use_cache=False, **more).logits)


def whole_model(kind, dtype=F32):
    """Unpatched and patched, with a function that makes their arguments."""
    models = pytest.importorskip("patch_models")
    plain, patched, _ = models.pair(models.with_lora(models.base_model(kind).to(dtype)))

    def arguments(length):
        inputs = models.batch(plain, length=length)
        return inputs["input_ids"], inputs["attention_mask"]

    return Logits(plain).eval(), Logits(patched).eval(), arguments


@pytest.mark.full
@pytest.mark.parametrize("target", ["cpu", "sm_80", "sm_90a"])
@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_a_whole_patched_model(kind, target, tmp_path):
    plain, patched, arguments = whole_model(kind, F32 if target == "cpu" else BF16)
    calls, free = [arguments(13), arguments(40)], {1: torch.export.Dim.DYNAMIC}
    exported = lw.export(patched, *calls[0], target=target, dynamic_shapes=(free, free))
    assert {"attention", "lora_down", "lora_up"} <= set(exported.kernels)
    assert target == "cpu" or f".target {target}".encode() in exported.vmfb
    driver, doubled = stock_runtime.driver_of(target), copy.deepcopy(plain).double()
    for inputs, (found,) in zip(calls, run(exported, calls, tmp_path, driver)):
        exact = doubled(*inputs)
        assert (found - exact).norm() <= 2 * (plain(*inputs) - exact).norm()


@pytest.mark.full
def test_fused_projections_and_alibi(tmp_path):
    def block(library, x, weight, a, b):
        lora = ops.Lora(a, b, 0.5)
        q, k, v = library.fused_qkv_projection(x, weight, None, 3, 3, 8, lora=(lora, None, lora))
        heads = library.attention(q, k, v, ops.Alibi(), causal=True).transpose(1, 2).flatten(2)
        return library.fused_output_projection_residual(heads, weight[:24], None, x, lora=lora)

    inputs = [torch.randn(shape) / 4 for shape in ((2, 19, 24), (72, 24), (4, 24), (24, 4))]
    module = Function(block)
    assert_matches(module, lw.export(module, *inputs), [inputs], tmp_path)


@pytest.mark.full
def test_the_loss(tmp_path):
    def call(library, x, weight, target):
        return library.linear_cross_entropy(x, weight, target, reduction="none")

    inputs = torch.randn(3, 9, 16), torch.randn(300, 16), torch.randint(300, (3, 9))
    inputs[2][:, :2] = -100
    module = Function(call)
    assert_matches(module, lw.export(module, *inputs), [inputs], tmp_path)


def test_quantizers_give_the_bits_that_they_give_in_torch(tmp_path):
    def quantized(_, weight, a, b, scale):
        shared, levels = (weight, (12, 2, 16), a, b), (16, 1e-16)
        return (
            ops.symmetric_quantize_lora(*shared, scale, -8, 7, *levels),
            ops.asymmetric_quantize_lora(*shared, -scale, 2 * scale, 0, 15, *levels),
        )

    inputs = [torch.randn(shape) for shape in ((12, 32), (4, 32), (12, 4), (12, 2, 1))]
    (found,) = run(lw.export(Function(quantized), *inputs), [inputs], tmp_path)
    assert all(map(torch.equal, found, quantized(ops, *inputs)))


M, N = lw.symbols("M N")


@lw.kernel([lw.WorkgroupConstraint(M)])
def add_row_sums(x: lw.Memory[M, N], sums: lw.Memory[M], factor: float, shift: int):
    lw.atomic_add(lw.sum(lw.read(x), N) * factor + shift, sums)


def with_own_kernel(library, x):
    sums = torch.ones(x.shape[0], 2)
    add_row_sums(x, sums[:, 1], 2.0, shift=x.shape[0])
    return sums


def test_own_kernel_writes_a_view(tmp_path):
    calls = [[torch.randint(9, (rows, 6)).float()] for rows in (5, 133)]
    shapes = {"inputs": ({0: torch.export.Dim("rows")},)}
    exported = lw.export(Function(with_own_kernel), *calls[0], dynamic_shapes=shapes)
    for (x,), (found,) in zip(calls, run(exported, calls, tmp_path)):
        assert found.tolist() == [[1, 1 + 2 * sum(row) + len(x)] for row in x.tolist()]


@lw.kernel([lw.WorkgroupConstraint(M, 1)])
def mirror(x: lw.Memory[M], once: lw.Memory[M], twice: lw.Memory[M]):
    value = lw.read(x, {M: M - 1 - lw.self_index(M)})
    lw.atomic_add(value, once)
    lw.atomic_add(2 * value, twice)


@lw.kernel([lw.WorkgroupConstraint(M, 2)])
def shifted(x: lw.Memory[M, N], out: lw.Memory[M, N]):
    lw.write(lw.read(x, {M: lw.self_index(M) - 1}), out)


@pytest.mark.full
def test_a_broadcast_input_gives_zeros_outside_its_shape(tmp_path):
    def function(_, row):
        shifted(row.expand(3, 2), out := torch.empty(3, 2))
        return out

    row = torch.tensor([1.0, 2.0])
    ((found,),) = run(lw.export(Function(function), row), [[row]], tmp_path)
    assert found.tolist() == [[0, 0], [1, 2], [1, 2]]


def test_equal_tensors_keep_their_own_memory(tmp_path):
    def function(_, x):
        x = x + 1
        once, twice = x.clone(), x.clone()
        mirror(x, once, twice)
        return x, once, twice

    x = torch.arange(3.0)
    (found,) = run(lw.export(Function(function), x), [[x]], tmp_path)
    assert [y.tolist() for y in found] == [[1, 2, 3], [4, 4, 4], [7, 6, 5]]


def test_a_held_axis_cannot_be_dynamic():
    shapes = {"inputs": ({1: torch.export.Dim("columns")},)}
    with pytest.raises(Exception, match=r"(?s)columns.*constant \(6\)"):
        lw.export(Function(with_own_kernel), torch.ones(5, 6), dynamic_shapes=shapes)
    with lw.emulate("interpreter"):  # Kernels launch again after a failed export.
        assert with_own_kernel(ops, torch.ones(1, 6)).tolist() == [[1, 14]]


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        full("sm_80", b"mma.sync"),
        full("sm_90a", b"wgmma"),
        *(full(name, name.encode()) for name in ("gfx942", "gfx950", "gfx1100", "gfx1201")),
    ],
)
def test_block_compiles_for_gpus(target, instruction):
    vmfb = lw.export(Block(256, 64).to(BF16), *tokens(2, 200, 256), target=target).vmfb
    assert instruction in vmfb and b"_attention_v0" in vmfb


@pytest.mark.parametrize(("target", "mark"), [("sm_90a", b".target sm_90a"), ("gfx942", b"gfx942")])
def test_own_kernel_compiles_for_gpus(target, mark):
    vmfb = lw.export(Function(with_own_kernel), torch.ones(5, 6), target=target).vmfb
    assert mark in vmfb and b"add_row_sums" in vmfb


@pytest.mark.parametrize("exported", [False, full(True)])
def test_cuda_files_keep_a_negation_from_a_chain_of_maxima(exported, tmp_path):
    M = lw.symbols("M")

    @lw.kernel([lw.WorkgroupConstraint(M)])
    def largest(a: lw.Memory[M], b: lw.Memory[M], c: lw.Memory[M], out: lw.Memory[M]):
        lw.write(lw.maximum(lw.maximum(lw.read(a), -lw.read(b)), lw.read(c)), out)

    class Largest(nn.Module):
        def forward(self, a, b, c, out):
            largest(a, b, c, out := torch.empty_like(out))
            return out

    a, b, c, _ = given = [torch.randint(-99, 99, (64,), dtype=torch.int32) for _ in range(4)]
    make, source, name = (lw.export, Largest(), "main") if exported else (lw.compile, largest, "")
    make(source, *given, target="sm_90a").save(path := tmp_path / "largest.vmfb")
    assert b"not.b32" in path.read_bytes() and b"neg.s32" not in path.read_bytes()
    if torch.cuda.is_available():
        driver = stock_runtime.driver_of("sm_90a")
        [[found]] = stock_runtime.run(path, name or "largest", [given], driver)
        assert torch.equal(found, a.maximum(-b).maximum(c))


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_block_runs_on_cuda(target, tmp_path):
    driver = stock_runtime.driver_of(target)
    block, calls = Block(256, 64).to(BF16), [tokens(2, 200, 256)]
    exported = lw.export(block, *calls[0], target=target)
    assert_matches(block, exported, calls, tmp_path, driver, BF16)


def test_mistakes():
    with pytest.raises(ValueError, match=r"'module' must be a torch\.nn\.Module"):
        lw.export(torch.relu, torch.ones(3))
    with pytest.raises(ValueError, match="Unknown target 'tpu'"):
        lw.export(nn.ReLU(), torch.ones(3), target="tpu")
    with pytest.raises(ValueError, match="trn2 takes NKI source"):
        lw.export(nn.ReLU(), torch.ones(3), target="trn2")
    with pytest.raises(ValueError, match="'key_mask' has shape"):
        lw.export(Block(), tokens(2, 8)[0], tokens(2, 9)[1])
    with pytest.raises(lw.KernelError, match=r"(?s)could not compile Function.*linalg_eig"):
        lw.export(Function(lambda _, x: torch.linalg.eigh(x)[0]), torch.eye(3))
