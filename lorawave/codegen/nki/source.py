"""Writes Python source: indentation, line breaks, and names that never clash."""

from __future__ import annotations

import ast
import builtins
import contextlib
import keyword
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

WIDTH = 100
_INDENT = "    "
_CLOSING = {"(": ")", "[": "]"}


class Source:
    """The lines of one function's body."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self.lines: list[str] = []
        self.depth = 1
        self._taken = {*reserved, *keyword.kwlist, *dir(builtins), "I", "O", "l", "_"}

    def name(self, hint: str) -> str:
        """A new identifier that is as close to `hint` as it can be."""
        normal = unicodedata.normalize("NFKC", hint)  # As Python compares identifiers.
        legal = "".join(c if f"v{c}".isidentifier() else " " for c in normal)
        stem = re.sub(r"\W+", "_", legal).strip("_") or "value"
        stem = stem if stem.isidentifier() else f"v{stem}"
        name, number = stem, 1
        while name in self._taken:
            number += 1
            name = f"{stem}_{number}"
        self._taken.add(name)
        return name

    def line(self, text: str, comment: str = "") -> None:
        lines, comment = broken(text, _INDENT * self.depth), printable(comment)
        if comment and len(lines[-1]) + len(comment) + 4 <= WIDTH:
            lines[-1] += f"  # {comment}"
        self.lines += lines

    def comment(self, text: str) -> None:
        text, room = printable(text), WIDTH - len(_INDENT) * self.depth - 2
        text = text if len(text) <= room else text[: room - 4].rstrip() + " ..."
        self.lines.append(f"{_INDENT * self.depth}# {text}")

    def call(self, function: str, **arguments: object) -> None:
        self.line(f"{function}({', '.join(f'{key}={x}' for key, x in arguments.items())})")

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1

    @contextlib.contextmanager
    def function(self, header: str, decorator: str) -> Iterator[None]:
        self.lines += [""] * bool(self.lines[-1] and not self.lines[-1].endswith(":"))
        if decorator:
            self.line(f"@{decorator}")
        with self.block(f"def {header}"):
            before = len(self.lines)
            yield
            if len(self.lines) == before:
                self.line("pass")
        self.lines += [""] * bool(self.lines[-1])


def printable(text: str) -> str:
    """Text that cannot end its line."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def prose(text: str) -> str:
    """Text that cannot end its docstring."""
    return printable(text).replace("\\", "/").replace('"', "'")


def number(value: float) -> str:
    """A literal. A float is as short as it can be while it rounds to the same f32."""
    if not isinstance(value, float):
        return repr(value)
    return repr(float(str(np.float32(value)))) if np.isfinite(value) else f'float("{value}")'


def tidy(expression: str) -> str:
    """Without needless parentheses, and with the usual spaces."""
    return ast.unparse(ast.parse(expression, mode="eval")).replace("'", '"')


def sequence(items: Iterable[object]) -> str:
    texts = list(map(str, items))
    return f"({', '.join(texts)}{',' * (len(texts) == 1)})"


def broken(text: str, indent: str) -> list[str]:
    """A statement on as many lines as it needs. They break at spaces inside brackets."""
    if len(indent) + len(text) <= WIDTH:
        return [indent + text]
    head, inner, tail = _opened(text)
    lines, inside = [indent + head], indent + _INDENT
    pieces = _split(inner, ", ")
    if len(inside) + len(inner) <= WIDTH or len(pieces) == 1:
        pieces = [inner]
    else:
        pieces = [f"{piece}," for piece in pieces]
    for piece in pieces:
        lines.append(inside)
        for word in piece.split(" "):
            if len(lines[-1]) + len(word) >= WIDTH and lines[-1].strip():
                lines.append(inside)
            lines[-1] += f" {word}" if lines[-1].strip() else word
    return [*lines, indent + tail]


def _opened(text: str) -> tuple[str, str, str]:
    """Splits a statement around its last brackets, after adding a pair if it ends without."""
    body, colon = text.removesuffix(":"), ":" * text.endswith(":")
    depth = 0
    for at in reversed(range(len(body)) if body[-1] in _CLOSING.values() else ()):
        depth += (body[at] in _CLOSING.values()) - (body[at] in _CLOSING)
        if depth == 0:
            if re.fullmatch(r"([\w, ]+ = |for \w+ in |def |@)?[\w.]*", body[:at]):
                return body[: at + 1], body[at + 1 : -1], body[-1] + colon
            break
    head = re.match(r"if |return |assert |.*? = |", body)
    start = head.end() if head else 0
    return f"{body[:start]}(", body[start:], f"){colon}"


def _split(text: str, separator: str) -> list[str]:
    """At the separators that lie outside all brackets."""
    pieces, depth, start = [], 0, 0
    for at, character in enumerate(text):
        depth += (character in _CLOSING) - (character in _CLOSING.values())
        if depth == 0 and text.startswith(separator, at):
            pieces.append(text[start:at])
            start = at + len(separator)
    return [*pieces, text[start:]]


def used_functions(library: Mapping[str, str], text: str) -> list[str]:
    """The sources in `library` that `text` uses, directly or not, in the library's order."""
    found: set[str] = set()
    queue = [text]
    while queue:
        fresh = set(re.findall(r"(?<![\w.])(\w+)[()]", queue.pop())) & set(library) - found
        found |= fresh
        queue += [library[name] for name in fresh]
    return [source for name, source in library.items() if name in found]
