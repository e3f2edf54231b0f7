"""Makes a torch operator of a function that allocates tensors and launches kernels.

operator   the definition: its inputs, results, autocast and backward pass
routes     how a call reaches it: directly, or through autograd, torch.func or torch's dispatcher
schema     its arguments as the dispatcher takes them
plan       its allocations and launches for one signature, which every route ends in
function   `lw.function`, which makes such an operator of a user's kernel
variant    what that allocates and launches
"""

from lorawave.dispatch.operator import Operator, operator
from lorawave.dispatch.plan import poisoned, rehearse
from lorawave.dispatch.schema import Constant

__all__ = ["Constant", "Operator", "operator", "poisoned", "rehearse"]
