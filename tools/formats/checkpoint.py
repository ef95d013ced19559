"""Match a file's tensors to the weights that the decoder names."""

from collections.abc import Mapping
from dataclasses import astuple, replace
from functools import cache, partial
from pathlib import Path

from ...backends.checkpoint import (
    Checkpoint,
    IdentifiedRead,
    Progress,
    StoredTensor,
    digest,
    format_key,
    no_progress,
)
from ...refimpl.decoder import DecoderConfig, weight_shapes
from ...refimpl.errors import Error
from ...refimpl.operations import REFERENCE, Kernels
from .config import ATTENTION, MAX_VOCABULARY, MLP, Quantization
from .containers.inventory import Inventory
from .containers.tensors import FileTensor, content_digest
from .conversion import converted

# Our name for each weight, then its names in the first two of these. LLaDA's safetensors have their own.
SAFETENSORS, GGUF, LLADA = range(3)
NAMES = {
    "embedding": ("model.embed_tokens", "token_embd"),
    "attention_norm": ("model.layers.{}.input_layernorm", "blk.{}.attn_norm"),
    "query": ("model.layers.{}.self_attn.q_proj", "blk.{}.attn_q"),
    "key": ("model.layers.{}.self_attn.k_proj", "blk.{}.attn_k"),
    "value": ("model.layers.{}.self_attn.v_proj", "blk.{}.attn_v"),
    "query_norm": ("model.layers.{}.self_attn.q_norm", "blk.{}.attn_q_norm"),
    "key_norm": ("model.layers.{}.self_attn.k_norm", "blk.{}.attn_k_norm"),
    "attention_sub_norm": ("model.layers.{}.self_attn.attn_sub_norm", "blk.{}.attn_sub_norm"),
    "output": ("model.layers.{}.self_attn.o_proj", "blk.{}.attn_output"),
    "mlp_norm": ("model.layers.{}.post_attention_layernorm", "blk.{}.ffn_norm"),
    "gate": ("model.layers.{}.mlp.gate_proj", "blk.{}.ffn_gate"),
    "up": ("model.layers.{}.mlp.up_proj", "blk.{}.ffn_up"),
    "mlp_sub_norm": ("model.layers.{}.mlp.ffn_sub_norm", "blk.{}.ffn_sub_norm"),
    "down": ("model.layers.{}.mlp.down_proj", "blk.{}.ffn_down"),
    "output_norm": ("model.norm", "output_norm"),
    "head": ("lm_head", "output"),
}
LLADA_NAMES = {
    "embedding": "wte",
    "attention_norm": "blocks.{}.attn_norm",
    "query": "blocks.{}.q_proj",
    "key": "blocks.{}.k_proj",
    "value": "blocks.{}.v_proj",
    "output": "blocks.{}.attn_out",
    "mlp_norm": "blocks.{}.ff_norm",
    "gate": "blocks.{}.ff_proj",
    "up": "blocks.{}.up_proj",
    "down": "blocks.{}.ff_out",
    "output_norm": "ln_f",
    "head": "ff_out",
}


def checkpoint_from_safetensors(
    folder: Path,
    config: DecoderConfig,
    tensors: list[FileTensor],
    quant: str | None,
    quantization: Quantization | None = None,
    naming: int = SAFETENSORS,
    *,
    progress: Progress = no_progress,
    kernels: Kernels = REFERENCE,
) -> Checkpoint:
    """Match the tensors as transformers does. Dense matrices become q8_0, unless `quant` says otherwise."""
    if quantization and quant == "fairy2i":
        raise Error(f"{folder} is quantised already: leave out --quant, or give Fairy2i's master weights")
    files = Inventory(folder, tensors, kernels)
    config, table = match_tables(files, config, file_name("embedding", naming), file_name("head", naming))
    # transformers fills a missing bias with zeros, which conversions from Qwen2 to Llama rely on.
    stored = stored_biases(files, config.layers, naming)
    config = replace(config, biases=tuple(role for role in config.biases if role in stored))

    plain: dict[str, FileTensor] = {}
    packed: dict[str, StoredTensor] = {}
    for name, shape in weight_shapes(config).items():
        stored_name = table if name == "embedding" else file_name(name, naming)
        if quantization and is_projection(name):
            packed[name] = quantization.matrix(files, stored_name, shape)
        elif quantization and name.endswith("_bias"):
            packed[name] = quantization.bias(files, stored_name, shape)
        else:
            plain[name] = files.take(stored_name, shape)
    files.refuse_leftovers()
    weights = packed | converted(plain, quant, "q8_0", progress)
    return identified(config, weights, tensors, progress, astuple(quantization) if quantization else ())


def match_tables(
    files: Inventory, config: DecoderConfig, embedding: str, head: str
) -> tuple[DecoderConfig, str]:
    """Correct a configuration by the embedding and the head that are stored, and name the embedding's tensor.

    As in transformers, two stored tables outrank `tie_word_embeddings`, and a tied table may have either
    name. The vocabulary is the table's rows, since resizing it often leaves config.json behind.
    """
    if not files.find(head):
        if files.find(embedding) and not config.tied_head:
            raise Error(
                f"{files.path} lacks the tensor {head!r}: save the model with its head,"
                " or tie the embeddings in config.json if they are the head"
            )
    elif files.find(embedding):
        config = replace(config, tied_head=False)
    elif config.tied_head:
        embedding = head
    shape = files.take(embedding).shape
    if len(shape) == 2 and 0 < shape[0] <= MAX_VOCABULARY:
        config = replace(config, vocabulary=shape[0])
    return config, embedding


def stored_biases(files: Inventory, layers: int, container: int) -> tuple[str, ...]:
    """List the projections that have a bias in any layer."""

    def has_bias(role: str) -> bool:
        return any(files.find(file_name(f"{layer}.{role}_bias", container)) for layer in range(layers))

    return tuple(filter(has_bias, ATTENTION + MLP))


def identified(
    config: DecoderConfig,
    weights: Mapping[str, StoredTensor],
    tensors: list[FileTensor],
    progress: Progress,
    settings: tuple[object, ...] = (),
) -> Checkpoint:
    """Make a checkpoint whose weights know which files they come from, so that backends may cache them.

    `settings` holds whatever decides how the files are decoded, besides each weight's name and format.
    """

    @cache
    def source() -> str:
        return digest(content_digest(tensors, progress), settings)

    def rows_digest(name: str) -> str:
        return f"{source()} {name} {weights[name].shape} {format_key(weights[name].format)}"

    def with_identity(name: str) -> StoredTensor:
        return replace(weights[name], read=IdentifiedRead(weights[name].read, partial(rows_digest, name)))

    return Checkpoint(config, {name: with_identity(name) for name in weight_shapes(config)})


def file_name(name: str, container: int) -> str:
    layer, _, role = name.rpartition(".")
    owner = role.removesuffix("_bias").removesuffix("_input_norm")
    suffix = {"": "weight", "_bias": "bias", "_input_norm": "rms_norm.weight"}[role.removeprefix(owner)]
    stem = f"model.transformer.{LLADA_NAMES[owner]}" if container == LLADA else NAMES[owner][container]
    return f"{stem.format(layer)}.{suffix}"


def is_projection(name: str) -> bool:
    return name.rpartition(".")[2] in ATTENTION + MLP
