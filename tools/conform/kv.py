"""A state machine that holds a backend's KV cache to the reference's, through a whole model's logits."""

from collections.abc import Sequence

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from ...backends.checkpoint import Checkpoint
from ...backends.contract import Backend, Model, ModelPlan
from ...backends.registry import get_backend, load_models
from ...refimpl.kv import COMMITTED, Row, chain
from .check import Watch, assert_same_bits, check_machine, unwatched

SEQUENCES, CONTEXT = 2, 200
_sequences = st.integers(0, SEQUENCES - 1)


class _Transactions(RuleBasedStateMachine):
    def __init__(self, model: Model, reference: Model) -> None:
        super().__init__()
        self.models = model, reference
        self.tokens = st.integers(0, model.config.vocabulary - 1)
        self.parents: list[list[int]] = [[] for _ in range(SEQUENCES)]  # of the pending rows
        for sequence in range(SEQUENCES):
            self._truncate(sequence, 0)

    def _room(self, sequence: int) -> int:
        return CONTEXT - self.models[1].cache.used(sequence)

    def _step(self, rows: Sequence[Row]) -> None:
        if rows:
            got, expected = (model.step(rows) for model in self.models)
            assert_same_bits(got.logits, expected.logits, "KV-2")

    def _commit(self, sequence: int, path: Sequence[int]) -> None:
        for model in self.models:
            model.cache.commit(sequence, path)
        self.parents[sequence] = []

    def _truncate(self, sequence: int, length: int) -> None:
        for model in self.models:
            model.cache.truncate(sequence, length)
        self.parents[sequence] = []

    @rule(data=st.data(), owners=st.lists(_sequences, min_size=1, max_size=8))
    def write_trees(self, data: st.DataObject, owners: list[int]) -> None:
        rows: list[Row] = []
        for sequence in owners:
            if sum(row.sequence == sequence for row in rows) < self._room(sequence):
                parent = data.draw(st.integers(COMMITTED, len(self.parents[sequence]) - 1))
                self.parents[sequence].append(parent)
                rows.append(Row(data.draw(self.tokens), sequence, parent, logits=True))
        self._step(rows)

    @rule(sequence=_sequences, length=st.sampled_from([1, 14, 61]))
    def read_a_prompt(self, sequence: int, length: int) -> None:
        """These lengths leave the next tree astride a boundary of 16 or 64 slots."""
        self._commit(sequence, [])
        tokens = [i % self.models[0].config.vocabulary for i in range(min(length, self._room(sequence)))]
        self._step(chain(tokens, sequence))
        self._commit(sequence, range(len(tokens)))

    @rule(data=st.data(), sequence=_sequences)
    def commit(self, data: st.DataObject, sequence: int) -> None:
        parents, path = self.parents[sequence], []
        row = len(parents) - 1 - data.draw(st.integers(0, len(parents)))
        while row != COMMITTED:
            path.append(row)
            row = parents[row]
        self._commit(sequence, path[::-1])
        self._probe(sequence)

    @rule(sequence=_sequences)
    def roll_back(self, sequence: int) -> None:
        for model in self.models:
            model.cache.rollback(sequence)
        self.parents[sequence] = []
        self._probe(sequence)

    @rule(data=st.data(), sequence=_sequences)
    def truncate(self, data: st.DataObject, sequence: int) -> None:
        self._truncate(sequence, data.draw(st.integers(0, self.models[1].cache.length(sequence))))
        self._probe(sequence)

    @rule(data=st.data(), sequence=_sequences)
    def rewrite(self, data: st.DataObject, sequence: int) -> None:
        if length := self.models[1].cache.length(sequence):
            positions = data.draw(st.lists(st.integers(0, length - 1), min_size=1, max_size=4, unique=True))
            rows = [Row(data.draw(self.tokens), sequence, logits=True, visible=length) for _ in positions]
            self._step([row._replace(rewrites=p) for row, p in zip(rows, positions, strict=True)])

    @rule(source=_sequences, sequence=_sequences)
    def restore(self, source: int, sequence: int) -> None:
        if self.models[1].cache.length(source):
            got, expected = (model.cache.snapshot(source) for model in self.models)
            assert_same_bits(got, expected, "KV-7")
            for model in self.models:
                model.cache.restore(sequence, expected)
            self.parents[sequence] = []
            self._probe(sequence)

    def _probe(self, sequence: int) -> None:
        """One more row sees every committed slot, so it shows whether they hold what they should."""
        if self._room(sequence):
            self.parents[sequence].append(COMMITTED)
            self._step([Row(0, sequence, logits=True)])

    @invariant()
    def lengths_agree(self) -> None:
        got, expected = (
            [(m.cache.length(s), m.cache.used(s)) for s in range(SEQUENCES)] for m in self.models
        )
        if got != expected:
            raise AssertionError(f"KV-3: the (committed, used) slots are {got}, not {expected}")


def check_kv(
    backend: Backend,
    checkpoint: Checkpoint,
    examples: int = 12,
    threads: int = 1,
    shrink: bool = True,
    watch: Watch = unwatched,
) -> None:
    """Raise an AssertionError, with the shortest run found, if transactions leave the caches apart."""
    plan = ModelPlan(checkpoint, CONTEXT, SEQUENCES)
    (model,), (reference,) = load_models(backend, [plan], threads), load_models(get_backend("numpy"), [plan])
    check_machine(lambda: _Transactions(model, reference), examples, shrink, watch)
