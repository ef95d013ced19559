"""Compares a model with transformers, layer by layer."""
