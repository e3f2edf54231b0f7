"""Running kernels: argument binding, artifacts, the disk cache, and a launcher per device."""
