"""Counter-based random bits, written in the language itself so that no back end needs them.

The generator mixes two 32-bit words: two multiplications with xor-shifts around them, with the
constants of Chris Wellons's `lowbias32`. The seed and any leading indices are hashed into them.
The last two indices are only multiplied and added, so an element costs about nine instructions
however a tile is laid out. It uses only 32-bit add, multiply, xor, and, and shifts. It is no
cryptographic generator.
"""

from __future__ import annotations

from typing import Any

from lorawave.dsl.errors import DTypeError
from lorawave.dsl.types import DTYPE_NAMES, i32, i64, is_integer
from lorawave.dsl.values import Value, as_value, convert

Key = tuple[Value, Value]


def _fold(word: Value, bits: int) -> Value:
    return word ^ ((word >> bits) & ((1 << 32 - bits) - 1))


def _mix(first: Value, second: Value) -> Value:
    word = _fold(first, 16) * 0x7FEB352D
    return _fold((_fold(word, 15) ^ second) * 0x846CA68B, 16)


def _absorb(key: Key, word: Value) -> Key:
    first = _mix(key[0] + word * 0x9E3779B1, key[1])
    return first, _mix(key[1] + 0x3C6EF372 + word * 0x9E3779B1, first)


def _words(operand: Any) -> tuple[Value, Value]:
    value = as_value(operand)
    if not is_integer(value.dtype):
        raise DTypeError(f"random_bits takes integers, not {DTYPE_NAMES[value.dtype]}. Cast first.")
    wide = convert(value, i64)
    return convert(wide, i32), convert(wide >> 32, i32)


def random_bits(seed: Any, *indices: Any) -> Value:
    """32 random bits, as i32, for each element. They depend on the seed and the indices alone."""
    key = convert(0x243F6A88, i32), convert(0x13198A2E, i32)
    for operand in (seed, *indices[:-2]):
        for word in _words(operand):
            key = _absorb(key, word)
    (row, high_row), (column, high_column) = map(_words, (0, 0, *indices)[-2:])
    first = key[0] + high_row * 0x2C1B3C6D + row * 0x85EBCA77
    second = key[1] + high_row * 0x297A2D39 + row * 0xC2B2AE3D + high_column * 0x165667B1
    return _mix(first + high_column * 0x27D4EB2F + column * 0x9E3779B1, second)
