"""A kernel's arguments as MLIR values, read from its slots and bindings. See `codegen.abi`."""

from __future__ import annotations

from collections.abc import Callable

from lorawave.codegen import abi
from lorawave.codegen.mlir.ir import Integer, Ir, Value
from lorawave.dsl.graph import Program
from lorawave.dsl.types import f32


def pipeline_layout(slots: tuple[abi.Slot, ...], contiguous: bool, block: bool) -> str:
    """Binding 0 is a GPU's scratch, or with `block` holds the slots: a CPU has few constants."""
    bound = sum(slot.kind == "address" for slot in slots) if contiguous else 0
    constants = 0 if block else 2 * (len(slots) - bound)
    bindings = ", ".join(["#hal.pipeline.binding<storage_buffer>"] * (1 + bound))
    return f"#hal.pipeline.layout<constants = {constants}, bindings = [{bindings}]>"


class Arguments:
    """Emits its loads at once, so create it at the top of the function. Integers are i64.

    `join`, if given, makes an address or a stride from its low and high word.
    """

    def __init__(
        self,
        ir: Ir,
        program: Program,
        spec: abi.Specialization,
        on_cpu: bool,
        join: Callable[[Value, Value], Value] | None = None,
    ) -> None:
        self.ir, self.spec, self.memories = ir, spec, program.memories
        self.slots = abi.slots(program, spec)
        block = on_cpu and not spec.contiguous
        self._layout = pipeline_layout(self.slots, spec.contiguous, block)
        self.scratch = self._binding(0)
        bound = len(self.memories) if spec.contiguous else 0
        self._values = {slot: self._binding(1 + n) for n, slot in enumerate(self.slots[:bound])}
        for n, slot in enumerate(self.slots[bound:]):
            value = (
                ir.load(ir.pointer(self.scratch, 0, 8 * n), "i64", 8)
                if block
                else self._constant(n, join if slot.kind in ("address", "stride") else None)
            )
            if slot.kind == "scalar" and program.scalars[slot.name] == f32:
                value = ir.convert("arith.bitcast", ir.resize(value, "i32"), "f32")
            self._values[slot] = value

    def address(self, memory: str) -> Value:
        return self._values[abi.Slot("address", memory)]

    def scalar(self, name: str) -> Value:
        return self._values[abi.Slot("scalar", name)]

    def size(self, axis: str) -> Value:
        known = self.spec.sizes.get(axis)
        return (
            self._values[abi.Slot("size", axis)]
            if known is None
            else self.ir.constant(known, "i64")
        )

    def stride(self, memory: str, dim: int) -> Integer:
        """In elements. It is the Python integer 1 for the minor dimension."""
        if dim == self.spec.storage[memory].minor:
            return 1
        if self.spec.contiguous:
            return self.ir.mul(
                self.size(self.memories[memory].axes[dim + 1]), self.stride(memory, dim + 1)
            )
        return self._values[abi.Slot("stride", memory, dim)]

    def tile_count(self, axis: str, tile: int) -> Value:
        """How many workgroups share an axis. An empty axis has one."""
        return self.ir.op(
            "arith.maxui", self.ir.div(self.ir.add(self.size(axis), tile - 1), tile), 1
        )

    def workgroup(self, what: str) -> Value:
        """The workgroup's "id" in the grid, or the grid's "count"."""
        return self.ir.resize(
            self.ir.pure(f"hal.interface.workgroup.{what}[0] : index", "index"), "i64", signed=False
        )

    def _binding(self, number: int) -> Value:
        text = (
            f"hal.interface.binding.subspan layout({self._layout}) binding({number}) : memref<i8>"
        )
        return self.ir.address_of(self.ir.pure(text, "memref<i8>"), "i64")

    def _constant(self, slot: int, join: Callable[[Value, Value], Value] | None) -> Value:
        ir, load = self.ir, f"hal.interface.constant.load layout({self._layout})"
        words = [ir.pure(f"{load} ordinal({2 * slot + half}) : i32", "i32") for half in (0, 1)]
        if join:
            return join(*words)
        low, high = (ir.resize(word, "i64", signed=False) for word in words)
        return ir.op("arith.ori", low, ir.op("arith.shli", high, 32))
