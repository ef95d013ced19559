"""tritspec quantize"""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from ..formats.text import read_text
from . import options
from .terminal import ProgressBars, print_fields, print_json


def quantize(
    output: Annotated[Path, Option("-o", "--output", help="The folder to make. It must be new or empty.")],
    quant: Annotated[str, Option(help="ternary1 to ternary3, or complex1 to complex8.")] = "ternary3",
    calibration: Annotated[Path | None, Option(help="A text file. It makes the result much better.")] = None,
    calibration_tokens: Annotated[int, Option(min=1, help="How much of that text to use.")] = 4096,
    test: Annotated[
        Path | None, Option(help="A text for the perplexities. By default the model writes one.")
    ] = None,
    chunks: Annotated[int, Option(min=1, help="Windows of 512 tokens of it to score.")] = 4,
    json: options.Json = False,
    model: options.Model = options.DEFAULT_MODEL,
    threads: options.Threads = None,
) -> None:
    """Turn an ordinary model into trit planes or complex stages."""
    from ...backends.files import require_vacant
    from ..quantize.model import calibration_windows, open_source, write_quantized
    from ..quantize.quality import USELESS, Judge

    require_vacant(output)
    calibration_text, test_text = (read_text(path) if path else None for path in (calibration, test))
    with ProgressBars() as progress:
        files = open_source(model, quant, progress)
        windows = (
            []
            if calibration_text is None
            else calibration_windows(files, calibration_text, calibration_tokens)
        )
        judge = Judge(files, test_text, chunks, threads, progress)
        written = write_quantized(files, quant, output, windows, progress)
        before, after = judge.before.perplexity, judge.after(output)

    if useless := not after < USELESS * before:
        remedy = "use more planes or stages" + ("" if calibration else ", and --calibration")
        logging.getLogger("tritspec").warning(
            "warning: %s is useless, with %.1f times the perplexity: %s", output, after / before, remedy
        )
    if json:
        scores = {
            "perplexity_before": before,
            "perplexity_after": after,
            "scored_tokens": judge.before.tokens,
        }
        print_json({"output": str(output), "quant": quant, **asdict(written), **scores, "useless": useless})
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
