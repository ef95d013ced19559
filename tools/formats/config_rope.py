"""RoPE's frequencies, from config.json in the form of transformers 4 or 5."""

from typing import Any

from ...refimpl.rope import Frequencies, llama3_frequencies, rope_frequencies
from .settings import Settings

MAX_CONTEXT = 2**24


def frequencies_from_json(settings: Settings, head_dim: int, context: int) -> Frequencies:
    parameters = _section(settings, "rope_parameters")  # version 5: the base and the scaling
    scaling = _section(settings, "rope_scaling") or parameters  # version 4, or a later edit by hand
    base = {"rope_theta": parameters.get("rope_theta")}
    rope = Settings(settings.path, scaling).with_defaults(settings.values).with_defaults(base)
    rope.choice("partial_rotary_factor", (1,), 1)
    kind = rope.choice("rope_type", ("default", "linear", "llama3"), scaling.get("type") or "default")
    frequencies = rope_frequencies(head_dim, rope.number("rope_theta", 10000))
    if kind == "default":
        return frequencies
    if kind == "linear":
        return frequencies / rope.number("factor")
    low = rope.number("low_freq_factor")
    high = rope.number("high_freq_factor")
    if high <= low:
        raise rope.invalid("high_freq_factor", high, "above low_freq_factor")
    original_context = rope.size("original_max_position_embeddings", MAX_CONTEXT, context)
    return llama3_frequencies(frequencies, rope.number("factor"), low, high, original_context)


def _section(settings: Settings, key: str) -> dict[str, Any]:
    section = settings.get(key) or {}
    if isinstance(section, dict):
        section = section.get("full_attention", section)  # version 5 may list them by layer type
    if not isinstance(section, dict):
        raise settings.invalid(key, section, "an object")
    return section
