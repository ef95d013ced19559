"""Speculation: the drafters, and the speculator that joins their guesses into trees."""
