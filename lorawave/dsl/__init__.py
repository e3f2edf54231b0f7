"""The language: its types and ops, tracing to torch.fx, and the interpreter."""
