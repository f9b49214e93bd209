"""What this machine is, and whether the kernels work on it."""
