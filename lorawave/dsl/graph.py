"""A traced kernel, and the tools to build, walk and print its torch.fx graph."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import fx

from lorawave.dsl import ops
from lorawave.dsl.constraints import Division
from lorawave.dsl.errors import Location
from lorawave.dsl.ops import Index, Op
from lorawave.dsl.types import DTYPE_NAMES, Axes, MemoryType, TileType, i1, narrowed, union, wrap

T = TypeVar("T")
Operand = fx.Node | int | float

SMALL = 1 << 28  # Sums of a few numbers below this fit 32 bits.
MOST_NUMBERED = 1 << 30  # The longest split axis whose positions a kernel may compute with.


class Blocks(NamedTuple):
    """`axis` was split into blocks that `outer` numbers. The code assumes the last two."""

    axis: str
    outer: str
    size: int | None  # Of a block.
    numbered: bool  # Whether the whole axis is at most `MOST_NUMBERED` long.


@dataclass(frozen=True)
class Program:
    """A kernel's graph for one choice of dtypes and compile-time arguments.

    The graph's placeholders are the run-time arguments, in order; a placeholder's target is the
    argument's name. `held` are the axes that tiles hold whole. Compiling fills in `sizes` (of the
    held axes), `tiles` (the step along each axis), `extents` (each tile's size with padding) and
    `wide` (the axes and integer arguments that may reach `SMALL` in magnitude). An axis that
    fits one tile may have `bounds`, its least and greatest size. Skipping tiles finds `uneven`, a
    workgroup axis along which the work changes, and whether it `grows` there. The work is
    `irregular` if what a workgroup reads decides it.
    """

    name: str
    graph: fx.Graph
    division: Division
    held: Axes
    exact: bool
    location: Location
    blocks: tuple[Blocks, ...] = ()
    sizes: dict[str, int] = field(default_factory=dict)
    tiles: dict[str, int] = field(default_factory=dict)
    extents: dict[str, int] = field(default_factory=dict)
    wide: frozenset[str] = frozenset()
    bounds: dict[str, tuple[int, int]] = field(default_factory=dict)
    uneven: str | None = None
    grows: bool = False
    irregular: bool = False

    @property
    def memories(self) -> dict[str, MemoryType]:
        return {name(n): n.meta["type"] for n in parameters(self.graph) if is_memory(n)}

    def is_one_tile(self, axis: str) -> bool:
        return axis in self.bounds and self.bounds[axis][1] <= self.tiles[axis]

    @property
    def scalars(self) -> dict[str, torch.dtype]:
        return {name(n): ops.dtype(n) for n in parameters(self.graph) if not is_memory(n)}

    @functools.cached_property
    def written(self) -> frozenset[str]:
        """The names of the memories that the kernel stores to."""
        return frozenset(name(n.args[0]) for n in walk(self.graph) if n.target in ops.STORES)

    @property
    def in_place(self) -> frozenset[str]:
        """Of a traced program, the memories that may be the very tensor that it writes.

        It has one store, a plain `write` outside loops. Each element of these memories reaches only
        the element in its own place, which is therefore stored after it was read.
        """
        nodes = list(walk(self.graph))
        store, *others = (node for node in nodes if node.target in ops.STORES)
        indices = args(store)[1]
        places = {index.at for index in indices if index.at.target is ops.self_index}
        plain = store.target is ops.write and len(places) == len(indices)
        if others or store.graph is not self.graph or not plain:
            return frozenset()
        mixing = (x for x in nodes if not is_elementwise(x) and x is not store)
        mixed = ancestors(*(operand for x in mixing for operand in inputs(x)))
        reads = (node for node in nodes if node.target is ops.read)
        moved = {name(x.args[0]) for x in reads if x in mixed or x.args[1] != indices}
        return frozenset(self.memories) - moved

    @property
    def tile_axes(self) -> Axes:
        return union(self.held, self.division.tile_sizes)

    def __str__(self) -> str:
        return show(self.name, self.graph)


def args(node: fx.Node) -> tuple[Any, ...]:
    """`node.args`, whose kinds the node's op fixes."""
    return node.args


def op(node: Any) -> Op:
    return node.target


def name(placeholder: Any) -> str:
    return placeholder.target


def location(node: fx.Node) -> Location | None:
    return node.meta.get("location")


def is_memory(node: fx.Node) -> bool:
    return isinstance(node.meta.get("type"), MemoryType)


def is_tile(node: fx.Node) -> bool:
    return isinstance(node.meta.get("type"), TileType)


def is_elementwise(node: fx.Node) -> bool:
    return isinstance(node.target, Op) and node.target.elementwise


def bare(node: fx.Node) -> fx.Node:
    """`node` without the broadcasts around it."""
    return bare(args(node)[0]) if node.target is ops.broadcast else node


def literal(node: fx.Node) -> Any:
    """The value of a constant, broadcast or not; None for any other node."""
    return node.args[0] if (node := bare(node)).target is ops.constant else None


def body(node: fx.Node) -> fx.Graph | None:
    return args(node)[-1] if node.target in ops.NESTS else None


def parameters(graph: fx.Graph) -> list[fx.Node]:
    return graph.find_nodes(op="placeholder", sort=False)


def statements(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "call_function"]


def yields(graph: fx.Graph) -> tuple[fx.Node, ...]:
    return next(iter(reversed(graph.nodes))).args[0]


def carried(loop: fx.Node) -> list[tuple[fx.Node, fx.Node, fx.Node]]:
    """For each value that a loop carries: its start, its name in the body, and its update."""
    inits, inner = args(loop)[-2:]
    names = parameters(inner)
    return list(zip(inits, names[len(names) - len(inits) :], yields(inner)))


def walk(graph: fx.Graph) -> Iterator[fx.Node]:
    """Every node in program order; a loop comes before its body."""
    for node in graph.nodes:
        yield node
        if node.target in ops.NESTS:
            yield from walk(node.args[-1])


def inputs(node: fx.Node) -> list[fx.Node]:
    """The nodes that `node` uses, with those that its body takes from outside."""
    found = dict.fromkeys(node.all_input_nodes)
    if (inner := body(node)) is not None:
        used = (x for each in inner.nodes for x in inputs(each))
        found.update(dict.fromkeys(x for x in used if x.graph is not inner))
    return list(found)


def ancestors(*roots: fx.Node) -> set[fx.Node]:
    """`roots` and all they are computed from, without following a loop's back edge."""
    found, queue = set(roots), list(roots)
    while queue:
        fresh = [node for node in inputs(queue.pop()) if node not in found]
        found.update(fresh)
        queue += fresh
    return found


def postorder(root: T, follow: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """All that `follow` leads to from `root`, once each, operands first and `root` last.

    A chain of values can be longer than Python's stack is deep, so use this in place of recursion.
    """
    seen, stack = {root}, [(root, iter(follow(root)))]
    while stack:
        if (fresh := next((x for x in stack[-1][1] if x not in seen), None)) is None:
            yield stack.pop()[0]
        else:
            seen.add(fresh)
            stack.append((fresh, iter(follow(fresh))))


def leaves(root: fx.Node, *joints: Any) -> list[fx.Node]:
    """The operands of the tree of these ops that ends in `root`."""
    nodes = postorder(root, lambda x: x.all_input_nodes if x.target in joints else ())
    return [node for node in nodes if node.target not in joints]


def map_nodes(value: Any, function: Callable[[fx.Node], Any]) -> Any:
    if isinstance(value, fx.Node):
        return function(value)
    if isinstance(value, Index):
        return Index(function(value.at), value.checked)
    if isinstance(value, tuple):
        return tuple(
            [function(x) if isinstance(x, fx.Node) else map_nodes(x, function) for x in value]
        )
    return value


class Builder:
    """Appends typed nodes to a graph. Asking twice for the same pure node gives the first."""

    def __init__(self, stable: frozenset[str] = frozenset()) -> None:
        self.graph = fx.Graph()
        self.location: Location | None = None
        self._stable = stable  # Memories that nothing stores to: reading them is pure.
        self._known: dict[Any, fx.Node] = {}

    def parameter(self, label: str, kind: TileType | MemoryType) -> fx.Node:
        return self._typed(self.graph.create_node("placeholder", label, name="parameter"), kind)

    def emit(self, op: Any, *operands: Any) -> fx.Node:
        """`op` is an `Op`. After `node.target is ops.read`, mypy no longer knows that of either."""
        key = (op, repr(operands) if op is ops.constant else operands)  # 0.0 is not -0.0.
        if (known := self._known.get(key)) is not None:
            return known
        kind = op.infer(*operands)
        node = self._typed(self.graph.create_node("call_function", op, name="v"), kind)
        # `create_node` would search them for symbolic sizes, and `node.args =` index the node anew.
        object.__setattr__(node, "args", operands)
        if not op.effect and (op is not ops.read or name(operands[0]) in self._stable):
            self._known[key] = node
        return node

    def expanded(self, op: Any, *operands: Any) -> fx.Node:
        """As `emit`, but an op that is made of others is spelled out."""
        if isinstance(op, ops.Elementwise) and op.expansion:
            return op.expansion(self, *operands)
        return self.emit(op, *operands)

    def constant(self, value: float, dtype: torch.dtype) -> fx.Node:
        if dtype.is_floating_point:
            return self.emit(
                ops.constant, narrowed(torch.tensor(float(value)), dtype).item(), dtype
            )
        return self.emit(
            ops.constant, bool(value) if dtype == i1 else wrap(int(value), dtype), dtype
        )

    def apply(self, op: Op, *operands: Operand) -> fx.Node:
        """An elementwise op, where Python numbers take the dtype of the last node among them."""
        like = ops.dtype([x for x in operands if isinstance(x, fx.Node)][-1])
        return self.emit(
            op, *(x if isinstance(x, fx.Node) else self.constant(x, like) for x in operands)
        )

    def spread(self, value: fx.Node, axes: Sequence[str]) -> fx.Node:
        """`value` with at least these axes."""
        missing = axes != (own := ops.axes(value)) and union(set(axes) - set(own))
        return self.emit(ops.broadcast, value, missing) if missing else value

    @contextlib.contextmanager
    def region(self) -> Iterator[fx.Graph]:
        """Builds into a new body, which sees the nodes built so far."""
        outer, known = self.graph, self._known
        self.graph, self._known = fx.Graph(), dict(known)
        try:
            yield self.graph
        finally:
            self.graph, self._known = outer, known

    def finish(self, results: Sequence[fx.Node] = ()) -> fx.Graph:
        self.graph.output(tuple(results))
        return self.graph

    def loop(
        self,
        first: fx.Node,
        last: fx.Node,
        inits: Sequence[fx.Node],
        step: Callable[[fx.Node, list[fx.Node]], Sequence[fx.Node]],
    ) -> list[fx.Node]:
        """A `loop` whose body is built by `step(counter, carried)`. Gives its results."""
        where = self.location
        with self.region() as inner:
            counter = self.parameter("step", first.meta["type"])
            self.finish(step(counter, [self.parameter("carried", x.meta["type"]) for x in inits]))
        self.location = where
        node = self.emit(ops.loop, first, last, tuple(inits), inner)
        return [self.emit(ops.result, node, position) for position in range(len(inits))]

    def _typed(self, node: fx.Node, kind: Any) -> fx.Node:
        meta = node.meta
        meta["type"], meta["location"] = kind, self.location
        return node


def show(title: str, graph: fx.Graph, note: Callable[[fx.Node], str] = lambda _: "") -> str:
    """The graph as text. Constants stand where they are used; `!` marks an unchecked index."""
    names: dict[fx.Node, str] = {node: name(node) for node in parameters(graph)}
    count = iter(range(1 << 30))

    def text(value: Any) -> str:
        if isinstance(value, fx.Node):
            return repr(value.args[0]) if value.target is ops.constant else names[value]
        if isinstance(value, Index):
            return text(value.at) + ("" if value.checked else "!")
        if isinstance(value, tuple):
            return f"[{', '.join(map(text, value))}]"
        return DTYPE_NAMES[value] if isinstance(value, torch.dtype) else str(value)

    def declare(nodes: list[fx.Node]) -> str:
        for node in nodes:
            names[node] = names.get(node) or f"%{next(count)}"
        return ", ".join(f"{names[node]}: {node.meta['type']}" for node in nodes)

    def lines(region: fx.Graph, indent: str) -> Iterator[str]:
        for node in statements(region):
            inner = body(node)
            call = f"{node.target}({', '.join(text(x) for x in node.args if x is not inner)})"
            if inner is not None:
                names[node] = f"%{next(count)}"
                yield f"{indent}{names[node]} = {call} with ({declare(parameters(inner))}):"
                yield from lines(inner, indent + "  ")
                yield f"{indent}  yield {text(yields(inner))}"
            elif node.target is not ops.constant:
                yield indent + (
                    f"{declare([node])} = {call}{note(node)}" if is_tile(node) else call
                )

    heading = f"kernel {title}({declare(parameters(graph))}):"
    return "\n".join([heading, *lines(graph, "  "), ""])
