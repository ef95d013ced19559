"""tritspec bench"""


def bench() -> None:
    """Measure speed."""
