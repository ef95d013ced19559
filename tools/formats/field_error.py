"""Defines an error that says which argument of a request is at fault."""

from ...refimpl.errors import Error


class FieldError(Error):
    """Blames a field such as "tools" or "json_schema", which each API has its own name for."""

    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(message)
        self.field = field
