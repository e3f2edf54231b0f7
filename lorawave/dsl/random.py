"""Counter-based random bits, written in the language itself so that no back end needs them.

The generator is a keyed 32-bit hash: two multiplications with xor-shifts around them, with the
constants of Chris Wellons's `lowbias32`. Its key is two words. Every index but the last is absorbed
into the key, which is work per row; an element then costs about nine integer instructions. It uses
only 32-bit add, multiply, xor, and, and shifts. It is no cryptographic generator.
"""

from __future__ import annotations

from typing import Any

from lorawave.dsl.errors import DTypeError
from lorawave.dsl.types import DTYPE_NAMES, i32, i64, is_integer
from lorawave.dsl.values import Value, as_value, convert

Key = tuple[Value, Value]


def _fold(word: Value, bits: int) -> Value:
    return word ^ ((word >> bits) & ((1 << 32 - bits) - 1))


def _hash(key: Key, counter: Value) -> Value:
    word = _fold(counter * 0x9E3779B1 + key[0], 16) * 0x7FEB352D
    return _fold((_fold(word, 15) ^ key[1]) * 0x846CA68B, 16)


def _absorb(key: Key, counter: Value) -> Key:
    first = _hash(key, counter)
    return first, _hash((key[1] + 0x3C6EF372, first), counter)


def _words(operand: Any) -> tuple[Value, Value]:
    value = as_value(operand)
    if not is_integer(value.dtype):
        raise DTypeError(f"random_bits takes integers, not {DTYPE_NAMES[value.dtype]}. Cast first.")
    wide = convert(value, i64)
    return convert(wide, i32), convert(wide >> 32, i32)


def random_bits(seed: Any, *indices: Any) -> Value:
    """32 random bits, as i32, for each element. They depend on the seed and the indices alone."""
    counter, high = _words(seed)
    key = _absorb((convert(0x243F6A88, i32), convert(0x13198A2E, i32)), high)
    for index in indices:
        first, second = _absorb(key, counter)
        counter, high = _words(index)
        mixed = _fold(high * 0x2C1B3C6D, 16)  # Free where an index is known to fit 32 bits.
        key = first + mixed, second + mixed * 0x297A2D39
    return _hash(key, counter)
