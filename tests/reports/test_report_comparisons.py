"""The report across methods, on run folders written here with made-up scores and costs."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

from mabn_fast import report
from mabn_fast.cli.train_flags import parse_study
from mabn_fast.methods import METHODS
from mabn_fast.reports.latex import escaped

TABLES = Path(__file__).parents[2] / "benchmarks" / "tables"


@pytest.fixture
def study(write_run):
    for seed in 0, 1:
        for method, rows, seconds in (
            ("erm", {"no_adapt": 0.5 + 0.2 * seed}, 0.001),
            ("tent", {"no_adapt": 0.1, "matched": 0.8 + 0.1 * seed}, 0.003),
        ):
            run = write_run(rows, name="a&b", method=method, seed=seed, others={"stream_sorted": 0.25})
            results = json.loads((run / "results.json").read_text())
            course = {"images": [2, 4], "values": [0.5 * seed, seconds], "domains": {"$x": 2, "y": 2}}
            results["details"]["test"]["streams"] = {"stream_sorted": course}
            (run / "results.json").write_text(json.dumps(results))
            scoring = {row: {"seconds_per_image": seconds} for row in rows}
            scoring["stream_sorted"] = {"seconds_per_image": 2 * seconds, "peak_bytes": 1.5e6}
            costs = {
                "format": 1,
                "training": {"joint": 10 + 2 * seed, "meta": 1},
                "scoring": {"test": scoring},
            }
            (run / "costs.json").write_text(json.dumps(costs))


def test_the_tables_have_each_method_as_it_would_be_used(study, reported, tmp_path):
    assert "| tent | stream_sorted | 12 | 6 | 1.5 |" in reported()[0]
    latex = (tmp_path / "out" / "report.tex").read_text()
    assert re.findall(r"(.*) \\\\", latex) == [
        "Method & accuracy",
        r"erm & 60.0 $\pm$ 14.1",
        r"erm (stream, sorted) & 25.0 $\pm$ 0.0",
        r"tent$^\dagger$ & 85.0 $\pm$ 7.1",
        r"tent (stream, sorted)$^\dagger$ & 25.0 $\pm$ 0.0",
    ]
    assert r"\caption{a\&b, test: scores (\%)." in latex


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_a_long_and_wide_latex_table_compiles_and_fits_its_page(write_run, reported, tmp_path):
    for number in range(60):
        scores = {f'{each} #$%&_{{}}\\^~<>|`[*"é': -0.5 for each in "abcdef"} | {"accuracy": 0.5}
        write_run({"no_adapt": scores}, name="50%_&", method="erm", joint_lr=number + 1)
    reported()
    source = (
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\input{report}\end{document}"
    )
    (tmp_path / "out/paper.tex").write_text(source)
    command = "pdflatex", "-halt-on-error", "paper.tex"
    log = subprocess.run(command, cwd=tmp_path / "out", capture_output=True, check=True).stdout
    assert b"Overfull" not in log and b"too large" not in log
    assert (tmp_path / "out/report.tex").read_text().count("erm, joint-lr=") == 60


def test_what_all_rows_of_a_latex_table_share_is_in_its_caption(write_run, reported, tmp_path):
    write_run({"no_adapt": 0.9}, method="erm")
    for method in "erm", "coral":
        results = write_run({"no_adapt": 0.5}, method=method, corruptions=("fog",)) / "results.json"
        results.write_text(results.read_text().replace('"test"', '"test_corrupted"'))
    reported()
    latex = (tmp_path / "out/report.tex").read_text()
    assert re.findall(r"(.*) & [0-9]", latex) == ["erm", "erm", "coral"]
    assert latex.count("Unless") == 1
    assert r"{digits, test\_corrupted: scores (\%). Unless stated, corruptions=fog." in latex


@pytest.mark.parametrize(
    ("steps", "labels", "usual"),
    [
        ((7, 7, 9), ["erm", "coral", "irm, joint-steps=9"], ["joint-steps=7"]),
        ((7, 8, 9), ["erm, joint-steps=7", "coral, joint-steps=8", "irm, joint-steps=9"], []),
        ((7, 9), ["erm, joint-steps=7", "coral, joint-steps=9"], []),
        # 400 steps follow from the epochs, so that row names none.
        ((7, 7, 400), ["erm, joint-steps=7", "coral, joint-steps=7", "irm"], []),
    ],
)
def test_labels_for_a_paper_leave_what_most_share_to_the_caption(
    write_run, tmp_path, monkeypatch, steps, labels, usual
):
    for place, (method, count) in enumerate(zip(["erm", "coral", "irm"], steps, strict=False)):
        write_run({"no_adapt": place / 4}, method=method, joint_steps=count)
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    assert report.main([str(tmp_path / "runs"), "--out", str(tmp_path / "out")]) == 0
    latex, markdown = ((tmp_path / "out" / name).read_text() for name in ("report.tex", "report.md"))
    assert re.findall(r"(.*) & [0-9]", latex) == labels
    assert [label.get_text() for label in figures[0].axes[0].get_yticklabels()] == labels
    for text in latex, markdown:
        assert re.findall(r"Unless stated, (.*?)\.", text) == usual
    assert "| erm, joint-steps=7 |" in markdown


def test_a_name_stays_text_in_latex():
    assert escaped("[1] \\input{x}\n50%_$--~^") == (
        r"{[}1{]} \textbackslash{}input\{x\} 50\%\_\$-{}-\textasciitilde{}\textasciicircum{}"
    )


def test_the_plots_show_those_figures(study, tmp_path, monkeypatch):
    figures = {}
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.update({figure: 1}))
    assert report.main([str(tmp_path / "runs"), "--out", str(tmp_path / "out")]) == 0
    scores, times, stream = (figure.axes for figure in figures)
    assert [label.get_text() for label in scores[0].get_yticklabels()] == ["erm", "tent"]
    ends = [bars.lines[2][0].get_segments()[0][:, 0] for bars in scores[0].containers]
    assert np.allclose(ends, [[60 - 14.142, 60 + 14.142], [85 - 7.071, 85 + 7.071]], atol=1e-3)
    points = [[bars.lines[0].get_xydata()[0] for bars in axes.containers] for axes in times]
    assert np.allclose(points, [[[12, 85], [12, 60]], [[3, 85], [1, 60]]])
    assert np.allclose(
        [line.get_xydata() for line in stream[0].lines[:2]], [[[1, 25], [3, 0.1]], [[1, 25], [3, 0.3]]]
    )


def test_held_out_domains_are_folds_and_other_methods_options_are_no_labels(write_run, reported):
    for score, domain in (0.5, "a"), (0.7, "b"):
        write_run({"no_adapt": score}, method="erm", val_domains=(domain,), content=domain)
    write_run({"no_adapt": 0.1}, method="erm", head_hidden=3, tent_lr=0.5, severity=1)
    write_run({"no_adapt": 0.2}, method="mabn", head_hidden=4)
    markdown, rows = reported()
    assert {row["group"]: (float(row["mean"]), row["runs"]) for row in rows} == {
        "mabn": (0.2, "1"),
        "erm, val-domains=held-out": (0.6, "2"),
        "erm": (0.1, "1"),
    }
    assert "Note" not in markdown


@pytest.mark.parametrize(
    ("table", "methods"),
    [
        ("handwriting", METHODS),
        ("pacs", ["erm", "adabn", "tent", "invarnorm", "mabn", "mabn-plus", "meta-dmoe"]),
    ],
)
def test_the_published_tables_settings_are_accepted(table, methods, capsys):
    runs = parse_study(["--config", str(TABLES / f"{table}.toml"), "--data", "any"]).runs
    assert {settings.training.method for settings in runs.values()} >= set(methods)
    assert not capsys.readouterr().err
