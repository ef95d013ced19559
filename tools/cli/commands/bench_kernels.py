"""`tritspec bench --kernels` times single kernels, and `--plot` draws them."""

from ..terminal import print_fields, print_json, print_table
from .bench_flags import KernelFlags

PLOTTED = "full and linear and (f16 or q8_0 or q4_0 or tq2_0) and not bf16"  # by --plot alone


def bench_kernels(flags: KernelFlags, backends: list[str], rounds: int | None, json: bool) -> None:
    from ....backends.cpu import cpu_name
    from ....backends.registry import get_backend
    from ...bench.harness.kernel_run import require, time_kernels

    if flags.plot:
        require("matplotlib", "plot")
        from ...bench.harness.picture_file import check_picture, save_picture
        from ...bench.harness.plot import draw

        check_picture(flags.plot, flags.force)

    names = []
    for name in backends:
        backend = get_backend(name)  # or the reason why it cannot run
        names.append(backend.name if name == "llvm" else name)  # the suite knows `llvm` by its target
    if not names and not flags.kernels:
        names.append(get_backend().name)
    arguments = ["-k", "full" if flags.kernels else PLOTTED]
    if rounds:
        arguments.append(f"--benchmark-min-rounds={rounds}")
    figures = time_kernels(names, [*arguments, *(flags.for_pytest or [])])  # a later -k wins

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
    if flags.plot:
        save_picture(flags.plot, draw(figures, f"Kernels on one thread of {cpu_name()}"), flags.force)
