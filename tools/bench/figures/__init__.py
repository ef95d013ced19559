"""Holds the parts that only the scripts behind the figures in the docs use."""
