"""Context parallelism on torch.distributed: attention over a sequence that ranks share.

zigzag       which positions a rank holds
agreement    turns one rank's mistake into an error on every rank
attend       checks the arguments, and chooses a mode
ring         passes keys and values from rank to rank
all_to_all   trades the split of the sequence for a split of the heads
"""

from lorawave.distributed.attend import context_parallel_attention
from lorawave.distributed.zigzag import shard, unshard

__all__ = ["context_parallel_attention", "shard", "unshard"]
