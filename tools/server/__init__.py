"""Serves OpenAI's API: it puts HTTP around `wire`, with one thread that steps the engine."""
