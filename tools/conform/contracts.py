"""The one table that ties each kernel to its spec clause, its reference function and its inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hypothesis.strategies import SearchStrategy

from ...backends.checkpoint import Format
from ...refimpl.eager import REFERENCE
from ...refimpl.weights import Layout
from . import strategies
from .strategies import FORMATS, HEAD_DIMS, Arguments


@dataclass(frozen=True)
class Contract:
    kernel: str  # the name of the reference function, under which backends register theirs
    clause: str
    arguments: SearchStrategy[Arguments]
    variant: str = ""  # a backend may well have separate code for each, so each gets its own examples

    @property
    def name(self) -> str:
        return f"{self.kernel}-{self.variant}" if self.variant else self.kernel

    @property
    def reference(self) -> Callable[..., Any]:
        return REFERENCE[self.kernel]


def _linear_clause(format: Format) -> str:
    if not isinstance(format, Layout):
        return "LINEAR-2"
    return (
        "COMPLEX-4" if format.kind == "complex" else "TERNARY-2" if format.inputs == "float" else "LINEAR-1"
    )


CONTRACTS = [
    *(
        Contract("embed", "WEIGHT-4", strategies.embed_arguments(format), name)
        for name, format in FORMATS.items()
        if not name.startswith("complex")
    ),
    Contract("quantize_inputs", "INPUT-1", strategies.quantize_inputs_arguments()),
    *(
        Contract("linear", _linear_clause(format), strategies.linear_arguments(format), name)
        for name, format in FORMATS.items()
    ),
    Contract("add", "LINEAR-3", strategies.add_arguments()),
    Contract("rms_norm", "NORM-1", strategies.rms_norm_arguments()),
    Contract("layer_norm", "NORM-2", strategies.layer_norm_arguments()),
    Contract("rope", "ROPE-4", strategies.rope_arguments()),
    Contract("silu_gate", "MLP-1", strategies.gate_arguments()),
    Contract("relu2_gate", "MLP-2", strategies.gate_arguments()),
    Contract("gelu", "MLP-3", strategies.gelu_arguments()),
    Contract("hadamard", "HADAMARD-1", strategies.hadamard_arguments()),
    *(Contract("attention", "ATTN-1", strategies.attention_arguments(size), str(size)) for size in HEAD_DIMS),
    Contract("top_k", "SAMPLE-1", strategies.top_k_arguments()),
    Contract("sample", "SAMPLE-6", strategies.sample_arguments()),
]
