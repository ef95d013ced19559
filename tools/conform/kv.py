"""KV transactions: a state machine for every order of them, and a sweep for every size.

A backend's cache shows through its model's logits and its snapshots.
"""

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule

from ...backends.checkpoint import Checkpoint
from ...backends.contract import MAX_ROWS, Backend
from ...refimpl.kv import COMMITTED, Row, chain
from .families import FAMILIES, random_snapshot
from .judge import Judge
from .model_pair import ModelPair, model_setup
from .search import run_machine, search
from .sizes import Case, Dimension, Space
from .source import Source
from .steps import feed

SEQUENCES, CONTEXT = 2, 200
_sequences = st.integers(0, SEQUENCES - 1)

SPACE = Space(
    {
        "slots": Dimension(30, 2**16, overhead=100, every=5),
        "rows": Dimension(4, 2**8, overhead=4, every=5),
        "sequences": Dimension(2, 2**8, overhead=8, every=3),
        "kv_heads": Dimension(2, 2**3, overhead=32, every=1),
        "layers": Dimension(2, 2**2, every=1),
    },
    budget=2**23,
    moods=("large", "small", "half ties"),
    thorough=False,
)


def _lineage(parents: list[int], row: int) -> list[int]:
    path = []
    while row != COMMITTED:
        path.append(row)
        row = parents[row]
    return path[::-1]


class _Transactions(RuleBasedStateMachine):
    def __init__(self, pair: ModelPair) -> None:
        super().__init__()
        self.pair = pair
        self.cache = pair.reference.cache
        self.tokens = st.integers(0, pair.config.vocabulary - 1)
        self.parents: list[list[int]] = [[] for _ in range(SEQUENCES)]  # of the pending rows

    def _room(self, sequence: int) -> int:
        return CONTEXT - self.cache.used(sequence)

    def _probe(self, sequence: int) -> None:
        """With no row pending, one more sees every committed slot, and shows what they hold."""
        self.parents[sequence] = []
        if self._room(sequence):
            self.parents[sequence].append(COMMITTED)
            self.pair.step([Row(0, sequence, logits=True)])

    @rule(data=st.data(), owners=st.lists(_sequences, min_size=1, max_size=8))
    def write_trees(self, data: st.DataObject, owners: list[int]) -> None:
        rows: list[Row] = []
        for sequence in owners:
            if sum(row.sequence == sequence for row in rows) < self._room(sequence):
                parent = data.draw(st.integers(COMMITTED, len(self.parents[sequence]) - 1))
                self.parents[sequence].append(parent)
                rows.append(Row(data.draw(self.tokens), sequence, parent, logits=True))
        feed(self.pair, rows)

    @rule(sequence=_sequences, length=st.sampled_from([1, 14, 61]))
    def read_a_prompt(self, sequence: int, length: int) -> None:
        """These lengths leave the next tree astride a boundary of 16 or 64 slots."""
        self.pair.commit(sequence, [])
        self.parents[sequence] = []
        tokens = [i % self.pair.config.vocabulary for i in range(min(length, self._room(sequence)))]
        feed(self.pair, chain(tokens, sequence))
        self.pair.commit(sequence, list(range(len(tokens))))

    @rule(data=st.data(), sequence=_sequences)
    def commit(self, data: st.DataObject, sequence: int) -> None:
        parents = self.parents[sequence]
        last = len(parents) - 1 - data.draw(st.integers(0, len(parents)))
        self.pair.commit(sequence, _lineage(parents, last))
        self._probe(sequence)

    @rule(data=st.data(), sequence=_sequences, depth=st.integers(1, 3))
    def accept_the_second_branch(self, data: st.DataObject, sequence: int, depth: int) -> None:
        """Every kept row must move, which a random tree and a random path seldom bring about."""
        self.pair.rollback(sequence)
        if self._room(sequence) > depth:
            parents = [COMMITTED, COMMITTED, *range(1, depth)]
            self.pair.step([Row(data.draw(self.tokens), sequence, parent) for parent in parents])
            self.pair.commit(sequence, _lineage(parents, depth))
        self._probe(sequence)

    @rule(sequence=_sequences)
    def roll_back(self, sequence: int) -> None:
        self.pair.rollback(sequence)
        self._probe(sequence)

    @rule(data=st.data(), sequence=_sequences)
    def truncate(self, data: st.DataObject, sequence: int) -> None:
        self.pair.truncate(sequence, data.draw(st.integers(0, self.cache.length(sequence))))
        self._probe(sequence)

    @rule(data=st.data(), sequence=_sequences)
    def rewrite(self, data: st.DataObject, sequence: int) -> None:
        if length := self.cache.length(sequence):
            positions = data.draw(st.lists(st.integers(0, length - 1), min_size=1, max_size=4, unique=True))
            row = Row(0, sequence, logits=True, visible=length)
            self.pair.step([row._replace(token=data.draw(self.tokens), rewrites=each) for each in positions])

    @rule(source=_sequences, sequence=_sequences)
    def restore(self, source: int, sequence: int) -> None:
        if self.cache.length(source):
            self.pair.restore(sequence, self.pair.snapshot(source))
            self._probe(sequence)


def check_kv(
    backend: Backend,
    checkpoint: Checkpoint,
    examples: int = 12,
    threads: int = 1,
    shrink: bool = True,
    seed: int = 0,
    judge: Judge | None = None,
) -> None:
    """Raise an AssertionError, with the shortest run found, if transactions leave the caches apart."""
    judge = judge or Judge()
    setup = model_setup(checkpoint, "KV-2", CONTEXT, SEQUENCES, threads)
    run_machine(lambda: _Transactions(ModelPair(backend, setup, judge)), examples, shrink, seed)


def sweep_kv(backend: Backend, examples: int, shrink: bool, seed: int, judge: Judge) -> None:
    def attempt(case: Case) -> None:
        draw = case.source()
        sizes = dict(case.sizes)
        slots, rows, sequences = (sizes.pop(name) for name in ("slots", "rows", "sequences"))
        context = slots + rows + 3
        checkpoint = FAMILIES["llama"].checkpoint(draw, context, **sizes)
        setup = model_setup(checkpoint, "KV-2", context, sequences, threads=draw.choice(1, 2))
        _transact(ModelPair(backend, setup, judge), draw, slots, rows, sequences)

    search(SPACE, SPACE.sweep(seed, examples), attempt, judge, shrink)


def _transact(pair: ModelPair, draw: Source, slots: int, rows: int, sequences: int) -> None:
    """Every kind of transaction on the last sequence, around slot `slots`, while the others hold text too."""
    ours = sequences - 1
    cache = pair.reference.cache

    def row(sequence: int = ours, parent: int = COMMITTED) -> Row:
        return Row(draw.below(pair.config.vocabulary), sequence, parent, logits=True)

    for sequence in range(sequences):
        positions = max(1, slots - 3) if sequence in (0, ours) else 1 + sequence % min(slots, 3)
        pair.restore(sequence, random_snapshot(draw, pair.config, positions))

    # Row 1 is a dead end, so every kept row after it moves. The tree stays pending over several steps.
    parents = [
        COMMITTED,
        0,
        0,
        *(node - 1 - (node > 3 and draw.below(5) == 0) for node in range(3, rows + 2)),
    ]
    feed(pair, [*(row(parent=parent) for parent in parents), *map(row, range(ours))])
    pair.commit_is_refused(ours, [0, 1, 2])
    pair.commit(ours, _lineage(parents, len(parents) - 1))
    for sequence in range(ours):
        pair.commit(sequence, [0])

    pair.step([row()])
    pair.rollback(ours)
    length = cache.length(ours)
    rewritten = set(draw.landmarks(length, min(rows, MAX_ROWS, 2 + 2**12 // length)).tolist())
    pair.step([row()._replace(rewrites=each, visible=draw.choice(length, 0)) for each in sorted(rewritten)])
    for sequence in range(sequences):
        pair.snapshot(sequence)

    pair.truncate(ours, draw.choice(max(0, length - 4), length // 2, length // 64 * 64))
    pair.step([row(), *[row(0)] * (ours > 0)])

    # The last slot of the context holds a row, and none comes after it.
    if slots < 2**10:
        pair.restore(ours, random_snapshot(draw, pair.config, cache.context - 1))
        pair.step([row()])
        pair.step_is_refused([row(parent=0)])
        pair.step([row()])
