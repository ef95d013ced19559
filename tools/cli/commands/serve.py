"""tritspec serve"""

import logging
from ipaddress import ip_address
from typing import Annotated

from typer import Option

from ....refimpl.errors import Error
from ..flags import ModelFlags, grouped
from ..terminal import ProgressBars, printable


@grouped
def serve(
    host: Annotated[str, Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8080,
    api_key: Annotated[
        str | None, Option(envvar="TRITSPEC_API_KEY", help="What clients must send as a bearer token.")
    ] = None,
    alias: Annotated[str | None, Option("-a", "--alias", help="The model's name in responses.")] = None,
    queue: Annotated[int, Option(min=0, help="Requests that may wait. Any more get a 429.")] = 256,
    *,
    loading: ModelFlags,
) -> None:
    """Serve OpenAI's API, to many clients at once."""
    try:
        from ...server import run
    except ModuleNotFoundError as reason:
        raise Error(f"serve needs {reason.name}: install tritspec's `server` extra") from None
    from ...engine.llm import engine_of
    from ...formats.model import short_name

    if api_key is not None and not (api_key and all("!" <= character <= "~" for character in api_key)):
        raise Error("--api-key must be printable ASCII, with no spaces, and not empty")
    name = alias or short_name(loading.model)

    with run.listen(host, port) as listener:
        if api_key is None and not ip_address(listener.getsockname()[0]).is_loopback:
            logging.getLogger("tritspec").warning("anyone who can reach this port can use it: set --api-key")
        with ProgressBars() as bars:
            engine = engine_of(loading.load(bars))
        bars.mute()  # a client's long prompt draws no bar

        def ready() -> None:
            print(printable(f"Serving {name} at {run.url_of(listener)}/v1"), flush=True)

        run.serve(engine, listener, name, api_key, queue, ready)
