"""What a folder's `quantization_config` says about how its matrices are stored."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from .bitnet import BitNet
from .float8 import Float8
from .quantized import METHOD, Quantized
from .settings import Settings

Quantization = BitNet | Float8 | Quantized

_METHODS: dict[str, Callable[[Settings], Quantization]] = {
    "bitnet": BitNet.from_settings,
    "fp8": Float8.from_settings,
    METHOD: Quantized.from_settings,
}


def quantization_from_json(path: Path, values: Mapping[str, Any]) -> Quantization | None:
    if not (nested := values.get("quantization_config")):
        return None
    if not isinstance(nested, dict) or nested.get("quant_method") not in tuple(_METHODS):
        remedy = "use a dense, fp8 or BitNet model, or one from `tritspec quantize`"
        raise Settings(path, values).unsupported("quantization_config", nested, remedy)
    return _METHODS[nested["quant_method"]](Settings(path, nested))
