"""A backend's model beside the reference's, given the same steps and the same transactions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...backends.checkpoint import Checkpoint
from ...backends.contract import Backend, Model, ModelPlan, Outputs
from ...backends.registry import load_models
from ...refimpl.arithmetic import Floats, Halves
from ...refimpl.errors import Error
from ...refimpl.kv import KVCache, Row
from ...refimpl.operations import REFERENCE
from .judge import Judge, reference_work
from .models import compare_outputs, config_values, stored_checkpoint
from .script import Pair, Script, recorded


class Declined(Error):
    """The backend's loader refuses the model."""


def model_setup(
    checkpoint: Checkpoint, clause: str, context: int, sequences: int, threads: int
) -> dict[str, Any]:
    """All that a `ModelPair` needs, as values that a file can hold."""
    weights = {name: tensor.read(0, tensor.shape[0]) for name, tensor in checkpoint.tensors.items()}
    plan = {"context": context, "sequences": sequences, "threads": threads}
    return {"clause": clause, "config": config_values(checkpoint.config), **plan, **weights}


class ModelPair(Pair):
    def __init__(self, backend: Backend, setup: Mapping[str, Any], judge: Judge) -> None:
        super().__init__(Script("model", setup), judge)
        checkpoint = stored_checkpoint(setup)
        self.config = checkpoint.config
        self.clause: str = setup["clause"]
        taps = tuple(sorted({0, self.config.layers // 2, self.config.layers - 1}))
        plan = ModelPlan(checkpoint, setup["context"], setup["sequences"], taps=taps)
        [self.reference] = load_models(Backend("numpy"), [plan])
        try:
            [self._model] = load_models(backend, [plan], setup["threads"])
        except Error as reason:
            raise Declined(f"BACKEND-4: the loader refused the model: {reason}") from reason
        self._hidden: Floats | None = None

    @recorded
    def step(self, rows: Sequence[Sequence[Any]]) -> Outputs:
        """Returns the backend's outputs."""
        with reference_work(*REFERENCE.values()) as theirs:
            expected = self.reference.step([Row(*row) for row in rows])
        with reference_work(*REFERENCE.values()) as ours:
            got = self._model.step([Row(*row) for row in rows])
        is_of_the_cache = self.clause.startswith("KV-")
        self.judge.count(
            handed_back=type(self._model.cache) is KVCache if is_of_the_cache else ours >= theirs
        )
        compare_outputs(got, expected, f"{self.clause}: call {len(self.script.calls)}", self.judge)
        self._compare_lengths()
        self._hidden = expected.hidden[-1]
        return got

    @recorded
    def step_is_refused(self, rows: Sequence[Sequence[Any]]) -> None:
        self._assert_refused("KV-2", lambda model: model.step([Row(*row) for row in rows]))

    @recorded
    def head(self) -> None:
        """The head of the last step's hidden states."""
        assert self._hidden is not None
        got = self._model.head(self._hidden.copy())
        compare_outputs(got, self.reference.head(self._hidden), "BACKEND-5: head", self.judge)

    @recorded
    def embed(self, tokens: Sequence[int]) -> None:
        self.judge.compare(self._model.embed(tokens), self.reference.embed(tokens), "BACKEND-5: embed")

    @recorded
    def commit(self, sequence: int, path: Sequence[int]) -> None:
        self._on_both(lambda model: model.cache.commit(sequence, list(path)))

    @recorded
    def commit_is_refused(self, sequence: int, path: Sequence[int]) -> None:
        self._assert_refused("KV-3", lambda model: model.cache.commit(sequence, list(path)))

    @recorded
    def rollback(self, sequence: int) -> None:
        self._on_both(lambda model: model.cache.rollback(sequence))

    @recorded
    def truncate(self, sequence: int, length: int) -> None:
        self._on_both(lambda model: model.cache.truncate(sequence, length))

    @recorded
    def restore(self, sequence: int, snapshot: Halves) -> None:
        """The caller's array is overwritten afterwards, so a cache that kept it goes wrong."""
        self.reference.cache.restore(sequence, snapshot)
        lent = snapshot.copy()
        self._model.cache.restore(sequence, lent)
        if lent.tobytes() != snapshot.tobytes():
            raise AssertionError("KV-7: a restore changed its snapshot")
        lent.fill(1)
        self._compare_lengths()

    @recorded
    def snapshot(self, sequence: int) -> Halves:
        """The backend's array is overwritten afterwards, so a cache that gave out its own goes wrong."""
        expected = self.reference.cache.snapshot(sequence)
        got = self._model.cache.snapshot(sequence)
        self.judge.compare(got, expected, "KV-7: snapshot")
        if got.flags.writeable:
            got.fill(1)
        return expected

    def _on_both(self, action: Callable[[Model], object]) -> None:
        action(self.reference)
        action(self._model)
        self._compare_lengths()

    def _assert_refused(self, clause: str, action: Callable[[Model], object]) -> None:
        for model in self.reference, self._model:
            try:
                action(model)
            except Error:
                continue
            raise AssertionError(f"{clause}: call {len(self.script.calls)} must raise a tritspec.Error")
        self._compare_lengths()

    def _compare_lengths(self) -> None:
        for sequence in range(self.reference.plan.sequences):
            got, expected = (
                (model.cache.length(sequence), model.cache.used(sequence))
                for model in (self._model, self.reference)
            )
            if got != expected:
                raise AssertionError(
                    f"KV-3: the (committed, used) slots of sequence {sequence} are {got}, not {expected}"
                )
