"""An embedding lookup. The gradient of a mapped read is a scatter, which adds where ids repeat."""

import torch
from against_torch import check

import lorawave as lw

M, V, D = lw.symbols("M V D")  # tokens, vocabulary, features


@lw.kernel([lw.WorkgroupConstraint(D), lw.WorkgroupConstraint(M)])
def embedding(ids: lw.Memory[M], table: lw.Memory[V, D], out: lw.Memory[M, D]):
    lw.write(lw.read(table, {V: lw.read(ids)}), out)


function = lw.function(embedding, outputs={"out": "table"})
twin = torch.nn.functional.embedding


def example():
    return torch.randint(20, (70,)), torch.randn(23, 40)


if __name__ == "__main__":
    check(function, twin, example())
