"""Serves the page's files, which hold no secret and so need no API key."""

from functools import cache
from pathlib import Path

from fastapi import APIRouter, Response
from starlette.exceptions import HTTPException

_FOLDER = Path(__file__).with_name("static")

# Not from `mimetypes`, which on Windows asks the registry. A browser refuses a module of any other type.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}

_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these two, the browser itself refuses to turn any string into HTML.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # or a browser may look up the host of each link in an answer
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",  # so that an upgrade never mixes old modules with new
}

page_files = APIRouter()


@page_files.get("/")
async def index() -> Response:
    return _response(_FOLDER / "index.html")


@page_files.get("/page/{name:path}")
async def asset(name: str) -> Response:
    if name not in _assets():
        raise HTTPException(404)
    return _response(_assets()[name])


@cache
def _assets() -> dict[str, Path]:
    """List the files by their names in a URL, so that no request's path reaches the file system."""
    paths = (path for path in _FOLDER.rglob("*") if path.suffix in _MEDIA_TYPES)
    return {path.relative_to(_FOLDER).as_posix(): path for path in paths if path.suffix != ".html"}


def _response(path: Path) -> Response:
    return Response(path.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[path.suffix])
