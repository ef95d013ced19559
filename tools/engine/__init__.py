"""Generates text: it holds `LLM`, the scheduler and the one generation loop."""
