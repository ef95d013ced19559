"""Lists the fields of OpenAI, Anthropic, vLLM, llama.cpp and Ollama that tritspec does not implement.

Clients send many of them with every request. One is refused only if its value would change the result.
"""

from collections.abc import Callable, Mapping
from typing import Any

from ..engine.params import SamplingParams
from .errors import ApiError
from .parsing import Json

# No value of these can change an answer.
_IGNORED = {
    # Bookkeeping.
    *("model", "metadata", "store", "service_tier", "priority", "request_id", "session_id", "chat_id"),
    *("client_metadata", "storage_routing", "stream_options", "inference_geo", "speed", "diagnostics"),
    *("timings_per_token", "return_progress", "sse_ping_interval", "stream_delta_chunk_size"),
    # These choose a completion's scope, and mean nothing to the tokenizer's routes.
    *("user", "safety_identifier", "prompt_cache_key", "cache_salt", "cache_prompt"),
    # Speed and memory. A prompt is never cut or shifted, so the settings for that have nothing to do.
    *("prompt_cache_retention", "prompt_cache_options", "n_cache_reuse", "id_slot", "slot_id"),
    *("speculative.n_max", "speculative.n_min", "speculative.p_min", "backend_sampling", "keep_alive"),
    *("use_mmap", "use_mlock", "num_thread", "num_batch", "num_gpu", "num_ctx"),
    *("n_keep", "num_keep", "n_discard", "truncation", "context_management", "cache_control"),
    "t_max_prompt_ms",  # which llama.cpp ignores too
    # Settings of a feature that another field would have to turn on.
    *("mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold", "adaptive_decay"),
    *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
    *("length_penalty", "early_stopping", "truncation_side", "spaces_between_special_tokens"),
    *("parallel_tool_calls", "parse_tool_calls", "function_calling"),
    "max_tool_calls",  # of the tools that OpenAI itself runs
    *("grammar_triggers", "guided_decoding_backend"),
    *("media_io_kwargs", "mm_processor_kwargs"),
}

# Zero, false or an empty value turns each of these off.
_OFF_WHEN_EMPTY = {
    *("mirostat", "mirostat_mode", "dry_multiplier", "xtc_probability", "dynatemp_range", "top_a"),
    *("use_beam_search", "bad_words", "logits_processors", "lora", "n_indent"),
    *("grammar_lazy", "guided_whitespace_pattern", "background", "mcp_servers"),
    *("tools", "functions", "documents", "suffix", "chat_template", "response_fields"),
    *("echo", "top_logprobs", "n_probs", "post_sampling_probs", "include_stop_str_in_output"),
    *("return_tokens", "return_token_ids", "return_tokens_as_token_ids", "return_prompt_text"),
    *("with_pieces", "return_token_strs", "extra_body", "vllm_xargs", "kv_transfer_params"),
}


def _one_of(*values: object) -> Callable[[Any], bool]:
    return lambda value: value in values


def _at_most(limit: float) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, int | float) and value <= limit


_OFF_WHEN: Mapping[str, Callable[[Any], bool]] = {
    "typical_p": _one_of(1),
    "typ_p": _one_of(1),
    "tfs_z": _one_of(1),
    "top_n_sigma": _at_most(0),
    "adaptive_target": _one_of(-1),
    "min_keep": _at_most(1),
    "t_max_predict_ms": _at_most(0),
    "skip_special_tokens": _one_of(True),
    "include_reasoning": _one_of(True),
    "reasoning_effort": _one_of("none"),  # of a plain completion, which has no template
    "reasoning_format": _one_of("auto", "deepseek"),
    "tool_choice": _one_of("none", "auto"),
    "function_call": _one_of("none", "auto"),
    "modalities": _one_of(["text"]),
    "verbosity": _one_of("medium"),
}


def refuse_the_rest(rest: Json) -> None:
    """Refuse each field that no model describes, unless it is known to ask for nothing."""
    unused = set(_IGNORED)
    if rest.get("tool_choice") == "none":
        unused.add("tools")
    if rest.get("function_call") == "none":
        unused.add("functions")
    for name, value in rest.items():
        turned_off = (name in _OFF_WHEN_EMPTY and not value) or (name in _OFF_WHEN and _OFF_WHEN[name](value))
        if name not in unused and not turned_off:
            message = f"the field {name!r:.60} is not supported here with that value: leave it out"
            raise ApiError(message, param=name[:60], code="unsupported_parameter")


def without_idle_sampling(rest: Json, params: SamplingParams, samples: int, context: int) -> Json:
    """Leave out the fields that ask for nothing given the request's other sampling values."""
    penalized = params.penalizes
    window = rest.get("repeat_last_n")
    idle = {
        "best_of": rest.get("best_of") in (1, samples),
        "do_sample": rest.get("do_sample") is True or params.temperature == 0,
        "grammar_lazy": not params.constraint,
        "guided_whitespace_pattern": not params.constraint,
        "penalize_nl": rest.get("penalize_nl") is True or not penalized,
        "repeat_last_n": not penalized or window == -1 or (isinstance(window, int) and window >= context),
        "samplers": _keeps_the_order(rest.get("samplers"), params),
    }
    return {name: value for name, value in rest.items() if not idle.get(name)}


def _keeps_the_order(samplers: object, params: SamplingParams) -> bool:
    """Tell whether llama.cpp's list of samplers has those that are on, in the order that they run here."""
    on = {
        "penalties": params.penalizes,
        "top_k": params.top_k > 0,
        "top_p": params.top_p < 1,
        "min_p": params.min_p > 0,
        "temperature": params.temperature != 1,
    }
    order = [name for name, is_on in on.items() if is_on]
    return isinstance(samplers, list) and [name for name in samplers if name in order] == order
