"""`tritspec quantize` converts a dense model, and keeps the result only if it still works."""

import logging
import math
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from ....refimpl.errors import Error
from ...formats.text import read_text
from .. import options
from ..terminal import ProgressBars, print_fields, print_json

CALIBRATION_TOKENS = 4096


def quantize(
    output: Annotated[Path, Option("-o", "--output", help="The folder to make. It must be new or empty.")],
    quant: Annotated[str, Option(help="ternary1 to ternary3, or complex1 to complex8.")] = "ternary3",
    calibration: Annotated[Path | None, Option(help="A text file. It makes the result much better.")] = None,
    calibration_tokens: Annotated[
        int | None, Option(min=1, help=f"How much of that text to use. By default, {CALIBRATION_TOKENS}.")
    ] = None,
    test: Annotated[
        Path | None, Option(help="A text for the perplexities. By default the model writes one.")
    ] = None,
    chunks: Annotated[
        int | None, Option(min=1, help="Windows of 512 tokens to score. By default 4 of --test, or else 1.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Keep the result even if it is ruined.")] = False,
    json: options.Json = False,
    model: options.Model = options.DEFAULT_MODEL,
    threads: options.Threads = None,
) -> None:
    """Turn an ordinary model into trit planes or complex stages."""
    from ....backends.files import check_folder
    from ...quantize.model import calibration_windows, least_size, open_source, write_quantized
    from ...quantize.quality import Judge

    if calibration_tokens and not calibration:
        raise Error("--calibration-tokens needs a text: add --calibration FILE")
    quant = quant.lower()
    check_folder(output)
    texts = {
        path: read_text(path) for path in dict.fromkeys([calibration, test]) if path
    }  # one pipe may be both

    def approve(folder: Path) -> None:
        judge.score_result(folder)
        if judge.ruined and not force:
            remedy = "use more planes or stages" + ("" if calibration else " and --calibration")
            raise Error(
                f"{quant} ruins the model ({judge.verdict}), so nothing was kept: {remedy}, or --force"
            )

    with ProgressBars() as progress:
        files = open_source(model, quant, progress)
        check_folder(output, least_size(files, quant))
        windows = []
        if calibration:
            windows = calibration_windows(files, texts[calibration], calibration_tokens or CALIBRATION_TOKENS)
        judge = Judge(files, texts[test] if test else None, chunks or (4 if test else 1), threads, progress)
        inputs = [calibration] if calibration else []
        written = write_quantized(files, quant, output, windows, progress, inputs=inputs, approve=approve)

    before = judge.before.perplexity
    after = judge.after
    if judge.ruined:
        logging.getLogger("tritspec").warning(
            "%s is useless (%s), and was kept by --force", output, judge.verdict
        )
    if json:
        scores = {
            "perplexity_before": before,
            "perplexity_after": after if math.isfinite(after) else None,
            "scored_tokens": judge.before.tokens,
        }
        print_json(
            {"output": str(output), "quant": quant, **asdict(written), **scores, "useless": judge.ruined}
        )
        return
    print_fields(
        {
            "model": f"{output}: {quant}, {'with' if written.rotated else 'without'} a Hadamard rotation",
            "calibration": f"{written.calibration_tokens} tokens",
            "size": f"{written.bytes_before / 1e6:.1f} MB before, {written.bytes_after / 1e6:.1f} MB after",
            "projections": f"{written.bits_per_weight:.2f} bits a weight",
            "perplexity": f"{before:.2f} before, {after:.2f} after, over {judge.before.tokens} tokens",
        }
    )
