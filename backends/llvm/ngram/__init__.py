"""The n-gram caches on native code."""
