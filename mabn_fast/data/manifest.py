"""Datasets listed in a CSV file with the columns path,label,domain[,split]."""

import csv
import itertools
import os
import re
import unicodedata
from collections import defaultdict
from pathlib import Path

from mabn_fast.data.dataset import some
from mabn_fast.data.listing import Listing, clean_name
from mabn_fast.errors import UserError

MAX_ROWS = 5_000_000
MAX_CELLS = 100_000_000
MAX_BYTES = 1_000_000_000

# Our columns as text, and each entry's row number as a spreadsheet shows it.
_Table = tuple[dict[str, list[str]], list[int]]

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 20  # rows: room for a title above the header
_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def list_manifest(manifest: Path) -> Listing:
    columns, rows = _read(manifest, ("path", "label", "domain"), "split")
    listing = Listing(
        source=manifest,
        root=manifest.parent,
        files=_locate(columns["path"], rows, manifest),
        labels=[clean_name(name) for name in columns["label"]],
        domains=[clean_name(name) for name in columns["domain"]],
    )
    if "split" in columns:
        for row, name in zip(rows, columns["split"], strict=True):
            if name.lower() not in _SPLIT_NAMES:
                raise UserError(f"{manifest}, row {row}: the split is '{name}'; expected train, val or test")
        listing.splits = [_SPLIT_NAMES[name.lower()] for name in columns["split"]]
    return listing


def files_by_domain(manifest: Path, needs_domains: bool) -> dict[str, list[str]]:
    """A manifest's files, which need no labels. Without `needs_domains`, they are one domain."""
    columns, rows = _read(manifest, ("path", "domain") if needs_domains else ("path",))
    domains, files = columns.get("domain", [""] * len(rows)), defaultdict(list)
    for domain, name in zip(domains, _locate(columns["path"], rows, manifest, must_exist=False), strict=True):
        files[clean_name(domain)].append(os.path.join(os.path.dirname(manifest), name))
    return files


def _read(manifest: Path, required: tuple[str, ...], *optional: str) -> _Table:
    try:
        return _read_columns(manifest, required, optional)
    except UnicodeDecodeError:
        raise UserError(f"{manifest} is not UTF-8 text. Save the manifest as 'CSV UTF-8'") from None
    except OSError as error:
        raise UserError(f"Can't read {manifest}: {error.strerror}") from None


def _check_limits(manifest: Path, columns: int) -> None:
    if manifest.stat().st_size > MAX_BYTES:
        raise UserError(f"{manifest} is past the limit of {MAX_BYTES:,} bytes for a manifest")
    lines = 0
    with manifest.open(encoding="utf-8-sig") as file:
        while block := file.read(1 << 20):
            lines += block.count("\n")
            if lines > MAX_ROWS + 1:
                raise UserError(f"{manifest} is past the limit of {MAX_ROWS:,} rows for a manifest")
            if lines * columns > MAX_CELLS:
                raise UserError(f"{manifest} is past the limit of {MAX_CELLS:,} cells; drop unused columns")


def _find_header(manifest: Path, required: tuple[str, ...]) -> tuple[int, str, list[str]]:
    """The number of lines above the header, its separator, and its names in lower case."""
    with manifest.open(encoding="utf-8-sig") as file:
        lines = [file.readline(1 << 16) for _ in range(_HEADER_WITHIN)]
    closest: list[str] = []
    for (above, line), separator in itertools.product(enumerate(lines), _SEPARATORS):
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        names = [cell.strip().lower() for cell in cells]
        if set(required) <= set(names):
            return above, separator, names
        closest = max(closest, names, key=lambda names: len(set(required) & set(names)))
    if not closest:
        raise UserError(f"{manifest} has no header row. Expected the columns {','.join(required)}")
    missing = [name for name in required if name not in closest]
    raise UserError(f"{manifest} has no {' or '.join(missing)} column; its header has {some(closest, 10)}")


def _read_columns(manifest: Path, required: tuple[str, ...], optional: tuple[str, ...]) -> _Table:
    above, separator, names = _find_header(manifest, required)
    _check_limits(manifest, len(names))

    import pandas as pd  # slow to import, and only manifests need it

    ours = [name for name in names if name in required + optional]
    if twice := [name for name in ours if ours.count(name) > 1]:
        raise UserError(f"{manifest} has two columns named {twice[0]}")
    try:
        with manifest.open(encoding="utf-8-sig") as file:
            for _ in range(above):  # not `skiprows`, which a stray quote in a title would derail
                file.readline()
            table = pd.read_csv(
                file,
                sep=separator,
                header=None,  # with a header, pandas takes surplus cells for an index and shifts the rest
                dtype=str,
                na_filter=False,  # NA and 007 are labels like any other
                skip_blank_lines=False,
                skipinitialspace=True,
            )
    except pd.errors.ParserError as error:
        # pandas counts from the header: lines from 1, and rows from 0.
        if found := re.search(r"in line (\d+)", str(error)):
            cause = f"more cells than the header has. Quote any cell that holds '{separator}'"
            raise UserError(f"{manifest}, row {above + int(found[1])}: {cause}") from None
        if found := re.search(r"starting at row (\d+)", str(error)):
            raise UserError(f"{manifest}, row {above + int(found[1]) + 1}: a quote is never closed") from None
        raise UserError(f"{manifest} is not a CSV file: {error}") from None

    table = pd.DataFrame({name: table[names.index(name)].iloc[1:].str.strip() for name in ours})
    table.index += above + 1
    table = table[(table != "").any(axis=1)]
    if table.empty:
        raise UserError(f"{manifest} lists no images")
    if "split" in ours and (table["split"] == "").all():
        table = table.drop(columns="split")
    for name, column in table.items():
        if (blank := column == "").any():
            raise UserError(f"{manifest}, row {blank.idxmax()}: the {name} is empty")
    return {name: column.tolist() for name, column in table.items()}, table.index.tolist()


def _locate(paths: list[str], rows: list[int], manifest: Path, must_exist: bool = True) -> list[str]:
    """Each path as it is spelt on disk, relative to the manifest's folder where it lies inside."""
    root = os.path.join(os.path.abspath(manifest.parent), "")
    files = []
    for row, path in zip(rows, paths, strict=True):
        plain = os.path.expanduser(path.replace("\\", "/"))
        if "/../" not in plain:  # which may follow a link, and then can't be simplified
            plain = os.path.normpath(plain)
        spellings = (plain, unicodedata.normalize("NFC", plain), unicodedata.normalize("NFD", plain))
        found = next((name for name in spellings if os.path.isfile(os.path.join(root, name))), None)
        if found is None and must_exist:
            where = "" if os.path.isabs(plain) else f" Paths are relative to the manifest's folder, {root}"
            raise UserError(f"{manifest}, row {row}: there is no file '{path}'.{where}")
        files.append((found or plain).removeprefix(root))
    return files
