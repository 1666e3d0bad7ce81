"""What each row of the results means, in a phrase that stands alone."""

_MEANINGS = {
    "joint": "not adapted, before meta-training",
    "no_adapt": "not adapted",
    "matched": "adapted to each domain, without its labels",
    "deployed": "adapted only where that looks safe, as predict --each-site does",
    "mismatched": "for comparison: adapted to the wrong domain",
    "adabn": "for comparison: AdaBN, which takes each domain's batch statistics",
    "single_class": "adapted to images of one class",
    "stream_shuffled": "one domain after another, with no reset",
    "stream_sorted": "one domain after another, class by class, with no reset",
    "half_no_adapt": "half of each domain, unadapted",
    "half_adabn": "half of each domain, with AdaBN",
    "target_labels_classifier": "half of each domain; the classifier USES TEST LABELS of the rest",
    "target_labels_norms": "half of each domain; tuning the norms USES TEST LABELS of the rest",
    "target_labels_first_conv": "half of each domain; the first convolution USES TEST LABELS of the rest",
}


def meaning(row: str) -> str:
    """Empty for a row that this release doesn't make."""
    kind, _, size = row.partition("_")
    if kind == "support" and size.isdecimal():
        return f"adapted to {size} image{'s' * (size != '1')} of each domain"
    return _MEANINGS.get(row, "")
