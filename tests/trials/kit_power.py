"""Measure the conformance kit's power: the share of random faulty backends that its default effort catches.

    python tests/trials/kit_power.py --mutants 400 --seed 3

A mutant meets only the checks of its own kernel and format, so the whole kit catches at least as many.
"""

import argparse
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from trials.mutants import KINDS, mutant

from tritspec.backends.cpu import default_threads
from tritspec.tools.conform.suite import first_failure


def attempt(seed, number):
    """The mutant's kind and description, and the check that caught it with its complaint, or None."""
    kind, (description, backend, checks) = mutant(seed, number)
    failure = first_failure(backend, *checks, seed=seed)
    if failure is None:
        return kind, description, None
    check, error = failure
    if not isinstance(error, AssertionError):  # a mutant that raises has not tested the kit's inputs
        raise RuntimeError(f"mutant {number} is broken: {description}") from error
    return kind, description, " ".join([check.name, *getattr(error, "__notes__", ["fails"])])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mutants", type=int, default=400)
    parser.add_argument("--seed", type=int, default=3)
    parser.add_argument("--verbose", action="store_true", help="also list the mutants that are caught")
    options = parser.parse_args()

    made, caught = Counter(), Counter()
    with ProcessPoolExecutor(default_threads()) as pool:
        results = pool.map(partial(attempt, options.seed), range(options.mutants))
        for number, (kind, description, complaint) in enumerate(results):
            made[kind] += 1
            caught[kind] += complaint is not None
            if complaint is None or options.verbose:
                print(f"{number} {description}: {complaint or 'SURVIVES'}", flush=True)
    for kind in KINDS:
        print(f"{kind}: {caught[kind]} of {made[kind]}")
    print(f"all: {caught.total()} of {made.total()}")


if __name__ == "__main__":
    main()
