"""The report's folder: report.md, report.csv and the plots."""

import csv
import re
from pathlib import Path

from mabn_fast.engine import replacing, write_atomically
from mabn_fast.errors import UserError
from mabn_fast.evaluation.reports.groups import find_runs, studies
from mabn_fast.evaluation.reports.plots import plots
from mabn_fast.evaluation.reports.summary import summarise
from mabn_fast.evaluation.reports.tables import CSV_HEADER, csv_rows, escaped, markdown_tables


def write_report(paths: list[str], out: Path, with_plots: bool) -> list[str]:
    """Returns notes on the runs that were left out, or are in doubt. The report repeats them."""
    if out.exists() and not out.is_dir():
        raise UserError(f"--out {out} is a file, not a folder.")
    notes: list[str] = []
    found = studies(find_runs(paths, notes), notes)
    blocks = ["# Report", "Figures and error bars are the mean ± the sample deviation over seeds or folds."]
    blocks += [f"Note: {escaped(note)}" for note in notes]
    rows: list[list[object]] = []
    number = 0
    for study in found:
        lines = summarise(study)
        rows += csv_rows(study, lines)
        blocks += [f"## {escaped(study.title)}", *markdown_tables(study, lines)]
        for group in study.groups if with_plots else ():
            number += 1
            blocks.append(f"### Plots: {escaped(group.label)}")
            for plot in plots(study, group, lines):
                name = re.sub(r"[^\w-]", "_", f"{number}-{group.settings['method']}-{plot.kind}")
                for suffix, content in plot.files.items():
                    write_atomically(out / f"{name}.{suffix}", content)
                blocks += [f"![{plot.kind}]({name}.png)", escaped(plot.caption)]

    with replacing(out / "report.csv", text=True) as file:
        csv.writer(file).writerows([CSV_HEADER, *rows])
    with replacing(out / "report.md", text=True) as file:
        file.write("\n\n".join(blocks) + "\n")
    return notes
