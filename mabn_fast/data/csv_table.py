"""A CSV file as a manifest, as people and spreadsheets save one."""

import csv
from itertools import chain, compress, count, islice
from pathlib import Path

from mabn_fast.data.layout import SEQUENCE, Table
from mabn_fast.data.names import clean_name
from mabn_fast.errors import UserError
from mabn_fast.text import some

MAX_ROWS = 5_000_000
MAX_CELLS = 100_000_000

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 20  # rows: room for a title above the header


def read_csv(
    path: Path,
    named: dict[str, str],
    required: tuple[str, ...],
    optional: tuple[str, ...],
    partly_labelled: bool,
) -> Table:
    heads = {role: _heading(named.get(role, role)) for role in required + optional}
    above, separator, names = _header(path, {role: heads[role] for role in required})
    _check_limits(path, len(names))
    if twice := [name for name in heads.values() if names.count(name) > 1]:
        raise UserError(f"{path} has two columns named {twice[0]}")
    ours = {role: names.index(name) for role, name in heads.items() if name in names}
    columns = _columns(path, above, separator, len(names), [*ours.values()])
    is_used = [*map(any, zip(*columns, strict=True))]
    kept = {role: [*compress(column, is_used)] for role, column in zip(ours, columns, strict=True)}
    table = Table(kept, [*compress(count(above + 2), is_used)])
    if not table.places:
        raise UserError(f"{path} lists no images")
    for role, column in [*table.columns.items()]:
        if role in optional and not any(column):
            del table.columns[role]
        elif role not in (*SEQUENCE, *["label"] * partly_labelled) and "" in column:
            raise UserError(f"{path}, row {table.places[column.index('')]}: the {heads[role]} is empty")
    return table


def _header(path: Path, required: dict[str, str]) -> tuple[int, str, list[str]]:
    """The first line that names the columns: how many lie above it, its separator, and its names."""
    with path.open(encoding="utf-8-sig") as file:
        lines = [file.readline(1 << 16) for _ in range(_HEADER_WITHIN)]
    wanted, closest = set(required.values()), list[str]()
    for above, line in enumerate(lines):
        for separator in _SEPARATORS:
            names = [*map(_heading, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))]
            if wanted <= set(names):
                return above, separator, names
            closest = max(closest, [*filter(None, names)], key=lambda own: (len(wanted & set(own)), len(own)))
    if not closest:
        raise UserError(f"{path} has no header row. Expected the columns {','.join(required.values())}")
    missing = {f"--{role}-column": name for role, name in required.items() if name not in closest}
    raise UserError(
        f"{path} has no {' or '.join(missing.values())} column; its header has {some(closest, 30)}. "
        f"Say which to use with {' and '.join(missing)}"
    )


def _heading(name: str) -> str:
    return clean_name(name).lower().replace(" ", "_")


def _check_limits(path: Path, columns: int) -> None:
    with path.open(encoding="utf-8-sig") as file:
        lines = sum(block.count("\n") for block in iter(lambda: file.read(1 << 20), ""))
    if lines > MAX_ROWS + 1:
        raise UserError(f"{path} is past the limit of {MAX_ROWS:,} rows for a manifest")
    if lines * columns > MAX_CELLS:
        raise UserError(f"{path} is past the limit of {MAX_CELLS:,} cells; drop unused columns")


def _columns(path: Path, above: int, separator: str, width: int, places: list[int]) -> list[list[str]]:
    """Those at these places, below the header. Rows are numbered as a spreadsheet numbers them."""
    cells = list[str]()  # flat, as a list for each row would keep the garbage collector busy
    usual_limit = csv.field_size_limit(2**31 - 1)  # a cell that we ignore may hold a whole mask
    try:
        with path.open(encoding="utf-8-sig") as file:
            # A title is passed over as text, since it may hold a stray quote.
            lines = chain(islice(file, above, None), ["\n"])
            rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
            for number, row in enumerate(rows, above + 1):
                if len(row) > width:
                    cure = f"Quote any cell that holds '{separator}'"
                    raise UserError(f"{path}, row {number}: more cells than the header has. {cure}")
                whole = row if len(row) == width else row + [""] * width
                for place in places:
                    cells.append(whole[place].strip())
    finally:
        csv.field_size_limit(usual_limit)
    if row:  # it has swallowed the empty line that was added
        raise UserError(f"{path}, row {number}: a quote is never closed")
    return [cells[len(places) + start :: len(places)] for start in range(len(places))]
