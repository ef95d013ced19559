"""The models whose layers are not Llama's. Each file holds one: its config, its step and its weights."""

from ..decoder import DecoderConfig
from .gemma3 import GEMMA3, Gemma3Config
from .gpt2 import GPT2, Gpt2Config

CONFIGS: dict[str, type[DecoderConfig]] = {GPT2.name: Gpt2Config, GEMMA3.name: Gemma3Config}
