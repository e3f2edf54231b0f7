"""Prints every stage of a kernel's compilation: `python playground/stages.py [TARGET]`."""

import sys

import torch

import lorawave as lw

M, N = lw.symbols("M N")


@lw.kernel([lw.WorkgroupConstraint(M, 16), lw.TilingConstraint(N, 16)])
def lower_row_sums(x: lw.Memory[M, N], out: lw.Memory[M]):
    below = lw.self_index(M) >= lw.self_index(N)

    @lw.iterate(N, init_args=[lw.Register[M](0.0)], where=below)
    def total(acc):
        return acc + lw.sum(lw.select(below, lw.read(x), 0.0), N)

    lw.write(total, out)


if __name__ == "__main__":
    target = sys.argv[1] if len(sys.argv) > 1 else "cpu"
    x, out = torch.randn(70, 50), torch.empty(70)

    compiled = lw.compile(lower_row_sums, x, out, target=target)  # It needs no such hardware.
    for name, text in compiled.stages.items():
        print(f"{f' {name} ':=^100}\n{text}")

    with lw.emulate(target):  # A GPU's code runs lane by lane on these CPU tensors.
        compiled(x, out)
    assert torch.allclose(out, x.tril().sum(1), atol=1e-4)
    print(f"the code for {target} matches torch")
