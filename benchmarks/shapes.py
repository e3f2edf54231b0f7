"""Attention at the shapes and masks that models bring, and at random ones, beside its peers."""

import functools
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import checks
import flash
import torch
from measure import BRIEF_TIME, TOLERANCE, Result, Row
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad
from torch.nn.functional import scaled_dot_product_attention as sdpa
from workloads import Workload, _step

from lorawave import ops, reference

FA4, CUDNN, EFFICIENT = "FlashAttention 4", "cuDNN", "memory-efficient SDPA"
FA2 = "FlashAttention 2"
MASKS = "full", "causal", "window", "packed", "padded"
RANDOM = "random shapes"
_MOST_ELEMENTS = 1 << 27  # Of a random shape's queries, so that eight jobs fit one GPU.
_NEGLIGIBLE_MS, _WORST, _MEAN = 0.05, 1.3, 1.0
_CHECKED_ROWS = 256


class Case(NamedTuple):
    """`span` is a window's keys, or a bound on a packed document's. Decoding has no backward."""

    batch: int
    heads: int
    groups: int
    length: int
    size: int
    mask: str = "causal"
    span: int = 1024
    table: bool = False
    decodes: bool = False
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        mask = f"{self.mask} {self.span}" if self.mask in ("window", "packed") else self.mask
        shape = f"{self.batch}x{self.heads}/{self.groups}x{self.length}x{self.size}"
        step = "one query, forward" if self.decodes else "with backward"
        return f"{shape}, {mask}{', T5 table' * self.table}, {step}"

    def tiny(self) -> "Case":
        groups, each = min(self.groups, 2), min(self.heads // self.groups, 2)
        sizes = min(self.batch, 2), groups * each, groups, 24 + self.length % 7, 16
        return Case(*sizes, self.mask, 16, self.table, self.decodes, torch.float32)


def _edges(sizes: Tensor) -> Tensor:
    return pad(sizes.cumsum(0), (1, 0)).int()


def _masked(case: Case, qkv: list[Tensor]) -> tuple[dict[str, Any], Callable[[], Tensor], list]:
    """The mask as our options, and FlashAttention's call with its leaves, on the same work."""
    (q, k, v), batch, length, device = qkv, case.batch, case.length, qkv[0].device
    draw = functools.partial(torch.randint, generator=torch.Generator().manual_seed(0))
    if case.mask == "packed":
        ends = draw(case.span // 16, case.span, (batch, length)).cumsum(1).to(device)
        places = torch.arange(length, device=device).repeat(batch, 1)
        ids = torch.searchsorted(ends, places, right=True)
        edges, longest = (_edges(torch.cat([row.bincount() for row in ids])),) * 2, case.span
        options, leaves = {"causal": True, "segment_ids": ids}, qkv
    elif case.mask == "padded":
        real = draw(length // 2, length + 1, (batch,)).to(device)
        seen = torch.arange(length, device=device) < real[:, None]
        edges, longest = (_edges(torch.full_like(real, length)), _edges(real)), length
        options = {"causal": False, "key_mask": seen}
        leaves = [q, *(x.detach()[seen].requires_grad_() for x in (k, v))]
    else:
        window = (case.span - 1, 0) if case.mask == "window" else None
        options = {"causal": case.mask != "full", "window": window}
        return options, functools.partial(flash.batched, *qkv, **options), qkv

    def ragged() -> Tensor:
        tokens = (x.flatten(0, -3) for x in leaves)
        return flash.ragged(*tokens, edges, longest, options["causal"]).view(q.shape)

    return options, ragged, leaves


def workload(device: str, case: Case, peers: Sequence[str], fastest: bool = False) -> Workload:
    """A CPU runs it tiny. No peer has a bias."""
    case = case if device == "cuda" else case.tiny()
    queries = 1 if case.decodes else case.length
    qkv = [
        torch.randn(case.batch, n, h, case.size, device=device, dtype=case.dtype).requires_grad_()
        for n, h in ((queries, case.heads), *[(case.length, case.groups)] * 2)
    ]
    tables = [torch.randn(32, case.heads, device=device, requires_grad=True)] * case.table
    options, by_flash, flash_leaves = _masked(case, qkv)
    band = min(_CHECKED_ROWS, max(queries // 2, 1))
    bands = [slice(first, first + band) for first in sorted({0, queries - band})]

    def attend(library: Any, q: Tensor, k: Tensor, v: Tensor, *table: Tensor, **more: Any) -> Any:
        bias = [ops.T5Bias(x, bidirectional=not options["causal"]) for x in table]
        more = options | {"query_offset": case.length - queries} | more
        heads = (x.transpose(1, 2) for x in (q, k, v))
        return library.attention(*heads, *bias, **more).transpose(1, 2)

    def checked(x: Tensor) -> Tensor:
        """The first and last rows of the last head."""
        return torch.cat([x[-1:, rows, -1:] for rows in bands], 1)

    def exact(q: Tensor, *rest: Tensor) -> Tensor:
        """Those rows, from the last head's tensors."""
        parts = []
        for rows in bands:
            more = {name: x[-1:] for name, x in options.items() if isinstance(x, Tensor)}
            if (ids := more.get("segment_ids")) is not None:
                more["segment_ids"] = ids[:, rows], ids
            more["query_offset"] = case.length - queries + rows.start
            parts.append(attend(reference, q[:, rows], *rest, **more))
        return torch.cat(parts, 1)

    def last(x: Tensor) -> Tensor:
        return x[:, -1:] if x.dim() == 2 else x[-1:, :, -1:]

    def pairs() -> checks.Pairs:
        leaves = dict(zip(("q", "k", "v", "table"), (*qkv, *tables)))
        wide = {name: checks._widened(last(x)) for name, x in leaves.items()}
        if case.decodes:
            with torch.no_grad():
                return {"result": (checked(attend(ops, *leaves.values())), exact(*wide.values()))}
        grad = torch.randn_like(checked(qkv[0]))
        found = checks._results(lambda *x: checked(attend(ops, *x)), leaves, grad)
        expected = checks._results(exact, wide, grad)
        return {x: (found[x] if x == "out" else last(found[x]), expected[x]) for x in found}

    def by_torch(backend: SDPBackend) -> Tensor:
        seen, causal = options.get("key_mask"), options["causal"] and not case.decodes
        mask, grouped = seen if seen is None else seen[:, None, None], case.heads != case.groups
        with sdpa_kernel(backend if device == "cuda" else SDPBackend.MATH):
            heads = (x.transpose(1, 2) for x in qkv)
            return sdpa(*heads, mask, is_causal=causal, enable_gqa=grouped).transpose(1, 2)

    def peer(forward: Callable[[], Tensor], leaves: list[Tensor]) -> Callable[[], object]:
        @functools.cache
        def check() -> None:
            expected = exact(*(last(x).detach().float() for x in qkv))
            error = (checked(forward().detach()) - expected).norm() / expected.norm()
            assert error < TOLERANCE[device], f"it has a relative error of {error:.1e}"

        step = _step(forward, leaves, not case.decodes)
        return lambda: check() or step()

    known = {
        FA4: peer(by_flash, flash_leaves),
        FA2: peer(functools.partial(by_torch, SDPBackend.FLASH_ATTENTION), qkv),
        CUDNN: peer(functools.partial(by_torch, SDPBackend.CUDNN_ATTENTION), qkv),
        EFFICIENT: peer(functools.partial(by_torch, SDPBackend.EFFICIENT_ATTENTION), qkv),
    }
    ours = _step(functools.partial(attend, ops, *qkv, *tables), [*qkv, *tables], not case.decodes)
    return Workload({"lorawave": ours} | {x: known[x] for x in peers}, None, pairs, fastest)


def _row(name: str, goal: float, case: Case, *peers: str) -> Row:
    make = functools.partial(workload, case=case, peers=peers or (FA4, CUDNN))
    return Row("cuda", f"attention {name}: {case}", goal, make)


LLAMA_8B, LLAMA_1B = Case(2, 32, 8, 4096, 128), Case(4, 32, 8, 2048, 64)
ROWS = [
    _row("packed-16k", 1.0, Case(1, 32, 8, 16384, 128, "packed"), FA4),
    _row("decode-1x32k", 1.0, Case(1, 32, 8, 32768, 128, decodes=True), CUDNN, FA4),
    _row("qwen-mqa", 1.1, Case(1, 14, 2, 2048, 64)),
    _row("t5-encoder", 1.2, Case(8, 12, 12, 2048, 64, "full", table=True)),
    _row("t5-4k", 1.0, Case(4, 16, 16, 4096, 128, table=True)),
    _row("llama-8b", 0.95, LLAMA_8B),
    _row("llama-1b", 0.95, LLAMA_1B),
    _row("phi-96", 0.95, Case(2, 32, 32, 4096, 96)),
    _row("window-1k", 0.95, Case(1, 32, 8, 8192, 128, "window"), FA4),
    _row("float32", 1.0, Case(4, 12, 12, 1024, 64, dtype=torch.float32), EFFICIENT),
]


def _drawn(chance: random.Random, mask: str) -> Case:
    """Counts are uniform in their logarithm. Half of the lengths are powers of two."""
    while True:
        batch, heads, length = (round(2 ** chance.uniform(*x)) for x in ((0, 5), (0, 6), (7, 15)))
        length = chance.choice([length, 1 << chance.randint(7, 15)])
        groups = chance.choice([n for n in range(1, heads + 1) if heads % n == 0])
        groups, size = chance.choice([heads, groups]), chance.choice([32, 64, 96, 128, 192, 256])
        span = min(1 << chance.randint(7, 12), length // 2)
        if batch * heads * length * size <= _MOST_ELEMENTS:
            return Case(batch, heads, groups, length, size, mask, span)


def random_rows(seed: int, count: int = 100) -> Iterator[Row]:
    chance = random.Random(seed)
    for n in range(count):
        case = _drawn(chance, MASKS[n % len(MASKS)])
        peers = (FA4,) if case.mask in ("window", "packed") else (FA4, CUDNN)
        make = functools.partial(workload, case=case, peers=peers, fastest=True)
        yield Row("cuda", f"random {n:02}: {case}", None, make, BRIEF_TIME, RANDOM)


def summary(results: Sequence[Result]) -> str:
    """Over the random shapes, each beside its fastest peer."""
    drawn = [x for x in results if x.series == RANDOM]
    if not (timed := [x for x in drawn if x.ratio]):
        return "No random shape was timed beside a peer."
    mean = statistics.geometric_mean(x.ratio for x in timed)
    lines = [f"Geometric mean of {len(timed)} of {len(drawn)} shapes: {mean:.2f}, at most {_MEAN}"]
    long = [x for x in timed if x.figures["lorawave"] / x.ratio > _NEGLIGIBLE_MS]
    long.sort(key=lambda x: -x.ratio)
    lines.append(f"Worst of the {len(long)} that take the peer over 50 us, at most {_WORST}:")
    shown = [x for x in long if x.ratio > _WORST] or long[:1]
    return "\n".join(lines + [f"  {x.ratio:.2f}  {x.name}" for x in shown])
