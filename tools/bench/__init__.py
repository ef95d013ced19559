"""Benchmarks. The sides of a comparison take turns, because a busy host changes speed by the minute."""
