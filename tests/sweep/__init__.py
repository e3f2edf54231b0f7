"""Every architecture of transformers, built tiny, patched beside unpatched."""
