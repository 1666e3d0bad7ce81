"""The one way from a site's images to a site, for `Adapter`, every command, and every study."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from mabn_fast.adaptation.guard import Guard
from mabn_fast.adaptation.online import Online
from mabn_fast.adaptation.protocol import Adaptation, Support
from mabn_fast.adaptation.site import NO_CHANGE, Site
from mabn_fast.adaptation.subject import Subject
from mabn_fast.errors import UserError


def adapt(subject: Subject, support: Support, adaptation: Adaptation) -> Site:
    return adapt_together(subject, [support], adaptation)[0]


@torch.no_grad()
def adapt_together(
    subject: Subject,
    supports: Sequence[Support],
    adaptation: Adaptation,
    named: str | None = None,
    on_trial: bool = False,
) -> list[Site]:
    """Several supports share their passes, as `Together` describes, and each has at most `KEPT` images.

    A change is kept only if the guard advises "use", unless the user has `named` the adaptation.
    `on_trial`, it is kept though it isn't applied, so that a verdict can apply it.
    """
    unsuited = adaptation.unsuited(subject.norms, subject.task)
    if unsuited and not (adaptation.takes_reference and supports[0].reference):
        unsuited += (
            " With a reference, of images on which it works, any model adapts." * adaptation.takes_reference
        )
        if named:
            raise UserError(f"{named} doesn't suit this model. {unsuited}")
        return [Site(NO_CHANGE, len(support.images), "unusable", unsuited) for support in supports]
    is_own = adaptation is subject.own and not isinstance(adaptation, Online)
    # A paper's method was chosen for this run, and so counts as trained with it.
    trained = adaptation.trained or (is_own and not adaptation.includes_guard)
    guards = [Guard(subject, support, trained) for support in supports]
    sites, given = list[Site](), dict[int, Support]()
    for n, (advice, reason) in enumerate(Guard.verdicts(guards)):
        count, usable = len(supports[n].images), guards[n].usable
        sites.append(Site(NO_CHANGE, count, advice, reason))
        if advice == "use" or named or (on_trial and len(usable.images) > 1):
            own = supports[n] if named and len(usable.images) < count else usable
            given[n] = replace(own, batch_size=count) if is_own else own  # in one pass, as in its training
    changes = adaptation.adapt_together(subject.norms, [*given.values()]) if given else []
    for n, change in zip(given, changes, strict=True):
        site = replace(sites[n], method=named)
        if site.advice == "use" and (objection := guards[n].objection(change, adaptation)):
            site = replace(site, advice="unusable", reason=objection)
        is_kept = site.advice == "use" or named or (on_trial and change.is_finite())
        sites[n] = replace(site, change=change) if is_kept else site
    return sites
