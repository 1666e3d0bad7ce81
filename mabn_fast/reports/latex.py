"""A study's table of methods, for a paper."""

import re
from collections.abc import Iterator

from mabn_fast.reports.groups import Comparison
from mabn_fast.reports.summary import Line, briefly_labelled, by_split, unless_stated
from mabn_fast.reports.tables import columns_of, figure

PREAMBLE = (
    "% Needs \\usepackage{booktabs,graphicx}. Names in other scripts than Latin need XeLaTeX or LuaLaTeX."
)

_MOST_ROWS = 36  # a float can't break across pages
_SHRINK_TO_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"

_SPECIAL = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    # After the end of a row, these would be read as its options. And babel may give a quote a meaning.
    **{character: f"{{{character}}}" for character in "[]*"},
    '"': r"\texttt{\char34}",
}


def latex_tables(study: Comparison, lines: list[Line]) -> Iterator[str]:
    """For each split, each method's own row, and in any stream."""
    for split, own in by_split([line for line in lines if line.is_headline or line.is_stream]):
        title, columns = columns_of(study, own)
        own, usual = briefly_labelled(own)
        caption = escaped(f"{study.title}, {split}: {title}.{unless_stated(usual)}")
        caption += " Mean and sample deviation over seeds or folds."
        if any(line.sees_test_batch for line in own):
            caption += r" $\dagger$ Adapts on the very images that it predicts."
        rows = []
        for line in own:
            name = escaped(line.label) + r"$^\dagger$" * line.sees_test_batch
            cells = [
                figure(line.cells[key], study.classifies) if key in line.cells else "" for key in columns
            ]
            rows.append([name, *(cell.replace("±", r"$\pm$").replace("-", "$-$") for cell in cells)])
        for start in range(0, len(rows), _MOST_ROWS):
            header = ["Method", *map(escaped, columns.values())]
            yield _table("Continued. " * bool(start) + caption, [header, *rows[start : start + _MOST_ROWS]])


def _table(caption: str, rows: list[list[str]]) -> str:
    header, *body = (" & ".join(row) + r" \\" for row in rows)
    return "\n".join(
        [
            *(r"\begin{table}", r"\centering", rf"\caption{{{caption}}}", _SHRINK_TO_FIT),
            *(rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}", r"\toprule", header, r"\midrule", *body),
            *(r"\bottomrule", r"\end{tabular}}", r"\end{table}"),
        ]
    )


def escaped(text: str) -> str:
    """Users' text, with nothing that LaTeX would act on. Two dashes, commas or quotes would be joined."""
    text = "".join(_SPECIAL.get(each, each) if each.isprintable() else " " for each in text)
    return re.sub(r"([-,'])(?=\1)", r"\1{}", text)
