"""Each token's cross entropy, by an online softmax. A target of -100 is ignored."""

import math

import torch
from against_torch import check

import lorawave as lw

M, V = lw.symbols("M V")  # tokens, vocabulary


@lw.kernel([lw.WorkgroupConstraint(M), lw.TilingConstraint(V)])
def cross_entropy(logits: lw.Memory[M, V], targets: lw.Memory[M], loss: lw.Memory[M]):
    @lw.iterate(V, init_args=[lw.Register[M](-math.inf), lw.Register[M](0.0)])
    def rows(top, total):
        score = lw.cast(lw.read(logits), lw.f32)
        new_top = lw.maximum(top, lw.max(score, V))
        return new_top, total * lw.exp(top - new_top) + lw.sum(lw.exp(score - new_top), V)

    (top, total), target = rows, lw.read(targets)
    found = top - lw.read(logits, {V: target}) + lw.log(total)
    lw.write(lw.select(target == -100, 0, found), loss)


function = lw.function(cross_entropy, outputs={"loss": "logits"})


def twin(logits, targets):
    return torch.nn.functional.cross_entropy(logits, targets, reduction="none")


def example():
    return 3 * torch.randn(21, 1009), torch.randint(1009, (21,)).index_fill(
        0, torch.tensor(3), -100
    )


if __name__ == "__main__":
    check(function, twin, example())
