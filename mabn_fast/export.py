"""Fold a site into a plain model, as ONNX or a state dict."""

import sys

import tyro

from mabn_fast.command import exit_status
from mabn_fast.deploy.exporting import export


def _export(run: str, /, out: str, site: str | None = None) -> None:
    """Fold a site into a plain model, as ONNX or a state dict.

    Args:
        run: The folder that train wrote.
        out: A name that ends in .onnx or, for a state dict, in .pt, .pth or .safetensors.
        site: A file that adapt wrote. Without it, the model is unadapted.
    """
    print("Wrote", " and ".join(map(str, export(run, site, out))), file=sys.stderr)


def main(argv: list[str] | None = None) -> int:
    return exit_status(lambda: tyro.cli(_export, args=argv, prog="python -m mabn_fast.export"))


if __name__ == "__main__":
    sys.exit(main())
