"""Writes the manual's tables and pictures from the committed raw results.

    python benchmarks/figures [--check]

A table stands between the lines `<!-- NAME -->` and `<!-- end -->`, where NAME is a function of accuracy.py
or speed.py. With --check, nothing is written, and a page whose tables differ is an error.
"""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "benchmarks" / "adaptation"))

import accuracy  # noqa: E402
import pictures  # noqa: E402
import speed  # noqa: E402


def filled(match):
    header, *rows = (vars(accuracy) | vars(speed))[match[1]]()
    has_words = [any(re.search("[a-z]{3}", row[i]) for row in rows) for i in range(len(header))]
    lines = [header, ["---" if words else "--:" for words in has_words], *rows]
    return "\n".join([f"<!-- {match[1]} -->", *(f"|{'|'.join(line)}|" for line in lines), "<!-- end -->"])


def main(checks):
    stale = []
    for page in ROOT / "README.md", *ROOT.glob("docs/**/*.md"):
        old = page.read_text("utf-8")
        if (new := re.sub(r"(?s)<!-- (\w+) -->\n.*?<!-- end -->", filled, old)) != old:
            stale.append(page.name)
            if not checks:
                page.write_text(new, "utf-8")
    if checks:
        return f"Run python benchmarks/figures, as these differ: {stale}" if stale else None
    pictures.draw(ROOT / "docs")


sys.exit(main(sys.argv[1:] == ["--check"]))
