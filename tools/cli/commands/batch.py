"""`tritspec batch` answers a file of requests."""

import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from ....refimpl.errors import Error
from .. import options
from ..answer_flags import AnswerFlags
from ..flags import ModelFlags, SamplingFlags, grouped
from ..terminal import ProgressBars, RowCounter, print_json, printable

if TYPE_CHECKING:
    from ...batch.output import Tally


@dataclass(frozen=True)
class RowDefaults(SamplingFlags):
    max_tokens: options.MaxTokens = 256  # since a raw continuation may never end
    seed: Annotated[
        int, options.sampling("-s", "--seed", help="Each row's seed comes from it. -1 for new ones.")
    ] = 0


@grouped
def batch(
    source: Annotated[
        Path,
        Argument(metavar="IN", help="JSON lines: OpenAI's batch rows, or rows with a prompt or messages."),
    ],
    target: Annotated[Path, Option("-o", "--output", help="The answers. If it exists, the job resumes.")],
    ray: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Run on Ray: local starts a cluster; auto or HOST:PORT joins one."),
    ] = None,
    workers: Annotated[
        int | None,
        Option(min=1, help="Ray's actors, each with a model. By default one a node, or two if local."),
    ] = None,
    json: options.Json = False,
    *,
    sampling: RowDefaults,
    answer: AnswerFlags,
    loading: ModelFlags,
) -> None:
    """Answer a file of requests. The flags of sampling and of the answer are the defaults of its rows."""
    from ...batch.job import Job
    from ...batch.run import OnRay, run

    if workers and ray is None:
        raise Error("--workers counts Ray's actors: add --ray local, or drop it")
    if ray is not None and loading.ngram_dynamic:
        raise Error("Ray's actors would overwrite each other's --ngram-dynamic file: use --ngram-static")
    job = Job(loading.load_options(), sampling.params(**answer.constraint()), answer.think)
    start = time.monotonic()
    with ProgressBars() as bars, RowCounter() as counter:

        def watch(tally: "Tally", total: int | None) -> None:
            bars.mute()  # the model has loaded, and a row's long prompt gets no bar of its own
            counter(tally.rows, total, tally.failed)

        tally = run(job, source, target, None if ray is None else OnRay(ray, workers), watch, bars)

    if json:
        print_json(asdict(tally) | {"seconds": time.monotonic() - start})
    else:
        print(printable(_summary(tally, time.monotonic() - start)), file=sys.stderr)
    if tally.failed == tally.rows > 0:  # most likely the wrong file, or the wrong model
        raise Exit(1)


def _summary(tally: "Tally", seconds: float) -> str:
    counts = {
        "from an earlier run": tally.resumed,
        "stopped by -n or the context": tally.cut_short,
        "failed": tally.failed,
    }
    rows = ", ".join([f"rows: {tally.rows}", *(f"{count} {what}" for what, count in counts.items() if count)])
    line = f"{rows} | prompts: {tally.prompt_tokens} tokens | output: {tally.completion_tokens} tokens"
    return f"{line} | {seconds:.1f} s" + (f"\nthe first failure: {tally.first_error}" if tally.failed else "")
