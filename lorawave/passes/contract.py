"""Merges a multiplication into the addition after it. `exact` kernels skip it.

    add(mul(a, b), c)    ->    fma(a, b, c)

No back end fuses on its own, and a difference is never fused. In `s * k - max(s * k)` the product
would then be rounded on one side only, and a softmax over large scores would overflow.
"""

from __future__ import annotations

from typing import Any

from torch import fx

from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import f32
from lorawave.passes.rewrite import Rewriter


def contract(program: g.Program) -> g.Program:
    return program if program.exact else _MultiplyAdd(program).run()


def _terms(node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """Of a sum that can be fused, the product and the other term."""
    if node.target is ops.add and ops.dtype(node) == f32:
        for product, other in (g.args(node), g.args(node)[::-1]):
            alone = len(product.users) == 1 and product.graph is node.graph
            if product.target is ops.mul and alone and ops.axes(product) == ops.axes(node):
                return product, other
    return None


class _MultiplyAdd(Rewriter):
    def concerns(self, node: fx.Node) -> bool:
        return _terms(node) is not None

    def visit(self, node: fx.Node) -> Any:
        if (terms := _terms(node)) is None:
            return self.clone(node)
        return self.b.emit(ops.fma, *self.operands(terms[0]), self.new[terms[1]])
