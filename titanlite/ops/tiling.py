"""Cuts a large piece of work into blocks that fit the workspace."""


def blocks(length: int, bytes_each: int, workspace: int, multiple: int = 1) -> list[slice]:
    """Cut `range(length)` into even slices of at most `workspace` bytes.

    Each starts at a multiple of `multiple`, which is also the least size.
    """
    if length * bytes_each <= workspace:
        return [slice(0, length)]
    units = _ceil_div(length, multiple)
    most_units_per_block = max(1, workspace // (bytes_each * multiple))
    count = _ceil_div(units, most_units_per_block)
    size = _ceil_div(units, count) * multiple
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def _ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b
