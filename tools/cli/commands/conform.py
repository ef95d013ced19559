"""tritspec conform"""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from ....refimpl.errors import Error
from .. import options
from ..terminal import ProgressBars, print_json, print_table, printable

if TYPE_CHECKING:
    from ...conform.report import Outcome


def conform(
    backend: Annotated[
        str | None, Argument(help="`tritspec info` lists them. By default, the fastest.")
    ] = None,
    only: Annotated[
        str | None, Option(help="The checks to run, such as 'model/*' or '*/linear-q4_0'.")
    ] = None,
    replay: Annotated[Path | None, Option(help="Run only the input that a failure saved.")] = None,
    examples: Annotated[int, Option(min=1, help="Random inputs for each contract.")] = 50,
    shrink: Annotated[bool, Option(help="Look for the simplest input that fails, which takes time.")] = True,
    timeout: Annotated[
        int, Option(min=1, max=86400, help="Seconds before one example counts as a hang.")
    ] = 60,
    json: options.Json = False,
) -> None:
    """Test that a backend gives the reference's exact bits."""
    from ...conform.report import summarize
    from ...conform.runner import Runner
    from ...conform.suite import matching, replay_of

    if only and replay:
        raise Error("--replay runs one saved input: leave out --only")
    checks, outcomes = [replay_of(replay)] if replay else matching(only or "*"), []
    with closing(Runner(backend, examples, shrink, timeout)) as runner, ProgressBars() as progress:
        for done, check in enumerate(checks):
            progress(f"Testing {runner.name}", done, len(checks))
            outcomes.append(runner.run(check))

    report = summarize(runner.name, outcomes)
    if json:
        print_json(report)
    else:
        _print_failures([outcome for outcome in outcomes if outcome.failed])
        rows = report["clauses"].items()
        print_table(
            ["clause", "result", "checks"],
            [
                [clause, row["status"], f"{row['passed']}/{row['run']}" if row["run"] else ""]
                for clause, row in rows
            ],
        )
        print(f"\nBackend {printable(runner.name)} {_verdict(outcomes)}.")
    if not report["passed"]:
        raise Exit(1)


def _print_failures(failures: list["Outcome"]) -> None:
    """One bug tends to fail many checks, so only the first of each clause and status is given in full."""
    shown = set()
    for failure in failures:
        kind = failure.clause, failure.status
        print(printable(f"{failure.check}: {failure.status} too" if kind in shown else str(failure)))
        shown.add(kind)
    if failures:
        print()


def _verdict(outcomes: list["Outcome"]) -> str:
    run = sum(outcome.status != "unsupported" for outcome in outcomes)
    if failed := sum(outcome.failed for outcome in outcomes):
        return f"fails {failed} of {run} checks"
    return (
        f"passes {run} of {run} checks"
        if run
        else "does not pass: it registers nothing that these checks test"
    )
