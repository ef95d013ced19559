"""tritspec bench --kernels and --plot"""

from pathlib import Path

from .terminal import print_fields, print_json, print_table

PLOTTED = "full and linear and (f16 or q8_0 or q4_0 or tq2_0) and not bf16"  # by --plot alone


def bench_kernels(
    every: bool, plot: Path | None, backend: str | None, json: bool, for_pytest: list[str]
) -> None:
    from ...backends.cpu import cpu_name
    from ...backends.registry import get_backend
    from ..bench.kernel_run import require, time_kernels

    if plot:
        require("matplotlib", "plot")
        from ..bench.plot import check_path, save_plot

        check_path(plot)
    if backend or not every:
        chosen = get_backend(backend).name
        backend = chosen if backend in (None, "llvm") else backend
    figures = time_kernels(backend, ["-k", "full" if every else PLOTTED, *for_pytest])  # a later -k wins

    if json:
        print_json({"cpu": cpu_name(), "kernels": figures})
    elif figures:
        print_fields(
            {"cpu": cpu_name(), "one thread reads": f"{figures[0]['read_bandwidth'] / 1e9:.1f} GB/s"}
        )
        print()
        print_table(
            ["kernel and shape", "backend", "ms", "GB/s", "of bandwidth"],
            [
                [
                    row["case"],
                    row["backend"],
                    f"{row['seconds'] * 1e3:.3f}",
                    f"{row['gb_per_second']:.2f}",
                    f"{row['bandwidth_share']:.0%}",
                ]
                for row in figures
            ],
        )
    if plot:
        save_plot(plot, figures, f"Matrix products on one thread of {cpu_name()}")
