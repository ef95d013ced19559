"""Knows how models write reasoning and tool calls, in prompts and in their replies."""
