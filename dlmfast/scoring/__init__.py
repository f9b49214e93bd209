"""The scores of a step, and the buffers that carry them to and from the kernels."""
