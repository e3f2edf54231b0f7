"""The text of inline PTX, as statements."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from lorawave.emulators.lanes.values import Fault

# A loop that spins on an mbarrier becomes one blocking instruction, `mbarrier.wait.parity`.
_SPIN = re.compile(
    r"(?P<label>\w+):\s*mbarrier\.try_wait\.parity(?P<qualifiers>\S*)\s+(?P<done>\w+)\s*,"
    r"(?P<operands>[^;]*);\s*@!(?P=done)\s+bra(\.uni)?\s+(?P=label)\s*;"
)
_STATEMENT = re.compile(r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s][^,]*")
_ADDRESS = re.compile(r"\[\s*([$%\w]+)\s*(?:\+\s*(-?\w+)\s*)?(?:,\s*\{([^}]*)\}\s*)?\]")


class Address(NamedTuple):
    """`[base+offset]`, or `[base, {coordinates}]` for a tensor map."""

    base: str
    offset: int
    coordinates: tuple[str, ...]


class Statement(NamedTuple):
    """An operand that is no address is a tuple of registers or immediates, braced or not."""

    opcode: str
    operands: tuple[tuple[str, ...] | Address, ...]
    guard: str | None
    negated: bool


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> tuple[Statement, ...]:
    text = re.sub(r"//.*|\$\{:uid\}|\b_\|", "", text)  # `_|p` discards the first of two results.
    text = _SPIN.sub(r"mbarrier.wait.parity\g<qualifiers> \g<operands>;", text)
    text = re.sub(r"mov\.u32 (\S+), %(cluster\w+)", r"mov.\2 \1", text)  # A special register.
    statements = []
    for part in text.split(";"):
        if found := _STATEMENT.fullmatch(part.lstrip("{} \t\n").rstrip()):
            negation, guard, opcode, rest = found.groups()
            operands = tuple(_operand(operand) for operand in _OPERAND.findall(rest))
            statements.append(Statement(opcode, operands, guard, bool(negation)))
    return tuple(statements)


def _items(text: str) -> tuple[str, ...]:
    return tuple(item.strip() for item in text.split(","))


def _operand(text: str) -> tuple[str, ...] | Address:
    if not text.startswith("["):
        return _items(text.strip("{}"))
    found = _ADDRESS.fullmatch(text)
    if found is None:
        raise Fault(f"cannot parse the PTX address {text}")
    base, offset, coordinates = found.groups()
    return Address(base, int(offset or "0", 0), _items(coordinates) if coordinates else ())
