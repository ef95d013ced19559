"""Every check of the kit, in the order that they run."""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal, NamedTuple

from ...backends.contract import Backend
from ...refimpl.eager import REFERENCE
from ...refimpl.errors import Error
from .check import EXAMPLES, Watch, check_calls, check_contract, check_vector, unwatched
from .contracts import CONTRACTS
from .kv import check_kv
from .models import check_model, tiny_model, tiny_model_clause, tiny_model_names
from .ngram import check_ngram
from .vectors import BY_NAME, golden_vector, read_vector


class Check(NamedTuple):
    stage: Literal["contract", "calls", "machine", "vector", "model", "replay"]
    subject: str
    clause: str
    needs: tuple[str, ...]  # it is unsupported unless the backend has one of these `features`

    @property
    def name(self) -> str:
        return f"{self.stage}/{self.subject}"


CHECKS = [
    *(Check("contract", each.name, each.clause, (each.kernel,)) for each in CONTRACTS),
    *(Check("calls", each.name, "BACKEND-2", (each.kernel,)) for each in CONTRACTS),
    Check("machine", "kv", "KV-1 to KV-7", ("loader",)),
    Check("machine", "ngram", "NGRAM-1 to NGRAM-7", ("ngram_caches",)),
    *(Check("vector", each.name, each.clause, (each.kernel,)) for each in CONTRACTS),
    *(Check("model", name, tiny_model_clause(name), ("loader", *REFERENCE)) for name in tiny_model_names()),
]


def features(backend: Backend) -> set[str]:
    """What the backend supplies itself. The reference fills in the rest, and passing that proves nothing."""
    return {*backend.kernels, *(field for field in ("loader", "ngram_caches") if getattr(backend, field))}


def matching(pattern: str) -> list[Check]:
    if checks := [check for check in CHECKS if fnmatchcase(check.name, pattern)]:
        return checks
    raise Error(
        f"no check matches {pattern!r}: try a name or a pattern such as 'model/llama' or '*/linear-*'"
    )


def replay_of(path: Path) -> Check:
    contract = read_vector(path).contract
    return Check("replay", str(path), contract.clause, (contract.kernel,))


def run_check(
    backend: Backend, check: Check, examples: int = EXAMPLES, shrink: bool = True, watch: Watch = unwatched
) -> None:
    """Run one check in this process, and raise if the backend fails it."""
    match check.stage, check.subject:
        case "contract", name:
            check_contract(backend, BY_NAME[name], examples, shrink, watch)
        case "calls", name:
            check_calls(backend, BY_NAME[name], watch)
        case "machine", "kv":  # an example is up to 20 steps of the reference model
            check_kv(
                backend, tiny_model("llama").checkpoint, max(1, examples // 4), shrink=shrink, watch=watch
            )
        case "machine", _:
            check_ngram(backend, examples, shrink, watch)
        case "vector", name:
            check_vector(backend, golden_vector(BY_NAME[name]), watch)
        case "model", name:
            check_model(backend, tiny_model(name))
        case "replay", path:
            check_vector(backend, read_vector(Path(path)), watch)
