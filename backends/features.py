"""What a backend may handle beyond the base contract, and declares in `Backend.supports` (spec BACKEND-8)."""

from dataclasses import fields

from ..refimpl.decoder import DecoderConfig
from ..refimpl.errors import Error
from ..refimpl.models import CONFIGS
from ..refimpl.operations import OPERATIONS
from .checkpoint import Checkpoint
from .contract import Backend

_OPTIONAL_FIELDS = {field.name: field.default for field in fields(DecoderConfig) if field.kw_only}

KERNEL_KEYWORDS = frozenset(
    f"{name}.{keyword}" for name, operation in OPERATIONS.items() for keyword in operation.keywords
)
EVERY_FEATURE = frozenset({*KERNEL_KEYWORDS, *_OPTIONAL_FIELDS, *CONFIGS})


def model_features(config: DecoderConfig) -> set[str]:
    """Name what a loader must support in order to run a model: its architecture, and the fields it sets."""
    features = {name for name, default in _OPTIONAL_FIELDS.items() if getattr(config, name) != default}
    if type(config) is not DecoderConfig:
        features.add(config.architecture.name)
    return features


def missing_features(backend: Backend, checkpoint: Checkpoint) -> list[str]:
    """List what a model needs and a backend lacks. Without a loader, the reference fills in the gaps."""
    needed = model_features(checkpoint.config) if backend.loader or backend.streamer else set()
    return sorted(needed - set(backend.supports))


def require_features(backend: Backend, checkpoint: Checkpoint) -> None:
    if missing := missing_features(backend, checkpoint):
        raise Error(
            f"backend {backend.name} does not support {', '.join(missing)}, which this model needs: use llvm"
        )
