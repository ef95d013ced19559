"""Holds an output to a schema, a grammar or a format of tool calls, with llguidance."""
