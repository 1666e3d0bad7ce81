"""Find out from a few labels whether adapting helps at each site."""

import os
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import tyro
from rich.console import Console
from rich.progress import track
from rich.table import Table

from mabn_fast.adaptation.site import Site
from mabn_fast.cli.command import exit_status
from mabn_fast.cli.flags import PLAINLY, NamedMethod, Reading, check_site_flags, unrepeated
from mabn_fast.cli.predictions import adapt_to_files, name_skipped
from mabn_fast.cli.reviews import how_it_sees, open_review, sites_in
from mabn_fast.data.stream import Skip, batched, readable
from mabn_fast.engine.allocator import reuse_freed_memory
from mabn_fast.engine.precision import arithmetic
from mabn_fast.errors import UnreadableImage, UserError
from mabn_fast.review import labels as label_files
from mabn_fast.review.folder import VERDICTS, Record, Review, is_review
from mabn_fast.review.trial import MOST_LABELS, Changed, Trial
from mabn_fast.scoring.verdict import FEWEST, LEVEL, ROUND
from mabn_fast.serve.answers import task_of
from mabn_fast.serve.comparing import Comparer
from mabn_fast.serve.drawing import CANDIDATES, in_random_order
from mabn_fast.text import counted, legible, some


@arithmetic("fp32")
def _check(
    model: str,
    images: str,
    /,
    out: str | None = None,
    each_site: bool = False,
    site: str | None = None,
    labels: int = ROUND,
    more: bool = False,
    support: int | None = None,
    method: NamedMethod = None,
    device: str = "auto",
    reading: tyro.conf.OmitArgPrefixes[Reading] = PLAINLY,
) -> int:
    """Find out from a few labels whether adapting helps at each site.

    With --out, it adapts, and writes a review: labels.csv to fill in, and a contact sheet for each site.
    Given that folder in place of the images, it writes verdicts.csv. Then use predict --sites.

    Args:
        model: The folder that train wrote, or a timm or transformers classifier's hub id or folder.
        images: A folder or manifest of unlabeled images, or the folder of a review.
        out: The new folder for a review.
        each_site: Each subfolder, or domain of a manifest, is a site. Without it, all the images are one.
        site: A file that adapt wrote, to check in place of a new site.
        labels: The most images to ask for at a site, in one round.
        more: With a review, ask for another round of labels at the undecided sites.
        support: The most images to adapt to. Default: a run's own --support, or 128.
        device: auto, cpu, cuda or cuda:N.
    """
    if not FEWEST <= labels <= MOST_LABELS:
        raise UserError(
            f"--labels is from {FEWEST}, as fewer can't decide, to {MOST_LABELS}, but is {labels}."
        )
    adapting = reading.reference, support, method
    if is_review(Path(images).expanduser()):
        if each_site or any(each is not None for each in (out, site, *adapting)):
            raise UserError(f"{images} is a review, whose sites are made. It takes only --more and --labels.")
        return _conclude(open_review(images, model, device, reading)[0], labels if more else 0)
    if out is None or more:
        raise UserError(f"{images} is not a review. To start one on these images, give --out and no --more.")
    if site is not None:
        check_site_flags(site, each_site, *adapting)
    adapter = reading.load(model, device)[0]
    served = adapter.served
    if not served.classes or task_of(served, len(served.classes)) != "classification":
        raise UserError(f"check asks for one class an image, and {model} doesn't choose one. Use score.")
    sites = {name: files for name, (_, files) in sites_in(images, served, reading, each_site).items()}
    given, faults = None if site is None else adapter.load_site(site), list[UnreadableImage]()
    if given and not given.change:
        raise UserError(f"{site} changes nothing, as its advice was {given.advice}. Leave --site out to try.")
    comparer = Comparer.for_files(adapter, images, reading)
    with Review.started(out, Record(served.identity, each_site, how_it_sees(reading)), adapter) as review:
        for name, files in track(sites.items(), "Adapting", console=Console(stderr=True)):
            own = given or adapt_to_files(adapter, files, support, method, lambda _: None, on_trial=True)
            trial = _tried(comparer, name, files, own, faults.append)
            if own and trial.images:
                review.add(trial, own)
        for fault in faults:
            name_skipped(fault)
        _require_changes(review)
        count = review.ask([*range(len(review.record.trials))], labels)
    _say_what_to_label(review, count)
    return int(bool(faults) or len(review.record.trials) < len(sites))


def _tried(comparer: Comparer, name: str, files: list[str], site: Site | None, skip: Skip) -> Trial:
    """On a random part of a large site, in another order than that in which it was adapted."""
    adapter, served, predictions = comparer.adapter, comparer.adapter.served, list[Changed]()
    order = in_random_order([*dict.fromkeys(files)], served.seed + 1)
    read = readable(order, served.reader, skip, threaded=True, most=CANDIDATES)
    for batch in batched(read, adapter.batch_size):
        for (file, _), own in zip(batch, comparer.compare(batch, site and site.tried()), strict=True):
            predictions.append(Changed(os.path.abspath(file), own.before, own.after))
    return Trial.of(name, predictions)


def _require_changes(review: Review) -> None:
    if not review.record.trials:
        raise UserError("No image could be read, so there is nothing to check.")
    sites = (review.adapter.load_site(review.site_file(n)) for n in range(len(review.record.trials)))
    if not any((last := site).change for site in sites):
        raise UserError(f"No site can be adapted, so there is nothing to check. {last.reason}")


def _say_what_to_label(review: Review, count: int) -> None:
    if quiet := [legible(trial.name) for trial in review.record.trials if not trial.rounds]:
        print(f"Adapting changes too few predictions to check at {some(quiet)}.", file=sys.stderr)
    if count:
        print(
            f"Fill in the label of {counted(count, 'image')} in {review.label_files[-1]}. They are numbered "
            f"in {review.folder / 'sheets'}. Use the names in classes.txt, or {label_files.OTHER} for any "
            "other class, and leave a label blank if you can't tell.\n"
            f"Then, with the same model, run: mabn-fast check MODEL {review.folder}",
            file=sys.stderr,
        )


def _conclude(review: Review, more: int) -> int:
    findings, trials = review.findings(), review.record.trials
    rows = review.decide(findings)
    # No markup or emoji codes: the names are the user's text.
    Console(markup=False, emoji=False, highlight=False).print(_table(rows))
    verdicts = Counter(found.verdict for found in findings)
    counts = ", ".join(f"{count:,} {word}" for word, count in verdicts.most_common())
    print(f"Verdicts: {counts}. Wrote {review.folder / VERDICTS}", file=sys.stderr)
    undecided = [number for number, found in enumerate(findings) if found.verdict == "undecided"]
    askable = [number for number in undecided if trials[number].can_ask]
    if blanks := sum(len(trials[number].asked) - findings[number].labelled for number in undecided):
        files = some([file.name for file in review.label_files])
        print(
            f"The undecided sites have {counted(blanks, 'blank label')}. Labels are read from {files}, "
            "so save yours as CSV under the same name.",
            file=sys.stderr,
        )
    if more and askable:
        _say_what_to_label(review, review.ask(askable, more))
    elif askable:
        print(f"--more would ask for further labels at {counted(len(askable), 'site')}.", file=sys.stderr)
    elif more:
        print(
            "No undecided site has a changed prediction left to ask for, or enough of them to decide.",
            file=sys.stderr,
        )
    return 0


def _table(rows: list[dict[str, Any]]) -> Table:
    heads = "site", "verdict", "applied", f"accuracy gained,\n{LEVEL:.0%} range", "labelled\n/ changed"
    table = Table(*heads, "by class:\ngained, lost")
    for row in rows:
        change = "" if row["change"] is None else f"{100 * row['change']:+.1f}"
        interval = f"\n{100 * row['low']:+.0f} to {100 * row['high']:+.0f}" * bool(change)
        gained, lost = row["gained"], row["lost"]
        names = sorted(gained | lost, key=lambda name: (gained[name] - lost[name], name))  # the worst first
        classes = "\n".join(f"{name} +{gained[name]} -{lost[name]}" for name in names)
        share, applied = f"{row['labelled']} / {row['changed']:,}", "yes" if row["applied"] else "no"
        table.add_row(legible(row["site"]), row["verdict"], applied, change + interval, share, classes)
    table.columns[0].overflow = table.columns[-1].overflow = "fold"
    return table


def main(argv: list[str] | None = None) -> int:
    reuse_freed_memory()
    return exit_status(lambda: tyro.cli(_check, args=unrepeated(argv), prog="python -m mabn_fast.check"))
