"""Have a real model decide to call a tool and use its result, through each SDK and through pydantic-ai.

    python tests/trials/tool_round_trips.py HuggingFaceTB/SmolLM2-1.7B-Instruct --quant q4_0

It starts its own server on loopback, with the further flags that it is given. No call is forced.
"""

import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from round_trips import APIS, TRIPS, agent_trip
from scripted_server import Clients
from server_process import serving


def main(model, *flags):
    failures = 0
    with serving(model, "--temp", "0", *flags, threads=None) as server:
        clients = Clients(server.url)
        for api in APIS:
            for name, run in (
                ("SDK", partial(TRIPS[api], clients)),
                ("pydantic-ai", partial(agent_trip, clients, api)),
            ):
                for stream in False, True:
                    trip = run(stream=stream, forced=False)
                    finished = trip.cities == ["Oslo"] and "17" in (trip.answer or "")
                    failures += not finished
                    print(f"{api:10}{name:12}{stream=!s:6}{finished=!s:6}{trip}", flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) > 0)
