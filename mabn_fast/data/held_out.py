"""Validating on whole source domains, which are then as new to the model as the test domains are."""

from collections.abc import Sequence

import torch

from mabn_fast.data.dataset import Dataset, some
from mabn_fast.data.listing import clean_name
from mabn_fast.errors import UserError


def validate_on(dataset: Dataset, names: Sequence[str]) -> None:
    """These domains become the whole of "val". The others' training images stay as they were."""
    sources = {dataset.domains[domain]: domain for domain in dataset.by_domain("train")}
    for name in names:
        if clean_name(name) not in sources:
            raise UserError(
                f"--val-domains: '{name}' is not a source domain. Those are {some([*sources], 20)}."
            )
    held = torch.isin(dataset.domain_of, torch.tensor([sources[clean_name(name)] for name in names]))
    train = dataset.splits["train"]
    if held[train].all():
        raise UserError("--val-domains leaves no source domain to train on.")
    labelled = torch.cat([train, dataset.splits["val"]]).sort().values
    dataset.splits |= {"train": train[~held[train]], "val": labelled[held[labelled]]}
