"""SIMD kernels that llvmlite compiles for this CPU. docs/architecture.md gives the tour."""
