"""`train` says so when adapting hurts on its validation sites, and only then."""

import pytest
from tiny_runs import train_tiny

from mabn_fast.adaptation import guarded
from mabn_fast.adaptation.site import Change, Site


@pytest.mark.parametrize("gamma", [0, 1])
def test_a_site_that_erases_every_feature(images, tmp_path, monkeypatch, capsys, gamma):
    monkeypatch.setattr(
        guarded, "adapt", lambda subject, *_: Site(Change(gamma * subject.norms.table()), 4, "use", "")
    )
    results = train_tiny(images, tmp_path, "--method blend --joint-steps 40 --val-domains clip --splits val")
    before, after = (results["val"][row]["accuracy"] for row in ("no_adapt", "matched"))
    message = f"Adapting hurt on the validation sites: accuracy went from {before:.4f} to {after:.4f}"
    assert (
        (message in capsys.readouterr().out)
        == ("adapting_hurt" in results)
        == (after < before)
        == (not gamma)
    )
    assert gamma or "1 of 1 site: clip" in results["adapting_hurt"]
