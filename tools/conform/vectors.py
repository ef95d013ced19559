"""Golden vectors: one call of a kernel, with the result that the reference gave."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...refimpl.attention import View
from ...refimpl.errors import Error
from .contracts import CONTRACTS, Contract
from .strategies import Arguments
from .vector_file import read_values, write_values

FOLDER = Path(__file__).parents[2] / "spec" / "vectors"
BY_NAME = {contract.name: contract for contract in CONTRACTS}


@dataclass(frozen=True)
class Vector:
    contract: Contract
    arguments: Arguments
    results: tuple[NDArray[Any], ...]  # most kernels have one

    @property
    def named_arguments(self) -> dict[str, Any]:
        return dict(zip(inspect.signature(self.contract.reference).parameters, self.arguments, strict=True))


def reference_vector(contract: Contract, arguments: Arguments) -> Vector:
    with np.errstate(all="ignore"):
        result = contract.reference(*arguments)
    return Vector(contract, arguments, as_results(result))


def as_results(result: Any) -> tuple[Any, ...]:
    """What a kernel returned, with a token id as an array of one."""
    if isinstance(result, int):
        return (np.array([result], np.int32),)
    return result if isinstance(result, tuple) else (result,)


def golden_vector(contract: Contract) -> Vector:
    return read_vector(FOLDER / "kernels" / f"{contract.name}.safetensors")


def write_vector(path: Path, vector: Vector) -> None:
    contract = vector.contract
    labels = {"contract": contract.name, "kernel": contract.kernel, "clause": contract.clause}
    results = {f"result.{index}": result for index, result in enumerate(vector.results)}
    write_values(path, labels | vector.named_arguments | results)


def read_vector(path: Path) -> Vector:
    try:
        values = read_values(path)
        contract = BY_NAME[values["contract"]]
        if "views" in values:
            values["views"] = [View(prefix, tuple(branch)) for prefix, branch in values["views"]]
        arguments = tuple(values[name] for name in inspect.signature(contract.reference).parameters)
    except OSError as reason:
        raise Error(f"cannot read {path} ({reason.strerror}): check the path") from reason
    except (ValueError, KeyError, TypeError, AttributeError) as reason:
        raise Error(f"{path} is not a kernel's vector: give a file that `tritspec conform` saved") from reason
    return Vector(
        contract, arguments, tuple(values[name] for name in sorted(values) if name.startswith("result."))
    )
