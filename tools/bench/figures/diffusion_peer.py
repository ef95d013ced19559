"""Fills one token a pass, as it would be written with transformers."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from ....refimpl.errors import Error
from ...formats.model import ModelFiles


def transformers_loop(files: ModelFiles, threads: int) -> Callable[[list[int | None]], dict[str, Any]]:
    """Make the loop, in float32 with the default attention. Like ours, it scores only the masks."""
    try:
        torch = import_module("torch")
        transformers = import_module("transformers")
    except ImportError as reason:
        raise Error(f"{reason.name} is missing: install tritspec[oracle], or give --no-peer") from reason
    assert files.masking
    mask = files.masking.mask
    closing = files.masking.closing
    torch.set_num_threads(threads)
    model = transformers.RobertaForMaskedLM.from_pretrained(files.path, dtype=torch.float32).eval()
    barred = torch.tensor(sorted(files.tokenizer.textless(files.checkpoint.config.vocabulary)))

    def fill(ids: list[int | None]) -> dict[str, Any]:
        start = files.tokenizer.with_bos([mask if token is None else token for token in ids])
        with torch.inference_mode():
            text = torch.tensor([*start, *closing])
            gaps = text == mask
            while len(masks := (text == mask).nonzero()[:, 0]):
                logits = model.lm_head(model.roberta(text[None]).last_hidden_state[0, masks])
                confidence, tokens = logits.index_fill_(1, barred, -torch.inf).softmax(dim=1).max(dim=1)
                text[masks[confidence.argmax()]] = tokens[confidence.argmax()]
        passes = ids.count(None)
        return {"tokens": text[gaps].tolist(), "passes": passes, "rows": passes * len(text)}

    return fill
