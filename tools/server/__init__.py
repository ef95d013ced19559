"""The OpenAI-compatible server: HTTP around `wire`, with one thread that steps the engine."""
