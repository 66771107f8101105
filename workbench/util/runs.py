"""A tensor's rows in runs, so that only one run is in memory at a time."""


def runs_of(rows: int, step: int) -> list[range]:
    return [range(start, min(start + step, rows)) for start in range(0, rows, step)]
