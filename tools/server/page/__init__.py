"""Serves the chat page: its files, and the route that parses its Markdown."""
