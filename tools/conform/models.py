"""Whole tiny models: stored weights, a few steps, and the outputs that the reference gave."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...backends.checkpoint import Checkpoint, StoredTensor
from ...backends.contract import Backend, Model, ModelPlan, Outputs
from ...backends.registry import load_models
from ...refimpl.arithmetic import Halves
from ...refimpl.decoder import DecoderConfig, weight_shapes
from ...refimpl.kv import Row
from ...refimpl.weights import LowBit, Matrix, embed
from .check import assert_same_bits
from .vector_file import read_values
from .vectors import FOLDER

SEQUENCES = 2


class Step(NamedTuple):
    rows: list[Row]
    paths: list[list[int]]  # what each sequence then commits; an empty path is a rollback


@dataclass(frozen=True)
class TinyModel:
    checkpoint: Checkpoint
    steps: list[Step]
    expected: list[Outputs]  # of each step
    snapshot: Halves  # of sequence 0, after the last step

    @property
    def plan(self) -> ModelPlan:
        return tiny_plan(self.checkpoint)


def tiny_model_names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("models/*.safetensors"))


def tiny_model_clause(name: str) -> str:
    return "ENCODER-1" if name == "roberta" else "DECODER-1"


def tiny_model(name: str) -> TinyModel:
    values = read_values(FOLDER / "models" / f"{name}.safetensors")
    fields: dict[str, Any] = {
        key: tuple(v) if isinstance(v, list) else v for key, v in values["config"].items()
    }
    steps = [Step([Row(*row) for row in rows], paths) for rows, paths in values["steps"]]
    expected = [
        Outputs(values[f"step.{i}.logits"], values[f"step.{i}.top"], (values[f"step.{i}.hidden"],))
        for i in range(len(steps))
    ]
    return TinyModel(checkpoint_of(DecoderConfig(**fields), values), steps, expected, values["snapshot"])


def checkpoint_of(config: DecoderConfig, weights: Mapping[str, Matrix]) -> Checkpoint:
    def stored(weight: Matrix) -> StoredTensor:
        format = weight.layout if isinstance(weight, LowBit) else weight.dtype
        whole = isinstance(weight, LowBit) and weight.layout.kind == "complex"
        return StoredTensor(weight.shape, format, lambda start, stop: weight[start:stop], whole)

    return Checkpoint(config, {name: stored(weights[name]) for name in weight_shapes(config)})


def tiny_plan(checkpoint: Checkpoint) -> ModelPlan:
    config = checkpoint.config
    return ModelPlan(checkpoint, config.context, SEQUENCES, taps=(config.layers - 1,))


def run_steps(model: Model, steps: Sequence[Step]) -> Iterator[Outputs]:
    """Each step's outputs, which last until the next are asked for."""
    for rows, paths in steps:
        yield model.step(rows)
        for sequence, path in enumerate(paths):
            model.cache.commit(sequence, path)


def check_model(backend: Backend, tiny: TinyModel, threads: int = 2) -> None:
    """Raise an AssertionError at the first output that is not the stored one."""
    [model] = load_models(backend, [tiny.plan], threads)
    for index, (got, expected) in enumerate(zip(run_steps(model, tiny.steps), tiny.expected, strict=True)):
        where = f"{'ENCODER-1' if model.config.encoder else 'DECODER-1'}: step {index}"
        assert_same_bits(got.hidden[0], expected.hidden[0], f"{where}, hidden")
        assert_same_bits(got.logits, expected.logits, f"{where}, logits")
        assert_same_bits(got.top, expected.top, f"{where}, top")

    last, rows = tiny.expected[-1], tiny.steps[-1].rows  # all of which want logits
    assert_same_bits(model.head(last.hidden[0]).logits, last.logits, "BACKEND-5: head")
    table, tokens = tiny.checkpoint.tensors["embedding"], [row.token for row in rows]
    embedded = embed(table.read(0, table.shape[0]), np.array(tokens, np.int32))
    assert_same_bits(model.embed(tokens), embedded, "BACKEND-5: embed")

    assert_same_bits(model.cache.snapshot(0), tiny.snapshot, "KV-7: snapshot")
    model.cache.restore(1, tiny.snapshot[:, :, :-1])  # sequence 0 as it was before the last step
    again = model.step([rows[0]._replace(sequence=1)])
    assert_same_bits(again.logits, last.logits[:1], "KV-7: a step after a restore")
