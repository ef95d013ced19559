"""tritspec info"""

from pathlib import Path

from ...refimpl.errors import Error
from . import options
from .terminal import print_fields, print_json


def info(json: options.Json = False, backend: options.Backend = None) -> None:
    """Show the CPU, the kernels and threads that it gets, and the caches."""
    from importlib.metadata import version

    from huggingface_hub.constants import HF_HUB_CACHE

    from ...backends.cpu import cpu_name, default_threads
    from ...backends.llvm.cache import cache_folder
    from ...backends.registry import backend_names, get_backend

    def status(name: str) -> str:
        try:
            get_backend(name)
        except Error as reason:
            return str(reason).removeprefix(f"backend {name} ")
        return "available"

    chosen, folder = get_backend(backend), cache_folder()
    fields = {
        "version": version("tritspec"),
        "cpu": cpu_name(),
        "threads": default_threads(),
        "backend": chosen.name,
        "kernels": list(chosen.kernels),
    }
    backends = {name: status(name) for name in backend_names()}
    folders = {"code": folder / "code", "weights": folder / "weights"}
    caches = {name: {"path": str(path), "bytes": _size(path)} for name, path in folders.items()}
    if json:
        print_json({**fields, "backends": backends, "caches": caches, "downloads": HF_HUB_CACHE})
        return
    print_fields(
        fields
        | {"kernels": ", ".join(chosen.kernels) or "the reference's"}
        | {f"  {name}": state for name, state in backends.items()}
        | {f"{name} cache": f"{path} ({_size(path) / 1e6:,.1f} MB)" for name, path in folders.items()}
        | {"downloads": HF_HUB_CACHE}
    )


def _size(folder: Path) -> int:
    try:
        return sum(path.stat().st_size for path in folder.iterdir())
    except OSError:
        return 0
