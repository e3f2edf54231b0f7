"""Differentiates a generated kernel, and compares with torch's autograd through the interpreter."""

import dataclasses
import re
from types import SimpleNamespace

import torch

import lorawave as lw
from lorawave.autodiff.lift import lift
from lorawave.check import deterministic
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.errors import ResourceError
from lorawave.dsl.interpreter import Workgroup, interpret

from .case import WrongResult

INPUTS = "input", "divisor"


class Rounded(torch.autograd.Function):
    """Values round as in the kernel, and gradients stay in float64."""

    @staticmethod
    def forward(ctx, x, dtype):
        return x.to(dtype).double()

    @staticmethod
    def backward(ctx, grad):
        return grad, None


class RoundedBack(torch.autograd.Function):
    """Torch rounds the gradient of a 16-bit product, as the derived kernels do."""

    @staticmethod
    def forward(ctx, x, dtype):
        ctx.dtype = dtype
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.to(ctx.dtype).double(), None


class Recorded(Workgroup):
    """`largest` gets the largest gradient of any value, by its dtype."""

    largest: dict
    as_torch = False

    def compute(self, node):
        given = g.map_nodes(node.args, self.values.get)
        if node.target is ops.cast and given[1].is_floating_point:
            found = Rounded.apply(given[0], given[1])
        elif node.target is ops.mma and self.as_torch:
            self.operands, (a, b, acc) = node.args, given
            product = ops.mma(self, a, b, torch.zeros_like(acc))
            found = acc + RoundedBack.apply(product, ops.dtype(node.args[0]))
        elif node.target is ops.bitcast:
            found = given[0].detach().to(ops.dtype(node.args[0])).view(given[1])
        elif node.target in (ops.maximum, ops.minimum) and self.is_update(node):
            found = self.running_extreme(node, *given)
        else:
            found = super().compute(node)
        if torch.is_tensor(found) and found.is_floating_point():
            found = found.double()
            if found.requires_grad and found.numel():
                found.register_hook(lambda grad: self.note(ops.dtype(node), grad))
        return found

    def note(self, dtype, grad):
        size = 0 if grad is None else float(grad.nan_to_num(0, 0, 0).abs().max())
        self.largest[dtype] = max(self.largest.get(dtype, 0), size)

    def is_update(self, node):
        carried = node.args[0].op == "placeholder" and node.args[0].graph is node.graph
        return carried and node in g.yields(node.graph) and ops.dtype(node) == lw.f32

    def running_extreme(self, node, carried, part):
        """Steps that tie share the gradient evenly. A chain of `maximum` would favour the last."""
        last, first, parts = self.values.get((node, "steps"), (None, None, []))
        first, parts = (first, [*parts, part]) if carried is last else (carried, [part])
        best = torch.amax if node.target is ops.maximum else torch.amin
        found = g.op(node).meaning(first, best(torch.stack(torch.broadcast_tensors(*parts)), 0))
        self.values[node, "steps"] = found, first, parts
        return found


def expected(kernel, tensors, scalars, grads, wanted, as_torch=False):
    """With one tile for each axis whose tiles do not matter, so that ties are shared evenly."""
    program, _, call = kernel._bind([*tensors.values(), *scalars.values()])
    stepped, asked = lift(program).stepped, program.division.tile_sizes
    tiles = {x: size if x in stepped else max(call.sizes[x], 1) for x, size in asked.items()}
    held = {axis: call.sizes[axis] for axis in program.held}
    wide = {k: x.detach().double() if x.is_floating_point() else x for k, x in tensors.items()}
    leaves = [wide[name].requires_grad_() for name in wanted]
    attached = {name: SimpleNamespace(detach=lambda x=x: x) for name, x in wide.items()}
    Recorded.largest, Recorded.as_torch = {}, as_torch
    tiled = dataclasses.replace(program, sizes=held, tiles=tiles | held)
    interpret(tiled, attached | scalars, call.sizes, Recorded)
    used = [name for name in grads if wide[name].requires_grad]
    outputs, given = [wide[x] for x in used], [grads[x].double() for x in used]
    found = torch.autograd.grad(outputs, leaves, given, allow_unused=True) if used else []
    right = {k: x for k, x in zip(wanted, found) if x is not None}
    return {k: right.get(k, torch.zeros_like(wide[k])) for k in wanted}, Recorded.largest


def derivable(case):
    """A kernel that reads its own output is refused."""
    source = re.sub(r"(?m)^ *(\w+) = lw.read\(out.*\n *lw.write\(\1,.*\n", "", case.source)
    return dataclasses.replace(case, source=source)


def check_gradients(case, device="cpu"):
    """Gives the error, if a kernel does not fit. Seeds differ in the gradients given and wanted."""
    case, generator = derivable(case), torch.Generator().manual_seed(case.seed)

    def chance():
        return torch.rand((), generator=generator) < 0.85

    tensors = {x.name: x.view(x.storage(generator)) for x in case.buffers}
    inputs = [x.name for x in case.buffers if x.role in INPUTS]
    outputs = {x.name: x.dtype for x in case.buffers if x.role not in INPUTS}
    tensors |= {name: torch.zeros_like(tensors[name]).contiguous() for name in outputs}
    wanted = [name for name in inputs if tensors[name].is_floating_point() and chance()]
    grads = {
        name: torch.randint(-2, 3, tensors[name].shape, generator=generator).to(dtype)
        for name, dtype in outputs.items()
        if dtype.is_floating_point and chance()
    }
    if not (wanted and grads):
        return None
    kernel = case.kernel()
    right, largest = expected(kernel, tensors, case.scalars, grads, wanted)
    usual, _ = expected(kernel, tensors, case.scalars, grads, wanted, as_torch=True)
    given = {name: tensors[name].to(device).requires_grad_(name in wanted) for name in inputs}
    kinds = kernel._definition.kinds
    sizes = {axis: n for x in case.buffers for axis, n in zip(kinds[x.name].axes, x.shape)}
    try:
        with deterministic(case.seed % 5 == 0):
            results = lw.function(kernel, outputs)(**given, **case.scalars, sizes=sizes)
            results = dict(zip(outputs, results if len(outputs) > 1 else [results]))
            found = torch.autograd.grad(
                [results[name] for name in grads],
                [given[name] for name in wanted],
                [x.to(device) for x in grads.values()],
            )
    except ResourceError as refusal:
        return refusal
    if largest.get(lw.f16, 0) < 6e4:  # Else it overflows, as in torch.
        for name, ours in zip(wanted, found):
            _compare(name, ours.cpu(), right[name], usual[name], largest)
    return None


def _compare(name, found, right, usual, largest):
    """It may be off by twice what torch's rounding does, and by its own last roundings."""
    coarsest = max(torch.finfo(dtype).eps for dtype in (*largest, found.dtype))
    known = right.isfinite() & right.to(found.dtype).isfinite()
    size = float(right[known].abs().max()) if known.any() else 0
    allowed = max(2 * coarsest, 1e-5) * size + 1e-6 * max(largest.values(), default=0)
    if known.any():
        allowed += 2 * float((usual - right)[known].nan_to_num(0, 0, 0).abs().max())
    if len(wrong := (known & ~((found.double() - right).abs() <= allowed)).nonzero()):
        at = tuple(wrong[0].tolist())
        raise WrongResult(
            f"{len(wrong)} of {right.numel()} elements of the gradient of {name} are wrong: "
            f"{list(at)} is {found[at]}, not {right[at]}"
        )
