"""The library's kernels. They use the public language alone, and are the same for every target."""
