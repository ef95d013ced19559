"""tritspec bench"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ...refimpl.errors import Error
from . import options
from .bench_kernels import bench_kernels
from .terminal import ProgressBars, print_fields, print_json, print_table

if TYPE_CHECKING:
    from ...backends.checkpoint import Progress
    from ..engine.loading import Loaded

_STEPS, _REQUESTS, _KERNELS = "Steps (the default)", "Whole requests", "Single kernels (no model)"


def bench(
    peer: Annotated[str | None, Option(help="llama.cpp: run the same GGUF file through it too.")] = None,
    json: options.Json = False,
    depth: Annotated[
        int,
        Option(
            "-p", "-d", "--depth", min=1, help="Tokens to prefill before the steps.", rich_help_panel=_STEPS
        ),
    ] = 512,
    rows: Annotated[str, Option(help="The steps' row counts.", rich_help_panel=_STEPS)] = "1,2,3,4,6,8,12,16",
    rounds: Annotated[
        int,
        Option("-r", "--repetitions", min=1, help="Rounds to take the median of.", rich_help_panel=_STEPS),
    ] = 3,
    prompts: Annotated[
        Path | None,
        Option(help='JSON Lines of prompts, or "default" for a few of our own.', rich_help_panel=_REQUESTS),
    ] = None,
    limit: Annotated[
        int | None, Option(min=1, help="Prompts of each task.", rich_help_panel=_REQUESTS)
    ] = None,
    max_tokens: Annotated[
        int, Option("-n", "--n-predict", min=2, help="Of each answer.", rich_help_panel=_REQUESTS)
    ] = 128,
    ablations: Annotated[
        bool,
        Option(
            "--ablations", help="Also run each drafter alone, and fixed trees.", rich_help_panel=_REQUESTS
        ),
    ] = False,
    kernels: Annotated[
        bool, Option("--kernels", help="Time each kernel on each backend.", rich_help_panel=_KERNELS)
    ] = False,
    plot: Annotated[
        Path | None, Option(help="Draw the roofline and the cost of k rows.", rich_help_panel=_KERNELS)
    ] = None,
    for_pytest: Annotated[
        list[str] | None, Argument(metavar="[-- FLAGS]", help="With --kernels, flags for pytest.")
    ] = None,
    model: options.Model = options.DEFAULT_MODEL,
    quant: options.Quant = None,
    inputs: options.Inputs = "int8",
    backend: options.Backend = None,
    threads: options.Threads = None,
    draft: options.Draft = "auto",
    draft_model: options.DraftModel = None,
    ngram_static: options.NgramStatic = None,
) -> None:
    """Measure prefill, decoding and steps of several rows; or, with --prompts, what drafts gain."""
    if kernels or plot:
        bench_kernels(kernels, plot, backend, json, for_pytest or [])
        return
    if for_pytest:
        raise Error(
            f"{for_pytest[0]!r} is not a flag: name a model with -m, or pass it to pytest with --kernels"
        )

    from ...backends.cpu import cpu_name
    from ..bench.peer import require_peer
    from ..bench.workload import DEFAULT_WORKLOAD, read_workload
    from ..engine.loading import load

    peer_version, row_counts = peer and require_peer(peer), _row_counts(rows)
    if str(prompts) == "default" or (prompts is None and (limit or ablations or draft_model)):
        prompts = DEFAULT_WORKLOAD
    tasks = prompts and read_workload(prompts, limit)

    with ProgressBars() as progress:
        if tasks:
            loaded = load(
                model, quant, backend, threads, None, draft, draft_model, ngram_static, None, progress, inputs
            )
            report = _requests(loaded, tasks, draft, ablations, max_tokens, bool(peer), progress)
        else:
            loaded = load(
                model,
                quant,
                backend,
                threads,
                depth + row_counts[-1],
                "none",
                progress=progress,
                inputs=inputs,
            )
            report = _steps(loaded, depth, row_counts, rounds, bool(peer), progress)

    setup = {"model": model, "cpu": cpu_name(), "backend": loaded.backend.name, "threads": loaded.threads}
    setup |= {"peer": peer_version} if peer else {}
    if json:
        print_json(setup | report)
        return
    print_fields(setup)
    print()
    (_print_requests if tasks else _print_steps)(report)


def _row_counts(text: str) -> list[int]:
    from ...backends.contract import MAX_ROWS

    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and len(word) < 9 and 1 <= int(word) <= MAX_ROWS for word in words):
        raise Error(f"--rows takes numbers from 1 to {MAX_ROWS} with commas between them, not {text!r}")
    return sorted({1, *map(int, words)})


def _steps(
    loaded: "Loaded", depth: int, row_counts: list[int], rounds: int, with_peer: bool, progress: "Progress"
) -> dict[str, Any]:
    from ..bench.peer import LlamaCpp
    from ..bench.steps import measure_steps

    flash_settings = (False, True) if with_peer else ()
    peers = [
        LlamaCpp(loaded.files.path, loaded.threads, depth + row_counts[-1], flash) for flash in flash_settings
    ]
    return measure_steps(loaded, peers, depth, row_counts, rounds, progress)


def _requests(
    loaded: "Loaded",
    tasks: dict[str, list[str]],
    mode: str,
    ablations: bool,
    max_tokens: int,
    with_peer: bool,
    progress: "Progress",
) -> dict[str, Any]:
    from ..bench.lineup import our_runners
    from ..bench.peer_drafts import Contest
    from ..bench.race import chat_prompt, measure_tasks

    runners = our_runners(loaded, mode, ablations)
    if with_peer:
        context = (
            max(len(chat_prompt(loaded, text)) for texts in tasks.values() for text in texts) + max_tokens
        )
        runners += Contest(loaded, context, sequence=len(runners)).runners()
    return measure_tasks(loaded, runners, tasks, max_tokens, progress)


def _print_steps(report: dict[str, Any]) -> None:
    sides, speedup = report["sides"].values(), report.get("speedup")
    lines = [
        [f"prefill of {report['depth']}, tok/s", *(f"{side['prefill_rate']:.1f}" for side in sides)],
        ["decode, tok/s", *(f"{side['decode_rate']:.1f}" for side in sides)],
        *(
            [f"{rows}-row step, ms", *(f"{side['step_ms'][rows]:.1f}" for side in sides)]
            for rows in report["sides"]["tritspec"]["step_ms"]
        ),
    ]
    if speedup:
        for line, ratio in zip(
            lines, [speedup["prefill"], speedup["decode"], *speedup["step"].values()], strict=True
        ):
            line.append(f"{ratio:.2f}x")
    print_table(["", *report["sides"], *(["speed-up"] if speedup else [])], lines)
    print(
        f"\nDecoding reads {report['step_bytes'] / 1e6:,.0f} MB a token, at {report['bandwidth_share']:.0%} "
        f"of the best read bandwidth seen, {report['read_bandwidth'] / 1e9:.1f} GB/s."
    )


def _print_requests(report: dict[str, Any]) -> None:
    print_table(
        ["task, drafts", "tok/s", "gain", "with prefill", "tokens a step", "drafting", "identical"],
        [
            [
                f"{task}, {name}",
                f"{row['decode_rate']:.1f}",
                f"{row['decode_gain']:.2f}x",
                f"{row['request_gain']:.2f}x",
                f"{row['tokens_a_step']:.2f}",
                f"{row['draft_share']:.1%}",
                f"{row['identical']}/{row['prompts']}",
            ]
            for task, runners in [*report["tasks"].items(), ("mean", report["mean"])]
            for name, row in runners.items()
        ],
    )
    print("\nGains are over our plain decoding. Identical: to the same engine's plain output.")
