"""Reports a request's speed in llama.cpp's `timings` object."""

from ...engine.results import Stats
from ..parsing import Json


def timings(stats: Stats) -> Json:
    return {
        "cache_n": stats.cached_tokens,
        "prompt_n": stats.prompt_tokens - stats.cached_tokens,
        "prompt_ms": 1000 * stats.prefill_seconds,
        "prompt_per_second": stats.prefill_rate,
        "predicted_n": stats.generated_tokens,
        "predicted_ms": 1000 * stats.decode_seconds,
        "predicted_per_second": stats.decode_rate,
        "draft_n": stats.drafted,
        "draft_n_accepted": stats.accepted,
    }
