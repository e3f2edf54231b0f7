"""The lane emulator, on small hand-written kernels."""

import contextlib
import itertools
import json
import os
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

from lorawave.dsl.errors import EmulationError
from lorawave.emulators.lanes import LaneProgram, Region
from lorawave.emulators.lanes.machine.matrix import AMD

RANDOM = np.random.default_rng(0)
TYPES = {"int8": "i8", "int16": "i16", "int32": "i32", "int64": "i64", "bool": "i1"}
TYPES |= {"float16": "f16", "bfloat16": "bf16", "float32": "f32"}


def aligned(array):
    raw = np.empty(array.nbytes + 128, np.uint8)
    result = raw[-raw.ctypes.data % 128 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    result[...] = array
    return result


def small_integers(*shape, dtype=np.float32):
    """Products and sums of these are exact."""
    return RANDOM.integers(-4, 5, shape).astype(np.float32).astype(dtype)


class Kernel:
    """Writes a kernel over named arrays. A value is its name, and Python integers are i32."""

    def __init__(self, arch="sm_80", threads=32, shared=0, **arrays):
        self.arch, self.threads = arch, threads
        self.arrays = {name: aligned(array) for name, array in arrays.items()}
        self.lines, self.types, self.names = [], {}, (f"%v{n}" for n in itertools.count())
        self.line = 1
        self.thread = self.cast("index_cast", self.op("gpu.thread_id x", "index"), "i32")
        self.base = {}
        for index, name in enumerate(arrays):
            text = f"hal.interface.binding.subspan layout(#layout) binding({index}) : memref<i8>"
            self.base[name] = self.pointer_of(self.op(text, "memref<i8>"), "i64")
        if shared:
            kind = f"memref<{shared}xi8, #gpu.address_space<workgroup>>"
            self.base["shared"] = self.pointer_of(self.op(f"memref.alloc() : {kind}", kind), "i32")

    def op(self, text, kind=None):
        name = next(self.names)
        self.types[name] = kind
        self.lines.append(f'{f"{name} = " if kind else ""}{text} loc("kernel.py":{self.line}:0)')
        return name

    def value(self, x, kind="i32"):
        return x if isinstance(x, str) else self.op(f"arith.constant {x} : {kind}", kind)

    def arith(self, name, a, b):
        a = self.value(a)
        kind = self.types[a]
        text = f"arith.{name} {a}, {self.value(b, kind)} : {kind}"
        return self.op(text, "i1" if name.startswith("cmp") else kind)

    def cast(self, name, x, kind):
        return self.op(f"arith.{name} {x} : {self.types[x]} to {kind}", kind)

    def pointer_of(self, memref, kind):
        text = f"memref.extract_aligned_pointer_as_index {memref} : {self.types[memref]} -> index"
        return self.cast("index_castui", self.op(text, "index"), kind)

    def at(self, name, stride=0, offset=0, index=None):
        """The address `offset + stride * index` in an array. The index defaults to the thread."""
        index = self.thread if index is None else index
        offset = self.arith("addi", self.arith("muli", index, stride), offset)
        wide = offset if name == "shared" else self.cast("extsi", offset, "i64")
        return self.arith("addi", self.base[name], wide)

    def pointer(self, address):
        kind = "!llvm.ptr<3>" if self.types[address] == "i32" else "!llvm.ptr<1>"
        return self.op(f"llvm.inttoptr {address} : {self.types[address]} to {kind}", kind)

    def load(self, address, kind="i32", alignment=4):
        p = self.pointer(address)
        return self.op(f"llvm.load {p} <alignment = {alignment}> : {self.types[p]} -> {kind}", kind)

    def store(self, value, address, alignment=4):
        p, x = self.pointer(address), self.value(value)
        self.op(f"llvm.store {x}, {p} <alignment = {alignment}> : {self.types[x]}, {self.types[p]}")

    def read(self, name):
        """The thread's element or row of an array."""
        array = self.arrays[name]
        kind = TYPES[array.dtype.name]
        kind = f"vector<{array.shape[1]}x{kind}>" if array.ndim > 1 else kind
        return self.load(self.at(name, array.strides[0]), kind, array.itemsize)

    def write(self, value, name="out"):
        array = self.arrays[name]
        self.store(value, self.at(name, array.strides[0]), array.itemsize)

    def words(self, name):
        stride = self.arrays[name].strides[0]
        return [self.load(self.at(name, stride, offset)) for offset in range(0, stride, 4)]

    def write_all(self, scalars, name="out"):
        kind = f"vector<{len(scalars)}x{self.types[scalars[0]]}>"
        self.write(self.op(f"vector.from_elements {', '.join(scalars)} : {kind}", kind), name)

    def asm(self, text, *inputs, results=(), tied=0):
        """The first `tied` inputs are tied to the results."""
        inputs = [self.value(x) for x in inputs]
        kinds = [self.types[x] for x in inputs]
        letters = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "f32": "f"}
        rules = [f"={letters[kind]}" for kind in results]
        rules += [str(n) if n < tied else letters[kind] for n, kind in enumerate(kinds)]
        struct = f"!llvm.struct<({', '.join(results)})>"
        kind = struct if len(results) > 1 else "".join(results)
        call = self.op(
            f'llvm.inline_asm has_side_effects "{text}", "{",".join(rules)}" {", ".join(inputs)}'
            f" : ({', '.join(kinds)}) -> {kind or '()'}",
            kind,
        )
        if len(results) <= 1:
            return call
        return [
            self.op(f"llvm.extractvalue {call}[{n}] : {kind}", x) for n, x in enumerate(results)
        ]

    @contextlib.contextmanager
    def when(self, predicate, bound):
        """Runs the block in the threads whose index compares so with `bound`."""
        self.lines.append(f"scf.if {self.arith(f'cmpi {predicate},', self.thread, bound)} {{")
        yield
        self.lines.append("}")

    @contextlib.contextmanager
    def blamed(self):
        """The ops that an error is expected to name."""
        self.line = 7
        yield
        self.line = 1

    def run(self, workgroups=1, constants=(), readonly=()):
        bindings = ", ".join(["#hal.pipeline.binding<storage_buffer>"] * len(self.arrays))
        body = "\n".join(self.lines)
        mlir = f"""
        #layout = #hal.pipeline.layout<constants = 2, bindings = [{bindings}]>
        #info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline
          workgroup_size = [{self.threads}, 1, 1]
          subgroup_size = {64 if self.arch.startswith("gfx9") else 32}>
        hal.executable.source private @executable {{ builtin.module {{
          func.func @kernel() attributes {{translation_info = #info}} {{
            {body}
            return
          }}
        }} }}"""
        regions = [
            Region(name, array.ctypes.data, array.nbytes, name not in readonly)
            for name, array in self.arrays.items()
        ]
        program = LaneProgram(mlir, "kernel", self.arch)
        program.launch(workgroups, [region.address for region in regions], constants, regions)
        return self.arrays["out"]

    def fails(self, message, **options):
        with pytest.raises(EmulationError, match=f"^kernel.py:7: .*{message}"):
            self.run(**options)


def zeros(*shape, dtype=np.int32):
    return np.zeros(shape, dtype)


def registers(start, count):
    return "{" + ", ".join(f"${n}" for n in range(start, start + count)) + "}"


# Arithmetic and control flow

LOW = -(2**31)
NAN = float("nan")


@pytest.mark.parametrize("uniform", [False, True])
@pytest.mark.parametrize(
    ("text", "operands", "dtype", "expected"),
    [
        ("arith.addi {}, {} : i32", (2**31 - 1, 1), np.int32, LOW),
        ("arith.divsi {}, {} : i32", (-7, 2), np.int32, -3),
        ("arith.remsi {}, {} : i32", (-7, 2), np.int32, -1),
        ("arith.floordivsi {}, {} : i32", (-7, 2), np.int32, -4),
        ("arith.ceildivsi {}, {} : i32", (7, 2), np.int32, 4),
        ("arith.divui {}, {} : i32", (-2, 2), np.int32, 2**31 - 1),
        ("arith.shrui {}, {} : i32", (LOW, 31), np.int32, 1),
        ("arith.shrsi {}, {} : i32", (LOW, 31), np.int32, -1),
        ("arith.maxui {}, {} : i32", (-1, 5), np.int32, -1),
        ("arith.cmpi ult, {}, {} : i32", (-1, 5), bool, False),
        ("arith.extui {} : i32 to i64", (-1,), np.int64, 2**32 - 1),
        ("arith.trunci {} : i32 to i1", (2,), bool, False),
        ("arith.uitofp {} : i32 to f32", (LOW,), np.float32, 2.0**31),
        ("arith.fptosi {} : f32 to i32", (-2.75,), np.int32, -2),
        ("arith.truncf {} : f32 to bf16", (1 + 3 / 256,), bfloat16, 1 + 4 / 256),
        ("arith.bitcast {} : f32 to i32", (-0.0,), np.int32, LOW),
        ("arith.maxnumf {}, {} : f32", (NAN, 1.0), np.float32, 1.0),
        ("arith.maximumf {}, {} : f32", (NAN, 1.0), np.float32, NAN),
        ("arith.cmpf one, {}, {} : f32", (NAN, 1.0), bool, False),
        ("arith.cmpf uge, {}, {} : f32", (NAN, 1.0), bool, True),
        ("math.fma {}, {}, {} : f32", (1 + 2**-13, 1 - 2**-13, -1.0), np.float32, -(2**-26)),
        ("math.roundeven {} : f32", (2.5,), np.float32, 2.0),
        ("math.rsqrt {} : f32", (16.0,), np.float32, 0.25),
        ('llvm.call_intrinsic "llvm.exp2.f32"({}) : (f32) -> f32', (3.0,), np.float32, 8.0),
    ],
)
def test_scalar_op(text, operands, dtype, expected, uniform):
    kind = "i32" if isinstance(operands[0], int) else "f32"
    inputs = np.array(operands, np.int32 if kind == "i32" else np.float32)
    k = Kernel(x=inputs, out=zeros(32, dtype=dtype))
    if uniform:
        names = [k.value(bits) for bits in inputs.view(np.int32).tolist()]
        names = [k.cast("bitcast", name, kind) for name in names]
    else:
        names = [k.load(k.at("x", 0, 4 * n), kind) for n in range(len(inputs))]
    k.write(k.op(text.format(*names), TYPES[np.dtype(dtype).name]))
    np.testing.assert_array_equal(k.run().astype(float), expected)


@pytest.mark.parametrize("bits", [32, 64])
def test_high_product(bits):
    x = RANDOM.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), 32).astype(f"int{bits}")
    k = Kernel(x=x, out=x * 0)
    a, b = k.read("x"), k.value(-3, f"i{bits}")
    k.lines.append(f"%low, %high = arith.mului_extended {a}, {b} : i{bits}")
    k.types["%high"] = f"i{bits}"
    k.write("%high")
    expected = [n % 2**bits * (2**bits - 3) >> bits for n in x.tolist()]
    assert k.run().view(f"uint{bits}").tolist() == expected


def test_vectors_pack_low_element_first():
    x = RANDOM.integers(0, 1000, (32, 4)).astype(np.int16)
    k = Kernel(x=x, out=zeros(32))
    kind = "vector<4xi16>"
    other = k.op(f"arith.constant dense<[1, 2, 3, -4]> : {kind}", kind)
    first = k.op(f"vector.extract {k.read('x')}[2] : i16 from {kind}", "i16")
    mixed = k.op(f"vector.insert {first}, {other}[0] : i16 into {kind}", kind)
    pair = k.op(f"vector.shuffle {other}, {mixed} [4, 1] : {kind}, {kind}", "vector<2xi16>")
    k.write(k.op(f"llvm.bitcast {pair} : vector<2xi16> to i32", "i32"))
    np.testing.assert_array_equal(k.run(), x[:, 2].astype(int) + (2 << 16))


def test_loop_around_divergent_branch():
    k = Kernel(out=zeros(2, 32))
    zero, one = k.value(0), k.value(1)
    group = k.cast("index_cast", k.op("hal.interface.workgroup.id[0] : index", "index"), "i32")
    k.types["%total"] = "i32"
    k.lines.append(f"""
        %stop = hal.interface.constant.load layout(#layout) ordinal(1) : i32
        %total = scf.for %i = {zero} to %stop step {one} iter_args(%sum = {group}) -> i32 : i32 {{
          %below = arith.cmpi slt, %i, {k.thread} : i32
          %next = scf.if %below -> i32 {{
            %more = arith.addi %sum, %i : i32
            scf.yield %more : i32
          }} else {{
            scf.yield %sum : i32
          }}
          scf.yield %next : i32
        }}""")
    k.store("%total", k.at("out", 4, k.arith("muli", group, 128)))
    expected = [[group + sum(range(min(thread, 9))) for thread in range(32)] for group in (0, 1)]
    assert k.run(workgroups=2, constants=[0, 9]).tolist() == expected


def test_shuffles_stay_within_a_wave():
    k = Kernel("gfx942", 128, out=zeros(128))
    k.lines.append(f"%x, %ok = gpu.shuffle xor {k.thread}, {k.value(33)}, {k.value(64)} : i32")
    k.types["%x"] = "i32"
    k.write("%x")
    np.testing.assert_array_equal(k.run(), np.arange(128) ^ 33)
    k = Kernel(threads=64, out=zeros(64))
    k.write(k.asm("shfl.sync.idx.b32 $0, $1, 3, 31, -1;", k.thread, results=["i32"]))
    assert k.run().tolist() == [3] * 32 + [35] * 32


def test_guarded_load_keeps_its_tied_input():
    k = Kernel(x=np.arange(5, dtype=np.int32), out=zeros(32))
    inside = k.arith("cmpi slt,", k.thread, 5)
    text = "@$3 ld.global.nc.b32 $0, [$2+-4];"
    k.write(k.asm(text, -1, k.at("x", 4, 4), inside, results=["i32"], tied=1))
    assert k.run().tolist() == [0, 1, 2, 3, 4] + [-1] * 27


def test_paired_conversion_puts_its_first_operand_high():
    k = Kernel(out=zeros(32, 2, dtype=bfloat16))
    k.write(k.asm("cvt.rn.bf16x2.f32 $0, 0f40000000, $1;", k.value(1.0, "f32"), results=["i32"]))
    assert k.run().tolist() == [[1, 2]] * 32


def test_colliding_atomics_add_up():
    k = Kernel(threads=64, shared=4, out=zeros(2))
    k.asm("red.global.add.s32 [$0], $1;", k.at("out"), k.thread)
    k.store(0, k.at("shared"))
    k.op("gpu.barrier")
    k.op(
        f"llvm.atomicrmw add {k.pointer(k.at('shared'))}, {k.thread} monotonic : !llvm.ptr<3>, i32",
        "i32",
    )
    k.op("gpu.barrier")
    k.store(k.load(k.at("shared")), k.at("out", 0, 4))
    assert k.run().tolist() == [2016, 2016]


# Matrix instructions


@pytest.mark.parametrize(
    ("arch", "name", "entry"),
    [
        ("gfx942", "mfma 16x16x16", "cdna3_mfma_f32_16x16x16"),
        ("gfx942", "mfma 32x32x8", "cdna3_mfma_f32_32x32x8"),
        ("gfx1100", "wmma 16x16x16", "rdna3_wmma_f32_16x16x16"),
        ("gfx1201", "wmma 16x16x16", "rdna4_wmma_f32_16x16x16"),
    ],
)
def test_layouts_equal_amds_tables(arch, name, entry):
    if "LORAWAVE_VENDOR_DATA" not in os.environ:
        pytest.skip("LORAWAVE_VENDOR_DATA is not set")
    path = Path(os.environ["LORAWAVE_VENDOR_DATA"], "amd_layouts.json")
    tables, instruction = json.loads(path.read_text())[entry], AMD[arch][name]
    for matrix, fragment in zip("ABD", (instruction.a, instruction.b, instruction.d)):
        assert np.dstack((fragment.rows, fragment.columns)).tolist() == tables[matrix]


def amd_product(arch, name, a, b, c):
    k = Kernel(arch, len(a), a=a, b=b, out=c)
    x, y, z = map(k.read, ("a", "b", "out"))
    with k.blamed():
        text = f"amdgpu.{name} {x} * {y} + {z} : {k.types[x]}, {k.types[y]}, {k.types[z]}"
        result = k.op(text, k.types[z])
    k.write(result)
    return k


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize(("arch", "name"), [(arch, name) for arch in AMD for name in AMD[arch]])
def test_amd_product_in_two_waves(arch, name, dtype):
    def held(matrices, fragment):
        return np.concatenate(matrices[:, fragment.rows, fragment.columns])

    layout = AMD[arch][name]
    a, b, c = (small_integers(2, *fragment.shape) for fragment in (layout.a, layout.b, layout.d))
    operands = held(a, layout.a).astype(dtype), held(b, layout.b).astype(dtype), held(c, layout.d)
    result = amd_product(arch, name, *operands).run()
    np.testing.assert_array_equal(result, held(a @ b + c, layout.d))


def test_rdna3_half_waves_must_agree():
    a, c = small_integers(32, 16, dtype=np.float16), zeros(32, 8, dtype=np.float32)
    amd_product("gfx1100", "wmma 16x16x16", a, a, c).fails("two halves of a wave")
    amd_product("gfx1201", "wmma 16x16x16", a, a, c).fails("takes 8 16-bit floats")


def from_accumulators(out):
    """The matrix in NVIDIA's accumulators, one row of `out` to a thread."""
    warps, blocks = len(out) // 32, out.shape[1] // 4
    tiles = out.reshape(warps, 8, 4, blocks, 2, 2)  # warp, row, pair, block, half, column
    return tiles.transpose(0, 4, 1, 3, 2, 5).reshape(16 * warps, 8 * blocks)


def test_cp_async_ldmatrix_and_mma():
    a, b = small_integers(16, 16), small_integers(16, 8)
    k = Kernel(shared=768, a=a.astype(bfloat16), b=b.astype(bfloat16), out=zeros(32, 4, dtype="f4"))
    copy = "cp.async.cg.shared.global [$0], [$1], 16, 16;"
    k.asm(copy, k.at("shared", 16), k.at("a", 16))
    with k.when("slt", 16):
        k.asm(copy, k.at("shared", 16, 512), k.at("b", 16))
    k.asm("cp.async.commit_group; cp.async.wait_group 0;")
    row, half = k.arith("andi", k.thread, 15), k.arith("andi", k.thread, 16)
    text = f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {registers(0, 4)}, [$4];"
    x = k.asm(text, k.at("shared", 32, half, row), results=["i32"] * 4)
    text = "ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {$0, $1}, [$2+512];"
    y = k.asm(text, k.at("shared", 16), results=["i32"] * 2)
    text = "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
    text += f"{registers(0, 4)}, {registers(8, 4)}, {registers(12, 2)}, {registers(0, 4)};"
    k.write_all(k.asm(text, *[k.value(1.0, "f32")] * 4, *x, *y, results=["f32"] * 4, tied=4))
    np.testing.assert_array_equal(from_accumulators(k.run()), a @ b + 1)


def test_transposed_stmatrix():
    x = np.arange(64, dtype=np.int16).reshape(32, 2)
    k = Kernel("sm_90a", shared=128, x=x, out=x * 0)
    text = "stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [$0], {$1};"
    k.asm(text, k.at("shared", 16), *k.words("x"))
    k.write(k.load(k.at("shared", 4)))
    np.testing.assert_array_equal(k.run().reshape(8, 8), x.reshape(8, 8).T)


# Checks


def test_global_out_of_bounds():
    k = Kernel(out=zeros(31))
    with k.blamed():
        k.read("out")
    k.fails("out-of-bounds global load of 4 bytes at byte 124 of `out`")


def test_global_misaligned():
    k = Kernel(out=zeros(64))
    with k.blamed():
        k.load(k.at("out", 4), "vector<2xi32>", alignment=8)
    k.fails("misaligned global load at byte 4 of `out`")


def test_store_to_read_only_region():
    k = Kernel(out=zeros(32), empty=zeros(0))
    with k.blamed():
        k.write(k.thread)
    k.fails("`out`, which is not writable", readonly=["out"])


@pytest.mark.parametrize(
    ("offset", "message"),
    [(-4, "out-of-bounds"), (8, "out-of-bounds"), (2, "misaligned"), (4, "unwritten")],
)
def test_bad_shared_load(offset, message):
    k = Kernel(shared=132, out=zeros(32))
    k.store(k.thread, k.at("shared", 4))
    with k.blamed():
        k.load(k.at("shared", 4, offset))
    k.fails(message)


@pytest.mark.parametrize("arch", ["sm_80", "gfx942"])
@pytest.mark.parametrize("dropped", [None, "before the read", "before the second write"])
def test_dropped_barrier(arch, dropped):
    k = Kernel(arch, 128, shared=512, out=zeros(128))
    k.store(k.thread, k.at("shared", 4))
    if dropped != "before the read":
        k.op("gpu.barrier")
    with k.blamed():
        k.write(k.load(k.at("shared", -4, 508)))
        if dropped != "before the second write":
            k.op("gpu.barrier")
        k.store(-1, k.at("shared", 4))
    if dropped:
        k.fails("race .* after a " + ("write" if dropped == "before the read" else "read"))
    else:
        np.testing.assert_array_equal(k.run(), np.arange(128)[::-1])


def test_writes_race_only_if_they_differ():
    k = Kernel(threads=64, shared=4, out=zeros(1))
    k.store(5, k.at("shared"))
    k.store(5, k.at("shared"))
    k.op("gpu.barrier")
    k.run()
    with k.blamed():
        k.store(k.thread, k.at("shared"))
    k.fails("race .* writes byte 0 after a write")


def test_read_races_with_atomic():
    k = Kernel(threads=64, shared=4, out=zeros(1))
    k.store(0, k.at("shared"))
    k.op("gpu.barrier")
    k.asm("red.shared.add.u32 [$0], 1;", k.at("shared"))
    with k.blamed():
        k.load(k.at("shared"))
    k.fails("race .* after an atomic add")


def test_cp_async_lands_group_by_group():
    k = Kernel(shared=1024, x=np.ones(2, np.int32), out=zeros(32, 4))
    for offset in (0, 512):
        text = "cp.async.cg.shared.global [$0], [$1], 16, $2; cp.async.commit_group;"
        k.asm(text, k.at("shared", 16, offset), k.at("x"), 8)
    k.asm("cp.async.wait_group 1; bar.sync 0;")
    k.write(k.load(k.at("shared", 16), "vector<4xi32>"))
    assert k.run().tolist() == [[1, 1, 0, 0]] * 32
    with k.blamed():
        k.load(k.at("shared", 16, 512))
    k.fails("still in flight")


def test_divergent_barrier():
    k = Kernel(threads=64, out=zeros(1))
    with k.when("slt", 32), k.blamed():
        k.op("gpu.barrier")
    k.fails("barrier under divergent control flow")


@pytest.mark.parametrize(
    ("text", "message"),
    [("brev.b32 $0, $1;", "instruction brev.b32"), ("wgmma.fence.sync.aligned;", "sm_80 has no")],
)
def test_unknown_instruction(text, message):
    k = Kernel(out=zeros(1))
    with k.blamed():
        k.asm(text, 1, results=["i32"])
    k.fails(message, workgroups=0)


def test_unknown_op():
    k = Kernel(out=zeros(1))
    with k.blamed():
        k.op(f"math.ctpop {k.thread} : i32", "i32")
    k.fails("op math.ctpop", workgroups=0)


# Hopper

FULL, FREE, DRAFT, TILES = 0, 8, 128, 1024  # places in shared memory
WAIT = "{ .reg .pred p; W: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @!p bra W; }"


class HopperKernel(Kernel):
    """Has two mbarriers, and works on 2-D arrays of f16."""

    def __init__(self, threads=128, **arrays):
        super().__init__("sm_90a", threads, 32768, maps=zeros(128), **arrays)
        self.base["shared"] = self.arith("andi", self.at("shared", 0, 1023), -1024)
        self.maps = itertools.count(0, 128)
        with self.when("eq", 0):
            for place in (FULL, FREE):
                self.asm("mbarrier.init.shared::cta.b64 [$0], 1;", self.place(place))
        self.asm("bar.sync 0;")

    def place(self, offset):
        return self.at("shared", 0, offset)

    def tensor_map(self, name, box, span=16):
        array, draft, final = (
            self.arrays[name],
            self.place(DRAFT),
            self.at("maps", 0, next(self.maps)),
        )
        fields = {"rank": 1, "elemtype": 6, "swizzle_mode": (16, 32, 64, 128).index(span)}
        fields = [(field, "b32", value) for field, value in fields.items()]
        for field, sizes in (
            ("global_dim", array.shape),
            ("box_dim", box),
            ("element_stride", (1, 1)),
        ):
            fields += [(field, "b32", f"{axis}, {size}") for axis, size in enumerate(sizes[::-1])]
        fields += [
            ("global_address", "b64", "$1"),
            ("global_stride", "b64", f"0, {array.strides[0]}"),
        ]
        with self.when("slt", 32):
            self.store(0, self.at("shared", 4, DRAFT))
            with self.when("eq", 0):
                for field, kind, value in fields:
                    text = f"tensormap.replace.tile.{field}.shared::cta.b1024.{kind} [$0], {value};"
                    self.asm(text, draft, self.base[name])
            text = "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu"
            self.asm(text + ".sync.aligned [$0], [$1], 128;", final, draft)
        return final

    def expect(self, nbytes):
        with self.when("eq", 0):
            text = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;"
            self.asm(text, self.place(FULL), nbytes)

    def fetch(self, tensor_map, to, row=0, column=0):
        with self.when("eq", 0):
            text = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
            text += "[$0], [$1, {$2, $3}], [$4];"
            self.asm(text, self.place(to), tensor_map, column, row, self.place(FULL))

    def wait(self, place, parity=0):
        self.asm(WAIT, self.place(place), parity)

    def descriptor(self, place, span, leading):
        low = self.arith("addi", self.arith("shrui", self.place(place), 4), leading >> 4 << 16)
        high = 8 * span >> 4 | {128: 1, 64: 2, 32: 3}[span] << 30
        return self.asm(f"mov.b64 $0, {{$1, {high}}};", low, results=["i64"])

    def wgmma(self, n, a, b, flips):
        """`a` is a descriptor, or a list of registers."""
        count, a = n // 2, a if isinstance(a, list) else [a]
        slots = registers(count, 4) if len(a) > 1 else f"${count}"
        text = f"wgmma.mma_async.sync.aligned.m64n{n}k16.f32.f16.f16 {registers(0, count)}, "
        text += f"{slots}, ${count + len(a)}, 0, 1, 1, {flips}; wgmma.commit_group.sync.aligned;"
        return self.asm(text, *a, b, results=["f32"] * count)

    def finish(self, results):
        kinds = ["f32"] * len(results)
        return self.asm(
            "wgmma.wait_group.sync.aligned 0;", *results, results=kinds, tied=len(kinds)
        )


@pytest.mark.parametrize("span", [32, 64, 128])
@pytest.mark.parametrize("transposed", [False, True])
def test_wgmma_reads_what_tma_wrote(span, transposed):
    a, b, width = small_integers(64, 16), small_integers(128, 16), span // 2
    x, y = (m.T.astype(np.float16) if transposed else m.astype(np.float16) for m in (a, b))
    k = HopperKernel(a=x, b=y, out=zeros(128, 64, dtype=np.float32))
    k.expect(192 * (32 if transposed else span))
    for name, size, place in (("a", 64, TILES), ("b", 128, TILES + 8192)):
        tensor_map = k.tensor_map(name, (16 if transposed else size, width), span)
        for column in range(0, size if transposed else 1, width):
            k.fetch(tensor_map, place + 32 * column, column=column)
    k.wait(FULL)
    descriptors = [k.descriptor(place, span, 16 * span) for place in (TILES, TILES + 8192)]
    k.write_all(k.finish(k.wgmma(128, *descriptors, f"{transposed:d}, {transposed:d}")))
    np.testing.assert_array_equal(from_accumulators(k.run()), a @ b.T)


def test_wgmma_takes_a_in_the_layout_of_its_result():
    a, b = small_integers(128, 8, dtype=np.float16), small_integers(24, 16, dtype=np.float16)
    k = HopperKernel(a=a, b=b, out=zeros(128, 12, dtype=np.float32))
    k.expect(b.nbytes)
    k.fetch(k.tensor_map("b", b.shape, 32), TILES)
    k.wait(FULL)
    k.write_all(k.finish(k.wgmma(24, k.words("a"), k.descriptor(TILES, 32, 16), "0")))
    np.testing.assert_array_equal(from_accumulators(k.run()), from_accumulators(a) @ b.T)


@pytest.mark.parametrize("adds", [False, True])
def test_tma_fills_loads_and_clips_stores(adds):
    x = small_integers(3, 8, dtype=np.float16)
    k = HopperKernel(x=x, out=np.ones((5, 16), np.float16))
    k.expect(256)
    k.fetch(k.tensor_map("x", (8, 16)), TILES, row=-1)
    k.wait(FULL)
    target = k.tensor_map("out", (8, 16))
    text = f"cp{'.reduce' * adds}.async.bulk.tensor.2d.global.shared::cta{'.add' * adds}.bulk_group"
    with k.when("eq", 0):
        k.asm(text + " [$0, {0, 0}], [$1];", target, k.place(TILES))
        k.asm("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;")
    np.testing.assert_array_equal(k.run(), np.pad(x, ((1, 1), (0, 8))) + adds)


@pytest.mark.parametrize(
    ("columns", "box", "column", "message"),
    [
        (12, (4, 8), 0, "strides .* multiples of 16"),
        (8, (257, 8), 0, "1 to 256"),
        (8, (4, 4), 0, "multiple of 16 bytes"),
        (8, (4, 8), 1, "misaligned TMA box"),
    ],
)
def test_tma_limits(columns, box, column, message):
    k = HopperKernel(out=zeros(4, columns, dtype=np.float16))
    tensor_map = k.tensor_map("out", box)
    with k.blamed():
        k.fetch(tensor_map, TILES, column=column)
    k.fails(message)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (None, None),
        ("no wait for the tile", "reads (unwritten|byte .* after a write by a TMA copy)"),
        ("no wait for the release", "race"),
        ("early release", "after a read by the wgmma of warp group 1"),
        ("no release", "deadlock: .* lacks 1 arrivals"),
    ],
)
def test_producer_and_consumer(mistake, message):
    b = small_integers(16, 16, dtype=np.float16)
    k = HopperKernel(256, b=b, out=zeros(256, 4, dtype=np.float32))
    tensor_map = k.tensor_map("b", (8, 16), 32)

    def release():
        text = "{ .reg .pred p; setp.eq.u32 p, $1, 128; @p mbarrier.arrive.shared.b64 _, [$0]; }"
        k.asm(text, k.place(FREE), k.thread)

    with k.blamed():
        with k.when("eq", 0):
            for step in (0, 1):
                if mistake != "no wait for the release":
                    k.wait(FREE, step ^ 1)
                k.expect(256)
                k.fetch(tensor_map, TILES, row=8 * step)
        with k.when("sge", 128):
            for step in (0, 1):
                if mistake != "no wait for the tile":
                    k.wait(FULL, step)
                results = k.wgmma(8, [0x3C003C00] * 4, k.descriptor(TILES, 32, 16), "0")
                if mistake == "early release":
                    release()
                    k.wait(FULL, 1)
                results = k.finish(results)
                if mistake != "no release":
                    release()
            k.write_all(results)
    if mistake:
        k.fails(message)
    else:
        np.testing.assert_array_equal(from_accumulators(k.run()[128:])[0], b[8:].sum(1))


def test_tma_destination_is_unreadable_before_the_wait():
    k = HopperKernel(out=zeros(4, 8, dtype=np.float16))
    k.expect(64)
    k.fetch(k.tensor_map("out", (4, 8)), TILES)
    k.asm("bar.sync 0;")
    with k.blamed():
        k.load(k.place(TILES))
    k.fails("race .* after a write by a TMA copy")


def test_named_barrier_orders_warp_groups():
    k = Kernel("sm_90a", 256, shared=1024, out=zeros(256))
    with k.when("slt", 128):
        k.asm("bar.sync 1, 256;")
        k.write(k.load(k.at("shared", 4, 512)))
    with k.when("sge", 128):
        k.store(k.thread, k.at("shared", 4))
        k.asm("bar.arrive 1, 256;")
    np.testing.assert_array_equal(k.run()[:128], np.arange(128, 256))
