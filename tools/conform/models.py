"""Whole tiny models: stored weights, a few steps, and the outputs that the reference gave."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from ...backends.checkpoint import Checkpoint, StoredTensor
from ...backends.contract import TOP_K, Backend, Model, ModelPlan, Outputs
from ...backends.features import missing_features
from ...backends.registry import load_models
from ...refimpl.arithmetic import Halves
from ...refimpl.decoder import DecoderConfig, weight_shapes
from ...refimpl.kv import Row
from ...refimpl.models import config_class
from ...refimpl.operations import REFERENCE
from ...refimpl.sampling import top_k
from ...refimpl.weights import LowBit, Matrix
from .judge import Judge, reference_work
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


def tiny_model(name: str) -> TinyModel:
    values = read_values(FOLDER / "models" / f"{name}.safetensors")
    steps = [Step([Row(*row) for row in rows], paths) for rows, paths in values["steps"]]
    expected = [
        Outputs(values[f"step.{i}.logits"], values[f"step.{i}.top"], (values[f"step.{i}.hidden"],))
        for i in range(len(steps))
    ]
    return TinyModel(stored_checkpoint(values), steps, expected, values["snapshot"])


def stored_checkpoint(values: Mapping[str, Any]) -> Checkpoint:
    """The model in a file's values. A field of the config that the file lacks takes its default."""
    fields: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in values["config"].items()
    }
    kind = config_class(fields.pop("architecture", "llama"))
    return checkpoint_of(kind(**fields), values)


def config_values(config: DecoderConfig) -> dict[str, Any]:
    """Spell a config as a file holds it."""
    return {"architecture": config.architecture.name, **asdict(config)}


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


def compare_outputs(got: object, expected: Outputs, where: str, judge: Judge) -> None:
    if not isinstance(got, Outputs):
        raise AssertionError(f"{where}: got {type(got).__name__}, not Outputs (BACKEND-5)")
    if len(got.hidden) != len(expected.hidden):
        raise AssertionError(f"{where}: got {len(got.hidden)} hidden states, not {len(expected.hidden)}")
    for ours, theirs in zip(got.hidden, expected.hidden, strict=True):
        judge.compare(ours, theirs, f"{where}, hidden")
    judge.compare(got.logits, expected.logits, f"{where}, logits")
    exact = judge.ulps is None
    judge.compare(got.top, expected.top if exact else top_k(got.logits, TOP_K), f"{where}, top")


def check_model(backend: Backend, tiny: TinyModel, threads: int = 2, judge: Judge | None = None) -> None:
    """Raise an AssertionError at the first output that is not the stored one."""
    judge = judge or Judge()
    if missing_features(backend, tiny.checkpoint):
        return
    [model] = load_models(backend, [tiny.plan], threads)
    clause = tiny.checkpoint.config.architecture.clause
    with reference_work(*REFERENCE.values()) as ours:
        for index, got in enumerate(run_steps(model, tiny.steps)):
            compare_outputs(got, tiny.expected[index], f"{clause}: step {index}", judge)
    [reference] = load_models(Backend("numpy"), [tiny.plan])
    with reference_work(*REFERENCE.values()) as theirs:
        list(run_steps(reference, tiny.steps))
    judge.count(handed_back=ours >= theirs)

    last, rows = tiny.expected[-1], tiny.steps[-1].rows  # all of which want logits
    judge.compare(model.head(last.hidden[0]).logits, last.logits, "BACKEND-5: head")
    tokens = [row.token for row in rows]
    judge.compare(model.embed(tokens), reference.embed(tokens), "BACKEND-5: embed")

    judge.compare(model.cache.snapshot(0), tiny.snapshot, "KV-7: snapshot")
    model.cache.restore(1, tiny.snapshot[:, :, :-1])  # sequence 0 as it was before the last step
    again = model.step([rows[0]._replace(sequence=1)])
    judge.compare(again.logits, last.logits[:1], "KV-7: a step after a restore")
