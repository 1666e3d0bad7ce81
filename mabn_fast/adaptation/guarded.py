"""The one way from a site's images to a site, for `Adapter`, every command, and every study."""

from dataclasses import replace

import torch

from mabn_fast.adaptation.guard import Guard
from mabn_fast.adaptation.online import Online
from mabn_fast.adaptation.protocol import Adaptation, Support
from mabn_fast.adaptation.site import NO_CHANGE, Site
from mabn_fast.adaptation.subject import Subject
from mabn_fast.errors import UserError


@torch.no_grad()
def adapt(
    subject: Subject,
    support: Support,
    adaptation: Adaptation,
    named: str | None = None,
    on_trial: bool = False,
) -> Site:
    """The change is kept only if the guard advises "use", unless the user has `named` the adaptation.
    `on_trial`, it is kept though it isn't applied, so that a verdict can apply it."""
    count = len(support.images)
    unsuited = adaptation.unsuited(subject.norms, subject.task)
    if unsuited and not (adaptation.takes_reference and support.reference):
        unsuited += (
            " With a reference, of images on which it works, any model adapts." * adaptation.takes_reference
        )
        if named:
            raise UserError(f"{named} doesn't suit this model. {unsuited}")
        return Site(NO_CHANGE, count, "unusable", unsuited)
    is_own = adaptation is subject.own and not isinstance(adaptation, Online)
    # A paper's method was chosen for this run, and so counts as trained with it.
    guard = Guard(subject, support, adaptation.trained or (is_own and not adaptation.includes_guard))
    advice, reason = guard.verdict()
    if advice != "use" and not (named or (on_trial and len(guard.usable.images) > 1)):
        return Site(NO_CHANGE, count, advice, reason)
    given = support if named and len(guard.usable.images) < count else guard.usable
    if is_own:  # in one pass, as in its training
        given = replace(given, batch_size=count)
    change = adaptation.adapt(subject.norms, given)
    if advice == "use" and (objection := guard.objection(change, adaptation)):
        advice, reason = "unusable", objection
    is_kept = advice == "use" or named or (on_trial and change.is_finite())
    return Site(change if is_kept else NO_CHANGE, count, advice, reason, named)
