"""The files in which Linux describes a machine, for machines that the tests do not run on."""


def write_tree(root, texts):
    for name, text in texts.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def cpu_files(siblings, capacities=()):
    """`siblings` and `capacities` have an entry for each CPU."""
    files = {f"cpu{cpu}/topology/thread_siblings_list": each for cpu, each in enumerate(siblings)}
    files |= {f"cpu{cpu}/cpu_capacity": each for cpu, each in enumerate(capacities)}
    return {f"sys/devices/system/cpu/{name}": f"{text}\n" for name, text in files.items()}
