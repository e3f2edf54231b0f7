"""The instructions in which NVIDIA's and AMD's GPUs differ."""
