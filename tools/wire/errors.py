"""Gives errors the shape that OpenAI's clients expect."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ...refimpl.errors import Error
from ..formats.field_error import FieldError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


class ApiError(Error):
    """Carries an HTTP status. Clients retry a 408, a 429 or a 5xx, so bad input gets none of them."""

    def __init__(
        self, message: str, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


@contextmanager
def blaming(param: str | None, renamed: Mapping[str, str] | None = None) -> Iterator[None]:
    """Turn the engine's refusals into 400s that name a field.

    That is `param`, unless the engine names one of its own. `renamed` gives the API's names for those.
    """
    try:
        yield
    except ApiError:
        raise
    except FieldError as error:
        raise ApiError(str(error), param=(renamed or {}).get(error.field, error.field)) from None
    except Error as error:
        raise ApiError(str(error), param=param) from None
