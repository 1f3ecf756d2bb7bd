"""Markdown tables, from rows that map a column's name to a cell."""

from collections.abc import Iterable, Sequence

Row = dict[str, str]


def table(rows: Sequence[Row]) -> str:
    """Return the rows as a table. A column that is empty in every row is left out."""
    names = dict.fromkeys(name for row in rows for name in row)
    columns = [name for name in names if any(row.get(name) for row in rows)]
    lines = [_line(row.get(column, "") for column in columns) for row in rows]
    return "\n".join([_header(columns), *lines])


def print_rows(rows: Iterable[Row]) -> None:
    """Print each row as it comes, so that an interrupted run shows what it had measured."""
    for index, row in enumerate(rows):
        if index == 0:
            print(_header(list(row)))
        print(_line(row.values()), flush=True)


def _header(columns: list[str]) -> str:
    return f"{_line(columns)}\n{_line('---' for _ in columns)}"


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"
