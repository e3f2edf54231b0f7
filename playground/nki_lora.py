"""LoRA with dropout on Trainium: prints the NKI kernels of both passes, and checks them.

No hardware is needed. `lw.emulate("trn2")` runs the printed source in a strict simulator.
"""

import torch

import lorawave as lw
from lorawave import ops, reference


def train(library, x, weight, lora_a, lora_b):
    """The output and the three gradients."""
    trained = [tensor.clone().requires_grad_() for tensor in (x, lora_a, lora_b)]
    out = library.lora_linear(trained[0], weight, *trained[1:], scaling=2.0, dropout_p=0.1, seed=7)
    return out, *torch.autograd.grad(out.square().sum(), trained)


if __name__ == "__main__":
    shapes = (333, 200), (136, 200), (3, 200), (136, 3)  # None is a multiple of a tile.
    inputs = [torch.randn(shape) / 8 for shape in shapes]

    with lw.emulate("trn2") as launched:
        found = train(ops, *inputs)

    for kernel in launched:
        module = kernel.stages["nki"].split("\n\n\n")  # Imports, the kernel, and its routines.
        print(module[1], end="\n\n\n")

    for ours, expected in zip(found, train(reference, *inputs)):
        assert torch.allclose(ours, expected, rtol=1e-4, atol=1e-4)
    print(f"{', '.join(kernel.name for kernel in launched)} match torch in the simulator")
