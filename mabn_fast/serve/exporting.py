"""A model with a site folded in, in a form that needs nothing of ours.

Before an export is put in place, the library that it is meant for loads it, and must compute what the
adapter does.
"""

import io
import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torchvision.transforms.functional import to_pil_image

from mabn_fast.adaptation.site import Site
from mabn_fast.engine import write_atomically
from mabn_fast.engine.destination import check_destination
from mabn_fast.engine.storage import filling
from mabn_fast.errors import UserError
from mabn_fast.serve import onnx_file
from mabn_fast.serve.adapter import Adapter
from mabn_fast.serve.answers import task_of
from mabn_fast.serve.checking import FRAMES, difference, in_words, repeatably, tolerance
from mabn_fast.serve.hub import Library, Repository, loading, plain_state
from mabn_fast.serve.served import Origin
from mabn_fast.text import legible

FORMAT = 1
SUFFIXES = (".onnx", ".pt", ".pth", ".safetensors")


@torch.no_grad()
def export(adapter: Adapter, site_file: str | None, out: str) -> list[Path]:
    """Of an adapter that `load` gave. Returns what was written."""
    served, origin, path = adapter.served, adapter.served.origin, Path(out).expanduser()
    suffix = "" if out.endswith("/") else path.suffix.lower()
    assert origin is not None
    served.require_plain("can't be exported")
    site = None if site_file is None else adapter.load_site(site_file)
    about = _about(site, site_file) if site and site_file else None
    if site and not site.applies:
        why = "its labels say that it harms" if site.verdict == "harms" else f"its advice is {site.advice}"
        warnings.warn(f"{site_file} leaves the model as it was: {why}.", stacklevel=1)
    model, trial = adapter.folded(site), _Trial(adapter, origin, site, out)
    if origin.library:
        model = origin.library.merged(model)
        if not suffix:
            _write_folder(origin.library, model, path, trial, about)
            return [path]
    check_destination(path, [*served.files, site_file])
    if suffix not in SUFFIXES:
        folder = ", or name a folder" if origin.library else ""
        raise UserError(f"--out must end in one of {', '.join(SUFFIXES)}{folder}, but is {out}.")
    task = task_of(served, len(served.classes)) if served.classes else None if origin.library else served.task
    described = {"backbone": origin.backbone, "task": task, "classes": served.classes}
    record = {"format": FORMAT, **described, "preprocessing": origin.preprocessing, "site": about}
    if suffix == ".onnx":
        write_atomically(path, _onnx(model, record, trial))
        return [path]
    # A state dict has no room for anything else, if it is to load strictly.
    beside = check_destination(path.with_name(f"{path.name}.json"), [site_file])
    write_atomically(path, _state_dict(model, suffix, trial))
    write_atomically(beside, f"{json.dumps(record, indent=2)}\n".encode())
    return [path, beside]


@dataclass
class _Trial:
    """Made-up images, on which an export must agree with the adapter."""

    adapter: Adapter
    origin: Origin
    site: Site | None
    out: str

    @property
    def groups(self) -> list[list[Tensor]]:
        """Two wide images, and a tall one."""
        sizes = [[FRAMES[0]] * 2, [FRAMES[-1]]]
        return [[self.origin.example(*size, seed) for seed, size in enumerate(own)] for own in sizes]

    def batch(self, images: list[Tensor]) -> Tensor:
        served = self.adapter.served
        return served.prepare([*map(served.reader, images)])

    def require(
        self,
        runtime: str,
        run: Callable[[Tensor], Any],
        prepare: Callable[[Tensor], Tensor] | None = None,
        kept: Callable[[Any], Any] = lambda outputs: outputs,
    ) -> None:
        """`prepare` is the export's own preprocessing, and `kept` picks the outputs that it has."""
        for images in self.groups:
            batch = self.batch(images)
            with repeatably(batch.device):
                expected = kept(self.adapter.outputs(images, self.site))
            with repeatably(batch.device):
                actual = run(torch.stack([*map(prepare, images)]).to(batch.dtype) if prepare else batch)
            if (share := difference(actual, expected)) > tolerance(batch.dtype):
                raise UserError(
                    f"{self.out} was not written: in {runtime}, its outputs would differ from the adapter's "
                    f"{in_words(share)}. Export another form, or predict with the site."
                )


def _write_folder(library: Library, model: nn.Module, path: Path, trial: _Trial, site: Any) -> None:
    with filling(path, "export") as scratch:
        library.save(model, scratch)
        if site:
            (scratch / "site.json").write_text(f"{json.dumps(site, indent=2)}\n", "utf-8")
        with loading(f"{path} was not written, as its library couldn't load it"):
            loaded, preprocess = library.from_library(Repository(str(scratch)))
        trial.require("its library", loaded, lambda image: preprocess(to_pil_image(image)))


def _about(site: Site, file: str) -> dict[str, Any]:
    """The file's bare name, as its folders may be private."""
    own = {name: getattr(site, name) for name in ("support", "method", "advice", "reason", "verdict")}
    return {"file": legible(Path(file).name), "applied": site.applies, **own}


def _state_dict(model: nn.Module, suffix: str, trial: _Trial) -> bytes:
    if suffix == ".safetensors":
        state = safetensors.torch.load(content := safetensors.torch.save(plain_state(model)))
    else:
        torch.save(plain_state(model), buffer := io.BytesIO())
        state = torch.load(io.BytesIO(content := buffer.getvalue()))
    with loading(f"{trial.out} was not written, as the stock model couldn't load it"):
        stock = trial.origin.fresh()
        stock.load_state_dict(state, strict=True)
    trial.require("the stock model", stock.eval())
    return content


def _onnx(model: nn.Module, record: dict[str, Any], trial: _Trial) -> bytes:
    wide, tall = map(trial.batch, trial.groups)
    flat = onnx_file.Flat(model, classifies=bool(record["classes"]))
    content = onnx_file.converted(flat, wide, record, any_size=wide.shape[1:] != tall.shape[1:])
    trial.require("onnxruntime", onnx_file.runner(content), kept=flat.kept)
    return content
