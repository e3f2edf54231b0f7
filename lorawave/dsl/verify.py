"""The graph verifier, which runs after tracing and after every pass."""

from __future__ import annotations

from torch import fx

from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.errors import CompilerError, KernelError


def verify(program: g.Program, after: str) -> None:
    """Checks that operands are in scope, that types follow the ops' rules, and loops' updates."""

    def fail(node: fx.Node, problem: str) -> CompilerError:
        message = f"After the stage '{after}', a {node.target} node {problem}"
        return CompilerError(f"{message} This is a bug in lorawave.", g.location(node))

    def check(region: fx.Graph, visible: set[fx.Node]) -> None:
        for node in region.nodes:
            if not visible.issuperset(node.all_input_nodes):
                raise fail(node, "uses a value that is not defined before it.")
            if isinstance(node.target, ops.Op):
                try:
                    expected = node.target.infer(*node.args)
                except KernelError as error:
                    raise fail(node, f"breaks its type rule: {error.message}") from None
                if expected != node.meta["type"]:
                    raise fail(node, f"has the type {node.meta['type']} instead of {expected}.")
            if (inner := g.body(node)) is not None:
                check(inner, set(visible))
                if tuple(x.meta["type"] for x in g.yields(inner)) != node.meta["type"]:
                    raise fail(node, "yields other types than it starts with.")
            visible.add(node)

    check(program.graph, set())
