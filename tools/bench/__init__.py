"""Benchmarks. Every comparison takes turns between its sides, because a busy host changes speed by the minute."""
