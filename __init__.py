"""Language models on CPUs, in the exact bits of a readable NumPy reference."""

from .refimpl.errors import Error

__all__ = ["Error"]
