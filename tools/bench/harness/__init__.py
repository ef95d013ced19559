"""What the benchmarks share: their workloads, their peers and their timing."""
