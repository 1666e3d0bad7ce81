"""The default adaptation on bare norms and batches, as `Adapter` reaches it."""

from mabn_fast.adaptation import guarded
from mabn_fast.adaptation.protocol import Support
from mabn_fast.adaptation.registry import DEFAULT
from mabn_fast.adaptation.subject import Subject


def support_of(batches):
    return Support([image for batch in batches for image in batch], max(len(batches[0]), 1))


def by_default(norms, batches):
    return guarded.adapt(Subject(norms), support_of(batches), DEFAULT)


def blended_table(norms, batches):
    """Whatever the guard would say."""
    return DEFAULT.adapt(norms, support_of(batches)).table
