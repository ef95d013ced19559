"""Holds what the APIs share in writing a response."""
