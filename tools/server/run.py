"""Listen, serve until a signal comes, and stop."""

import logging
import os
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn

from ...refimpl.errors import Error
from ..engine.engine import Engine
from .app import create_app
from .stepper import Stepper

LAST_WRITES_SECONDS = 3  # that a client which has stopped reading can delay the exit
KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that they never reuse a closed one


def listen(host: str, port: int) -> socket.socket:
    """Apart from `serve`, so that a port in use is reported before the model loads."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)  # asyncio sets TCP_NODELAY by the protocol
        if os.name == "posix":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
    except (OSError, UnicodeError) as reason:
        cause = getattr(reason, "strerror", None) or "that is not a host name"
        raise Error(f"cannot listen on {host!r}, port {port} ({cause}): change --host or --port") from None
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve(
    engine: Engine,
    listener: socket.socket,
    name: str,
    api_key: str | None,
    queue: int,
    ready: Callable[[], None],
) -> None:
    stepper = Stepper(engine, queue)

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            ready()

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            await stepper.close()  # or uvicorn would wait for every answer to end
            await super().shutdown(sockets)

        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            """uvicorn's own raises the signal again afterwards, which looks like a crash."""
            self.should_exit = True

    logging.getLogger("uvicorn.access").setLevel(logging.INFO)
    config = uvicorn.Config(
        create_app(engine, stepper, name, api_key),
        log_config=None,
        lifespan="off",
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=LAST_WRITES_SECONDS,
    )
    Server(config).run([listener])
