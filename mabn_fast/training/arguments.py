"""From a command line to settings. Flags override the config file, then a stored run, then a preset."""

import sys
from dataclasses import asdict, field, fields, make_dataclass
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import tyro

from mabn_fast.config.file import read_config
from mabn_fast.config.presets import preset
from mabn_fast.config.settings import (
    GROUPS,
    Settings,
    Values,
    abouts,
    affecting,
    check_ranges,
    ignored,
    methods_with,
    resolve,
)
from mabn_fast.errors import UserError
from mabn_fast.methods import METHODS
from mabn_fast.methods.options import flag
from mabn_fast.runs.folder import RunFolder

_ABOUT = "Train a model on source domains, adapt it to each test domain, and score it."


def parse_settings(argv: list[str] | None) -> Settings:
    flags = _given(sys.argv[1:] if argv is None else argv)
    check_ranges(flags)
    config = read_config(Path(flags["config"]).expanduser()) if flags.get("config") else {}
    check_ranges(asked := config | flags)
    settings = resolve(config, flags, stored=_resumed(asked) or _reused(asked))
    for name in ignored(settings, asked):
        owners = ", ".join(methods_with(name))
        print(
            f"warning: --method {settings.training.method} ignores {flag(name)}, which is for {owners}.",
            file=sys.stderr,
        )
    return settings


def _given(argv: list[str]) -> Values:
    """The values of the flags that were typed, even where they are the defaults."""
    parsed = tyro.cli(
        _grouped_flags(),
        args=argv,
        prog="python -m mabn_fast.train",
        description=_ABOUT,
        config=(tyro.conf.OmitArgPrefixes,),
    )
    typed = {word.partition("=")[0].replace("_", "-") for word in argv}
    values = {name: value for group in asdict(parsed).values() for name, value in group.items()}
    return {name: value for name, value in values.items() if typed & {flag(name), flag(f"no_{name}")}}


def _grouped_flags() -> Any:
    """A dataclass for tyro, with a group of flags for each set of methods that shares them."""
    groups: dict[str, dict[str, Any]] = {}
    kinds: list[Any] = [*GROUPS, *dict.fromkeys(method.option_type() for method in METHODS.values())]
    for kind in kinds:
        types = get_type_hints(kind)
        for each in fields(kind):
            owners = methods_with(each.name)
            title = "every method's" if len(owners) == len(METHODS) else ", ".join(owners)
            if text := each.metadata["about"].help:
                text += f" One of {', '.join(METHODS)}." if each.name == "method" else ""
                flag_type = _annotated(types[each.name], help=text)
                group = groups.setdefault(title or kind.__name__.lower(), {})
                group[each.name] = each.name, flag_type, field(default=each.default)
    titled = [
        _annotated(make_dataclass("Flags", own.values(), namespace={"__doc__": " "}), name=title)
        for title, own in groups.items()
    ]
    return make_dataclass("Command", [(f"group{i}", kind) for i, kind in enumerate(titled)])


def _annotated(kind: Any, **how: Any) -> Any:
    return Annotated[kind, tyro.conf.arg(**how)]


def _resumed(asked: Values) -> Values:
    if not asked.get("resume"):
        return {}
    if not asked.get("out"):
        raise UserError("--resume needs --out, the run to carry on.")
    run = RunFolder(asked["out"])
    if run.started:
        return _without(run.settings(), {"config", "all_targets"})
    return _without(run.shared_settings(), {"config"}) if run.holds_targets else {}


def _reused(asked: Values) -> Values:
    if not (path := asked.get("reuse") or asked.get("reuse_joint")):
        return {}
    earlier = RunFolder(path).settings()
    # The new run works these out again, as they depend on its own method.
    own = {name for name, about in abouts().items() if about.per_method and about.affects != "joint"}
    own |= set() if asked.get("reuse") else {"meta_steps", "meta_epochs"}
    values = _without(earlier, own | affecting("process") | {"reuse", "reuse_joint"})
    values["joint_method"] = values["joint_method"] or values["method"]
    return preset(values["dataset"], values["data"] is not None, values["method"]) | values


def _without(settings: Settings, names: set[str]) -> Values:
    return {name: value for name, value in settings.values().items() if name not in names}
