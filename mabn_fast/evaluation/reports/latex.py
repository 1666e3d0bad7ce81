"""A study's table of methods, for a paper."""

import re
from collections.abc import Iterator

from mabn_fast.evaluation.reports.groups import Study
from mabn_fast.evaluation.reports.summary import Line, by_split
from mabn_fast.evaluation.reports.tables import columns_of, figure

PREAMBLE = "% Needs \\usepackage{booktabs}. Names in scripts other than Latin need XeLaTeX or LuaLaTeX."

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


def latex_tables(study: Study, lines: list[Line]) -> Iterator[str]:
    """For each split, each of our methods as it would be used, and in any stream."""
    for split, own in by_split([line for line in lines if line.is_headline or line.is_stream]):
        title, columns = columns_of(study, own)
        caption = escaped(f"{study.title}, {split}: {title}. Mean and sample deviation over seeds or folds.")
        if any(line.sees_test_batch for line in own):
            caption += r" $\dagger$ Adapts on the very images that it predicts."
        rows = [["Method", *map(escaped, columns.values())]]
        for line in own:
            name = escaped(line.label) + r"$^\dagger$" * line.sees_test_batch
            cells = [
                figure(line.cells[key], study.classifies) if key in line.cells else "" for key in columns
            ]
            rows.append([name, *(cell.replace("±", r"$\pm$") for cell in cells)])
        header, *body = (" & ".join(row) + r" \\" for row in rows)
        yield "\n".join(
            [
                *(r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"),
                *(rf"\begin{{tabular}}{{l{'r' * len(columns)}}}", r"\toprule", header, r"\midrule", *body),
                *(r"\bottomrule", r"\end{tabular}", r"\end{table}"),
            ]
        )


def escaped(text: str) -> str:
    """Users' text, with nothing that LaTeX would act on. Two dashes, commas or quotes would be joined."""
    text = "".join(_SPECIAL.get(each, each) if each.isprintable() else " " for each in text)
    return re.sub(r"([-,'])(?=\1)", r"\1{}", text)
