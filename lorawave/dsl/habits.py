"""Our spelling for what authors write out of habit from Triton and torch. Errors quote it."""

from __future__ import annotations

import re

_LOOP = "Loop over tiles with @lw.iterate(axis, init_args=[...]), which decorates the body."
_TILES = "Tile sizes, waves and stages are the target's choice, or go into kernel.tuned(...)."

_NAMES = {
    "where": "Use lw.select(condition, a, b).",
    "store": "Use lw.write(value, memory).",
    "dot|matmul": "Use lw.mma(a, b, acc).",
    "arange": "Use lw.self_index(axis), which counts from the start of the whole axis.",
    "program_id": "Use lw.self_index(axis) for positions, or lw.tile_index(axis) for the number.",
    "num_programs|cdiv|next_power_of_2": "The constraints make the grid, and tiles take any size.",
    "zeros|full|zeros_like": "Use lw.Register[M, N, dtype](fill).",
    "trans|permute|expand_dims|broadcast_to": "Leave it out: operands broadcast by name.",
    "reshape|split|join": "Read or write with a mapping, such as {N: 2 * lw.self_index(N // 2)}.",
    "range|static_range": f"{_LOOP} Python's own loops are unrolled.",
    "make_block_ptr|advance|multiple_of|max_contiguous|assume": "There are no pointers.",
    "constexpr": f"Use lw.Const. {_TILES}",
    "argmin": "Use lw.argmax(-value, axis).",
    "rand|randint": "Use lw.random_bits(seed, *indices).",
    "math": "Its functions are lw's own, such as lw.exp.",
    r"(b?float|u?int)\d+": "The dtypes are lw.f32, f16, bf16, i32 and so on, or torch's own.",
}

_KEYWORD = "unexpected keyword argument"
_MESSAGES = {
    "truth value of Relational": (
        "Sizes are symbolic here: use lw.select or lw.conditional, or a bool argument."
    ),
    "convert expression to|convert symbols to": (
        "Sizes are symbolic here: use lw.sqrt(N) or lw.iterate, not math or range."
    ),
    "'(Symbol|Add|Mul|floor|ceiling|Mod|Min|Max)' object cannot be interpreted as an integer": (
        f"Sizes are symbolic here, so range cannot count to them. {_LOOP}"
    ),
    "'function' object is not iterable": _LOOP,
    r"\bload\(\)|PathLike.*Memory": "lw.load opens a saved kernel. Use lw.read(memory).",
    rf"\bread\(\) got an {_KEYWORD} '(mask|other|where)'": (
        "A read gives 0 out of range, and reductions ignore padding. For any other mask, write "
        "lw.select(mask, lw.read(memory), other)."
    ),
    rf"\b(write|atomic_add)\(\) got an {_KEYWORD} 'where'": "A store's condition is mask=.",
    rf"\biterate\(\) got an {_KEYWORD} 'mask'": "Pass where=, and mask the body with lw.select.",
    rf"{_KEYWORD} '(dim|axis|keep_?dims?)'": (
        "Name the axis, as in lw.sum(x, N). The result broadcasts by name, so no axis is kept."
    ),
    rf"{_KEYWORD} '(num_warps|num_stages|BLOCK\w*)'": _TILES,
    r"\bmma\(\) (missing|got)": "Use lw.mma(a, b, acc), and lw.Register[M, N](0.0) to start at 0.",
    "Expected an axis.* got Value": "For two values, use lw.maximum, lw.minimum or +.",
    r"\bwhere\(\).*\bValue\b": _NAMES["where"],
    "'Memory' object has no attribute": "An axis stands for its size, and lw.read gives the tile.",
    r"'Value' object has no attribute|not Value\b|\bgot \(Value\b": (
        "A value is no tensor: use lw's functions, as in lw.sum(x, N) or lw.cast(x, lw.f32)."
    ),
}


def missing(name: str) -> AttributeError:
    """For `lw.name`."""
    fixes = "".join(f". {fix}" for names, fix in _NAMES.items() if re.fullmatch(names, name))
    return AttributeError(f"module 'lorawave' has no attribute {name!r}{fixes}")


def explained(message: str) -> str:
    """An error's message, with the fix if it shows a known habit."""
    fixes = (fix for sign, fix in _MESSAGES.items() if re.search(sign, message))
    return next((f"{message.rstrip('.')}. {fix}" for fix in fixes), message)
