"""Write spec/vectors/ afresh: python -m tritspec.tools.conform.make_vectors"""

import zlib
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator

from ...backends.checkpoint import Format
from ...backends.contract import Backend
from ...backends.registry import load_models
from ...refimpl.arithmetic import Floats
from ...refimpl.decoder import DecoderConfig, weight_shapes
from ...refimpl.kv import Row, chain
from ...refimpl.rope import rope_frequencies, rope_table
from ...refimpl.weights import Layout, Matrix, complex_layout, ternary_layout
from .contracts import CONTRACTS, Contract
from .models import Step, checkpoint_of, run_steps, tiny_plan
from .samples import normal, random_matrix, sample_arguments
from .strategies import FINITE_EDGES, FORMATS
from .vector_file import write_values
from .vectors import FOLDER, Vector, reference_vector, write_vector

_LLAMA = DecoderConfig(
    vocabulary=50,
    width=32,
    layers=2,
    heads=4,
    kv_heads=2,
    head_dim=8,
    mlp_width=72,
    context=32,
    norm_epsilon=1e-5,
    rope_frequencies=tuple(rope_frequencies(8, 1e4).tolist()),
)
# name -> (sizes, the format of the layers' matrices, the format of the embedding and the head)
MODELS: dict[str, tuple[DecoderConfig, Format, Format]] = {
    "llama": (replace(_LLAMA, tied_head=True), FORMATS["q4_0"], FORMATS["q8_0"]),
    "qwen2": (replace(_LLAMA, biases=("query", "key", "value")), FORMATS["q8_0"], FORMATS["q5_1"]),
    "qwen3": (replace(_LLAMA, head_norms=True, kv_heads=1), FORMATS["bf16"], FORMATS["f16"]),
    "bitnet": (
        replace(_LLAMA, squared_relu=True, sub_norms=True),
        ternary_layout(96, scale_type="float32"),
        FORMATS["f16"],
    ),
    "complex": (replace(_LLAMA, rotated=True), complex_layout(32, stages=1, inputs="float"), FORMATS["q8_0"]),
    "roberta": (
        replace(_LLAMA, kv_heads=4, rope_frequencies=(), tied_head=True, bidirectional=True, encoder=True),
        FORMATS["q8_0"],
        FORMATS["q8_0"],
    ),
}
STEPS = [
    # A prompt that wants no logits.
    Step(chain(range(1, 16), logits=0), [list(range(15)), []]),
    # A tree, of which a later branch is kept, and another sequence's prompt.
    Step(
        [
            *(Row(20 + i, 0, parent, True) for i, parent in enumerate([-1, 0, 0, 1, 2, 4])),
            *chain([49, 0, 7], 1),
        ],
        [[0, 2, 4], [0, 1, 2]],
    ),
    # A draft that is rolled back, and a window whose rows see each other.
    Step(
        [*chain([30, 31], logits=2), *(row._replace(visible=5) for row in chain([8, 9], 1, 2))], [[], [0, 1]]
    ),
    # Two committed positions are rewritten, and see each other.
    Step([Row(12, 1, visible=5, rewrites=3), Row(13, 1, logits=True, visible=5, rewrites=0)], [[], []]),
    # One token for each sequence.
    Step([Row(40, 0, logits=True), Row(41, 1, logits=True)], [[0], [0]]),
]


def write_all(folder: Path = FOLDER) -> None:
    for name in "kernels", "models":
        (folder / name).mkdir(exist_ok=True)
        for stale in (folder / name).glob("*.safetensors"):
            stale.unlink()
    for contract in CONTRACTS:
        write_vector(folder / "kernels" / f"{contract.name}.safetensors", _kernel_vector(contract))
    for name, recipe in MODELS.items():
        write_values(folder / "models" / f"{name}.safetensors", _model_values(*recipe, _generator(name)))


def _generator(name: str) -> Generator:
    """One for each file, so that a new contract changes no other vector."""
    return np.random.default_rng(zlib.crc32(name.encode()))


def _kernel_vector(contract: Contract) -> Vector:
    """Sizes that leave a tail after any power of two, and two groups or more where that stays small."""
    rng, format = _generator(contract.name), FORMATS.get(contract.variant)
    columns = 21 if contract.kernel == "attention" else 70
    if isinstance(format, Layout):
        columns = 2 * format.group if format.sub_group else format.parts * (format.group + 38)
    if contract.kernel == "sample":  # flatter logits, so that a kernel which is always greedy fails
        logits, *settings = sample_arguments(contract, 1, columns, 1, rng)
        return reference_vector(contract, (logits / 4, *settings))
    if contract.kernel == "embed":
        return reference_vector(contract, sample_arguments(contract, 2, columns, 3, rng))
    x, *rest = sample_arguments(contract, 5, columns, 18 if columns < 500 else 3, rng)
    return reference_vector(contract, (_harden(x, rng), *rest))


def _harden(x: Floats, rng: Generator) -> Floats:
    """Row 0 stays plain. The others get rounding ties, subnormals, extreme values and an infinity."""
    x[1] = np.clip(np.rint(x[1] * 200), -254, 254) / 2
    x[2] *= np.float32(1e-39)
    x[3, ::3] = np.copysign(rng.choice(FINITE_EDGES, len(x[3, ::3])), x[3, ::3])
    x[4, -1] = np.inf
    return x


def _model_values(config: DecoderConfig, body: Format, ends: Format, rng: Generator) -> dict[str, Any]:
    def weight(name: str, shape: tuple[int, ...]) -> Matrix:
        if len(shape) == 1:
            return normal(rng, *shape) / np.float32(4) + np.float32(name.endswith("norm"))
        return random_matrix(ends if name in ("embedding", "head") else body, shape[0], shape[1], rng)

    weights = {name: weight(name, shape) for name, shape in weight_shapes(config).items()}
    table = rope_table(config.rope_frequencies, range(config.context))
    values: dict[str, Any] = {"config": asdict(config), "steps": STEPS, "rope_table": table, **weights}
    [model] = load_models(Backend("numpy"), [tiny_plan(checkpoint_of(config, weights))])
    for i, (logits, top, (hidden,)) in enumerate(run_steps(model, STEPS)):
        values |= {f"step.{i}.logits": logits, f"step.{i}.top": top, f"step.{i}.hidden": hidden}
    return values | {"snapshot": model.cache.snapshot(0)}


if __name__ == "__main__":
    write_all()
