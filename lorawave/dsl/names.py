"""The names that a kernel's author gave its values, for back ends that print source.

A name is part of a node's location, so every pass carries it along without knowing.
"""

from __future__ import annotations

from types import FrameType

from torch import fx

from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.errors import Location


class _Named(Location):
    """Equal to the plain location."""

    names: tuple[str, ...]


def named(location: Location, *names: str) -> Location:
    found = _Named(*location)
    found.names = names
    return found


def names(node: fx.Node) -> tuple[str, ...]:
    """A value's variable. For a loop, its axis and then the variables that it carries."""
    return getattr(g.location(node), "names", ())


class Namer:
    """Looks through the author's local variables while a kernel is traced. The first name wins."""

    def __init__(self) -> None:
        self._frames: dict[FrameType, None] = {}

    def look(self, frame: FrameType | None) -> None:
        if frame is None:
            return
        self._frames[frame] = None
        parameters = frame.f_code.co_varnames[: frame.f_code.co_argcount]
        for name, value in frame.f_locals.items():
            traced = vars(value).get("_traced") if type(value).__name__ == "Value" else None
            if traced is None or names(traced) or not traced.meta.get("location"):
                continue
            # A read's memory says more about it than the parameter that it was passed to.
            if name not in parameters or getattr(traced, "target", None) is not ops.read:
                traced.meta["location"] = named(traced.meta["location"], name)

    def finish(self, graph: fx.Graph) -> None:
        """A frame that has returned still holds its variables, and so the last ones assigned."""
        for frame in list(self._frames):
            self.look(frame)
        self._frames.clear()
        for node in g.walk(graph):
            if node.target is ops.iterate and (location := g.location(node)):
                carried = (next(iter(names(x)), "") for _, x, _ in g.carried(node))
                node.meta["location"] = named(location, g.args(node)[0], *carried)
