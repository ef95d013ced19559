"""A step of a bidirectional model. Each row sees later ones, so a long text cannot be cut into steps."""

from collections.abc import Sequence

from ..refimpl.errors import Error
from ..refimpl.kv import Row
from .contract import MAX_ROWS, Model, ModelPlan, Outputs


def row_limit(plan: ModelPlan) -> int:
    """The most rows of one step."""
    return max(MAX_ROWS, plan.context) if plan.checkpoint.config.bidirectional else MAX_ROWS


def wide_step(model: Model, rows: Sequence[Row]) -> Outputs:
    """`model.step`, for up to `row_limit` rows. At most MAX_ROWS of them may want logits."""
    if len(rows) <= MAX_ROWS:
        return model.step(rows)
    limit, sequences = row_limit(model.plan), {row.sequence for row in rows}
    if len(rows) > limit or sum(row.logits for row in rows) > MAX_ROWS:
        raise Error(f"a step takes up to {limit} rows, of which up to {MAX_ROWS} may want logits")
    if not sequences <= set(range(model.plan.sequences)):
        raise Error(f"a row's sequence is not one of the model's {model.plan.sequences}")
    for row in rows:
        model._check_tokens([row.token])
    try:
        return model._step(rows)
    except BaseException:
        for sequence in sequences:
            model.cache.rollback(sequence)
        raise
