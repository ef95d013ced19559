"""Joins a Ray cluster, or starts one that stays on this machine and asks nothing of any other."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

from ...backends.cpu import default_threads
from ...refimpl.errors import Error

LOCAL = "local"
LOCAL_WORKERS = 2
LOCAL_STORE_BYTES = 2**28  # Ray would claim 30% of memory, and only a few blocks of text pass through

_PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0"}  # which also keeps Ray Data from polling for a Prometheus
_LOCAL = {
    # Despite its name, on any system: listen on loopback, and do not find an address by way of 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",  # or the machine's other users could run code as this one
    "RAY_worker_niceness": "0",  # or any other work on the machine starves the job
}


@dataclass(frozen=True)
class Pool:
    workers: int
    cpus: int  # that Ray reserves for each


@contextmanager
def connect(address: str, workers: int | None, threads: int | None) -> Iterator[Pool]:
    """Ray reads its settings when it is first imported, so nothing imports it before this."""
    if "://" in address or not address:
        raise Error(
            f"--ray takes local, auto or the head's HOST:PORT, not {address!r}: Ray Data cannot run through "
            "a client, so start this command on a node of the cluster"
        )
    local = _LOCAL | {"RAY_AUTH_TOKEN": secrets.token_hex()} if address == LOCAL else {}
    with patch.dict(os.environ, _PRIVATE | local):
        try:
            import ray
            import ray.data
        except ImportError as error:
            raise Error(f"--ray needs Ray Data ({error}): pip install 'tritspec[ray]'") from None
        try:
            yield _start(workers, threads) if local else _join(address, workers, threads)
        finally:
            ray.shutdown()


def _start(workers: int | None, threads: int | None) -> Pool:
    import ray
    from ray._private.node import Node

    cores = default_threads()
    workers = workers or (max(1, cores // threads) if threads else min(LOCAL_WORKERS, cores))
    pool = Pool(workers, threads or max(1, cores // workers))
    # With the dashboard and the statistics both off, Ray still starts the dashboard's process, which asks
    # three clouds' metadata addresses where it is. No setting stops that, and a job does not need it.
    with patch.object(Node, "start_api_server"):
        ray.init(
            LOCAL,
            num_cpus=pool.workers * pool.cpus,
            num_gpus=0,
            resources={"TPU": 0},  # a TPU that Ray found would be looked up at a metadata address too
            object_store_memory=LOCAL_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
    return pool


def _join(address: str, workers: int | None, threads: int | None) -> Pool:
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise Error(
            f"cannot join Ray at {address} ({error}): check the address, or use --ray local"
        ) from None
    nodes = ray.nodes()
    return share([int(node["Resources"].get("CPU", 0)) for node in nodes if node["Alive"]], workers, threads)


def share(nodes: list[int], workers: int | None, threads: int | None) -> Pool:
    """Divide nodes with these counts of CPUs. By default each has one worker, since they share its memory.

    >>> share([0, 8, 8], None, None), share([8, 8], 4, None), share([8, 8], None, 2)
    (Pool(workers=2, cpus=8), Pool(workers=4, cpus=4), Pool(workers=8, cpus=2))
    """

    def places(cpus: int) -> int:
        return sum(node // cpus for node in nodes)

    workers = workers or max(1, places(threads) if threads else sum(node > 0 for node in nodes))
    choices = [threads] if threads else range(max(nodes, default=0), 0, -1)
    if cpus := next((cpus for cpus in choices if places(cpus) >= workers), None):
        return Pool(workers, cpus)
    raise Error(
        f"the cluster's {sum(nodes)} CPUs have no room for --workers {workers} with -t {threads or 1}: "
        "lower them, or add nodes"
    )
