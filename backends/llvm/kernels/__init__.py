"""The emitters of the CPU's kernels."""
