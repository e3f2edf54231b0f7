"""Moves a step behind a product that needs every warp group's part of an operand, and is stored.

    loop: p = f(s); r = mma(p, k, 0); t = mma(p, x, t); store(r, step)
        ->    h = hand_over(0)
              loop: p = f(s); r = mma(take_over(h), k, 0); t = mma(p, x, t); h = hand_over(p)
                    store(r, step - 1), except in the first step
              store(mma(take_over(h), k, 0), last - 1), if there was a step

No warp group then waits for another's elementwise work, and the later products hide the store.
"""

from __future__ import annotations

from typing import Any

from torch import fx

from lorawave.codegen.abi import Specialization
from lorawave.codegen.gpu import ops as gpu
from lorawave.codegen.gpu.analysis.boxes import Boxes
from lorawave.codegen.gpu.analysis.ordering import ordered_memories
from lorawave.codegen.gpu.analysis.products import follows_product, products, sources
from lorawave.codegen.targets import GpuTarget
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import i1
from lorawave.passes.rewrite import Rewriter


def _passed(product: fx.Node) -> fx.Node:
    return max(g.args(product)[:2], key=follows_product)


class HandOver(Rewriter):
    def __init__(
        self, program: g.Program, spec: Specialization, target: GpuTarget, threads: int
    ) -> None:
        super().__init__(program)
        self.boxes, self.ordered = Boxes(program, spec), ordered_memories(program)
        found = products(program, target, threads).items()
        self.products = {x: y for x, y in found if y.is_asynchronous}
        self.group_bit = target.matrix.threads.bit_length() - 1

    def concerns(self, node: fx.Node) -> bool:
        return node.target is ops.loop and self.late_store(g.args(node)[-1]) is not None

    def late_store(self, body: fx.Graph) -> fx.Node | None:
        """Only an innermost loop that TMA feeds has slots to hand over."""
        nodes = g.statements(body)
        fed = any(x in self.boxes.operands and self.boxes.tma_load(x) for x in nodes)
        flat = not any(x.target is ops.loop for x in nodes)
        stores = (x for x in nodes if fed and flat and x.target in ops.STORES)
        return next(filter(self.may_wait, stores), None)

    def may_wait(self, store: fx.Node) -> bool:
        """Whether it stores such a product, and all else follows from the step's number."""
        (memory, _, product, _), body = g.args(store), store.graph
        if product not in self.products or product.graph is not body or len(product.users) > 1:
            return False
        passed, (_, *carried) = _passed(product), g.parameters(body)
        others = g.ancestors(*{*store.all_input_nodes, *g.args(product)} - {product, passed})
        fresh = (x for x in others if x.graph is body and x.target in (ops.read, ops.mma))
        known = others.isdisjoint(carried) and not any(fresh)
        parts = (self.products[x].c for x in sources(passed) if x in self.products)
        divided = {bit[0] for x in parts for bit in x.bits[self.group_bit :] if bit}
        plain = ops.dtype(passed).itemsize == len(ops.axes(passed)) == 2
        free = g.name(memory) not in self.ordered
        return known and plain and free and self.products[product].roles.k in divided

    def visit(self, node: fx.Node) -> Any:
        if node.target is not ops.loop or not (store := self.late_store(body := g.args(node)[-1])):
            return self.clone(node)
        b, (first, last, inits, _) = self.b, self.operands(node)
        (memory, indices, product, mask), nodes = g.args(store), g.statements(body)
        passed, summed = _passed(product), self.products[product].roles.k
        order = tuple(sorted(ops.axes(passed), key=lambda axis: axis != summed))

        def earlier(value: Any, step: fx.Node) -> Any:
            previous = b.apply(ops.sub, step, 1)
            return g.map_nodes(value, lambda x: self.at_step(x, previous, body))

        def multiply(step: fx.Node, handed: fx.Node) -> fx.Node:
            known = {x: earlier(x, step) for x in g.args(product) if x is not passed}
            b.location = g.location(product)
            taken = b.emit(gpu.take_over, handed)
            return b.emit(ops.mma, *(known.get(x, taken) for x in g.args(product)))

        def finish(step: fx.Node, result: fx.Node, due: fx.Node) -> None:
            place, kept = earlier((indices, mask), step)
            b.location = g.location(store)
            b.emit(g.op(store), self.new[memory], place, result, b.emit(ops.and_, kept, due))

        def step(number: fx.Node, state: list[fx.Node]) -> list[fx.Node]:
            (*carried, handed, due), cut = state, nodes.index(product)
            self.new.update(zip(g.parameters(body), [number, *carried]))
            self.visit_all(nodes[:cut])
            result = multiply(number, handed)
            self.visit_all(x for x in nodes[cut + 1 :] if x is not store)
            handed = b.emit(gpu.hand_over, self.new[passed], order)
            finish(number, result, due)
            return [*(self.new[x] for x in g.yields(body)), handed, b.constant(True, i1)]

        zeros = b.spread(b.constant(0, ops.dtype(passed)), ops.axes(passed))
        start = [*inits, b.emit(gpu.hand_over, zeros, order), b.constant(False, i1)]
        *results, handed, due = b.loop(first, last, start, step)
        finish(last, multiply(last, handed), due)
        return results
