"""`LLM`, the scheduler and the one generation loop."""
