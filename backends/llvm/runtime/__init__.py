"""Runs compiled steps: the thread pool, the KV cache and weight streaming."""
