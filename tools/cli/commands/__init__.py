"""Holds the commands, each in a module of its name."""
