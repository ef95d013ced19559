"""What came of each check, and of each clause."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

import numpy as np

from ...refimpl.weights import LowBit
from .vectors import Vector

Status = Literal["crash", "hang", "fail", "pass", "unsupported"]  # worst first


@dataclass(frozen=True)
class Outcome:
    check: str
    clause: str
    status: Status
    message: str = ""
    input: str = ""  # the simplest that fails; after a crash or a hang, the last that was tried
    replay: str = ""

    @property
    def failed(self) -> bool:
        return self.status not in ("pass", "unsupported")

    def __str__(self) -> str:
        lines = [self.message, self.input, f"Replay: {self.replay}"] if self.failed else []
        details = textwrap.indent("\n".join(filter(None, lines)), "  ")
        return f"{self.check} ({self.clause}): {self.status}\n{details}".rstrip()


def summarize(backend: str, outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """A clause gets the worst status of its checks. A backend must pass something, and fail nothing."""
    clauses: dict[str, list[Status]] = {}
    for outcome in outcomes:
        clauses.setdefault(outcome.clause, []).append(outcome.status)
    return {
        "backend": backend,
        "passed": _worst([outcome.status for outcome in outcomes]) == "pass",
        "clauses": {
            clause: {
                "status": _worst(statuses),
                "passed": statuses.count("pass"),
                "run": len(statuses) - statuses.count("unsupported"),
            }
            for clause, statuses in clauses.items()
        },
        "checks": [asdict(outcome) for outcome in outcomes],
    }


def _worst(statuses: Sequence[Status]) -> Status:
    return min(statuses, key=get_args(Status).index)


def describe(vector: Vector) -> str:
    """The arguments of a call, with long arrays cut short."""
    return "\n".join(line for name, value in vector.named_arguments.items() for line in _lines(name, value))


def _lines(name: str, value: object) -> Iterator[str]:
    if isinstance(value, LowBit):
        for index, plane in enumerate(value.planes):
            for part, array in vars(plane).items():
                if array is not None:
                    yield from _lines(f"{name}.{index}.{part}", array)
    elif isinstance(value, np.ndarray):
        shown = " ".join([*map(str, value.flat[:6]), *["..."] * (value.size > 6)])
        yield f"{name}: {value.dtype} {list(value.shape)} = {shown}"
    else:
        yield f"{name} = {value}"
