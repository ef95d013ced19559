"""SIMD kernels that llvmlite compiles for this CPU. docs/contributing.md gives the tour."""
