"""Decides which requests run in each step, and in which sequence of the KV cache."""
