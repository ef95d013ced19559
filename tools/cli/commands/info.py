"""`tritspec info` describes the CPU, its kernels and the caches."""

from ....refimpl.errors import Error
from .. import options
from ..terminal import print_fields, print_json


def info(json: options.Json = False, backend: options.Backend = None) -> None:
    """Show the CPU, the kernels and threads that it gets, and the caches."""
    from importlib.metadata import version

    from huggingface_hub.constants import HF_HUB_CACHE

    from ....backends.cache import LIMITS, cache_folder, size_limit, stored_entries
    from ....backends.cpu import cpu_name, default_threads
    from ....backends.registry import backend_names, get_backend

    def status(name: str) -> str:
        try:
            get_backend(name)
        except Error as reason:
            return str(reason).removeprefix(f"backend {name} ")
        return "available"

    chosen = get_backend(backend)
    fields = {
        "version": version("tritspec"),
        "cpu": cpu_name(),
        "threads": default_threads(),
        "backend": chosen.name,
        "kernels": list(chosen.kernels),
    }
    backends = {name: status(name) for name in backend_names()}
    caches: dict[str, dict[str, object]] = {}
    cache_lines: dict[str, str] = {}
    for kind in LIMITS:
        path = cache_folder() / kind
        size = sum(entry.size for entry in stored_entries(kind))
        caches[kind] = {"path": str(path), "bytes": size, "limit": size_limit(kind)}
        cache_lines[f"{kind} cache"] = f"{path} ({size / 1e6:,.1f} of {size_limit(kind) / 1e6:,.0f} MB)"
    if json:
        print_json({**fields, "backends": backends, "caches": caches, "downloads": HF_HUB_CACHE})
        return
    print_fields(
        fields
        | {"kernels": ", ".join(chosen.kernels) or "the reference's"}
        | {f"  {name}": state for name, state in backends.items()}
        | cache_lines
        | {"downloads": HF_HUB_CACHE}
    )
