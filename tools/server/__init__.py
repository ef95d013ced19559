"""Serves the APIs: it puts HTTP around `wire`, with one thread that steps the engine."""
