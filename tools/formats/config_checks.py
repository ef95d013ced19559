"""Refuse by name the keys that ask for arithmetic which the decoder does not do."""

import math
import re

from .settings import Settings

OTHER_HEADS = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")
AUTO_CLASSES = ("AutoConfig", "AutoModel", "AutoModelForCausalLM", "AutoModelForMaskedLM")
FULL_ATTENTION = ("full_attention", "attention")  # a layer type, and its older name

# GGUF keys that belong to other architectures, with the values at which they do nothing.
IDLE_GGUF_VALUES = {
    "expert_count": (0,),
    "nextn_predict_layers": (0,),
    "embedding_scale": (0, 1),
    "residual_scale": (0, 1),
    "logit_scale": (0, 1),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "rope.scaling.attn_factor": (1,),
}


def refuse_custom_code(settings: Settings, family: str) -> None:
    """Allow an `auto_map` only where it names the family's own classes, as BitNet's and LLaDA's do."""
    auto_map = settings.get("auto_map", {})
    if not isinstance(auto_map, dict):
        raise settings.invalid("auto_map", auto_map, "an object")
    # A fine-tune's entries may start with the repository of its base: "owner/repo--module.Class".
    own = rf"(.*--)?(configuration|modeling)_{family}\.{family}(Config|Model|ModelLM|ForCausalLM|ForMaskedLM)"
    for name in AUTO_CLASSES:
        target = auto_map.get(name)
        if target is not None and not re.fullmatch(own, str(target), re.IGNORECASE):
            remedy = f"a model's own code is never run, so remove the key if it is a plain {family} model"
            raise settings.unsupported("auto_map", target, remedy)


def refuse_other_json_models(settings: Settings) -> None:
    settings.forbid("per_layer_config", "configuration_files", "compression_config")
    if settings.get("quantization"):  # MLX's
        raise settings.unsupported("quantization", settings.get("quantization"), "use the dense model")
    for key in "num_experts", "num_local_experts":
        if settings.get(key, 0) not in (0, 1):
            raise settings.unsupported(key, settings.get(key), "use a model without experts")


def require_causal_lm(settings: Settings) -> None:
    heads = settings.get("architectures")
    if isinstance(heads, list) and heads and all(str(head).endswith(OTHER_HEADS) for head in heads):
        raise settings.unsupported("architectures", heads, "use a model that predicts tokens")
    for key, causal in ("is_causal", True), ("use_bidirectional_attention", False):
        if settings.get(key, causal) != causal:
            raise settings.unsupported(
                key, settings.get(key), "use a model that attends only to earlier tokens"
            )


def refuse_json_window(settings: Settings, family: str, layers: int, context: int) -> None:
    kinds = settings.get("layer_types", [])
    if not isinstance(kinds, list) or any(
        kind not in (*FULL_ATTENTION, "sliding_attention") for kind in kinds
    ):
        raise settings.unsupported("layer_types", kinds, "use a model whose layers all have full attention")
    if family == "llama":
        _refuse_window(settings, "sliding_window", context, None)
    elif settings.get("use_sliding_window"):  # Qwen lists a window that is usually switched off
        first_sliding = settings.get("max_window_layers", 28)
        none_slide = isinstance(first_sliding, int) and first_sliding >= layers
        if "sliding_attention" in kinds or not (kinds or none_slide):
            _refuse_window(settings, "sliding_window", context, 4096)


def refuse_other_gguf_models(settings: Settings, family: str, head_dim: int, context: int) -> None:
    for key, value in settings.values.items():
        if key.startswith("prism.hadamard."):
            raise settings.unsupported(key, value, "use a file that needs no such Hadamard transform")
    for name, idle in IDLE_GGUF_VALUES.items():
        key = f"{family}.{name}"
        if settings.get(key, idle[0]) not in idle:
            raise settings.unsupported(key, settings.get(key), "use a model without it")
    for name in "attention.value_length", "rope.dimension_count":
        settings.choice(f"{family}.{name}", (head_dim,), head_dim)
    key = f"{family}.attention.scale"
    if settings.get(key) and not math.isclose(settings.number(key), head_dim**-0.5, rel_tol=1e-6):
        raise settings.unsupported(key, settings.get(key), "use a model without it")
    _refuse_window(settings, f"{family}.attention.sliding_window", context, None)


def _refuse_window(settings: Settings, key: str, context: int, default: int | None) -> None:
    window = settings.values.get(key, default)  # here, null is not the default but "no window"
    if window and not (isinstance(window, int | float) and window >= context):
        raise settings.unsupported(key, window, "use a model that attends to its whole context")
