"""What a backend may handle beyond the base contract, and declares in `Backend.supports` (spec BACKEND-8)."""

from dataclasses import fields

from ..refimpl.decoder import DecoderConfig
from ..refimpl.errors import Error
from ..refimpl.models import CONFIGS
from ..refimpl.operations import OPERATIONS
from ..refimpl.weights import LAYOUTS, Layout
from .checkpoint import Checkpoint, Format
from .contract import Backend

_OPTIONAL_FIELDS = {field.name: field.default for field in fields(DecoderConfig) if field.kw_only}
_OPTIONAL_LAYOUTS = ("q2_k", "q3_k")

KERNEL_KEYWORDS = frozenset(
    f"{name}.{keyword}" for name, operation in OPERATIONS.items() for keyword in operation.keywords
)
EVERY_FEATURE = frozenset({*KERNEL_KEYWORDS, *_OPTIONAL_FIELDS, *CONFIGS, *_OPTIONAL_LAYOUTS, "table"})


def model_features(config: DecoderConfig) -> set[str]:
    """Name what a loader must support in order to run a model: its architecture, and the fields it sets."""
    features = {name for name, default in _OPTIONAL_FIELDS.items() if getattr(config, name) != default}
    if type(config) is not DecoderConfig:
        features.add(config.architecture.name)
    return features


def format_features(format: Format) -> frozenset[str]:
    """Name what a kernel or a loader must support in order to be given a matrix of this format."""
    if not isinstance(format, Layout):
        return frozenset()
    if format.table:
        return frozenset({"table"})
    return frozenset(name for name in _OPTIONAL_LAYOUTS if format == LAYOUTS[name])


def missing_features(backend: Backend, checkpoint: Checkpoint) -> list[str]:
    """List what a model needs and a backend lacks. Without a loader, only a layout can be missing."""
    loads = backend.loader or backend.streamer
    needed = model_features(checkpoint.config) if loads else set()
    if loads or backend.kernels.keys() & {"linear", "expert_linear", "embed"}:
        needed.update(*(format_features(tensor.format) for tensor in checkpoint.tensors.values()))
    return sorted(needed - set(backend.supports))


def require_features(backend: Backend, checkpoint: Checkpoint) -> None:
    if missing := missing_features(backend, checkpoint):
        raise Error(
            f"backend {backend.name} does not support {', '.join(missing)}, which this model needs: use llvm"
        )
