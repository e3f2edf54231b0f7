"""PEFT's LoRA layer over bitsandbytes' 4-bit weights, whose class exists only with that library."""

from peft.tuners.lora.bnb import Linear4bit

from lorawave.integrations.peft_lora import Fused


class FusedLinear4bit(Fused, Linear4bit):
    pass
