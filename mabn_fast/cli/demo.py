"""How the demo ends: a picture of what adapting did, some of its images as files, and what to try next."""

import shlex

from mabn_fast.engine import write_atomically
from mabn_fast.runs.folder import RunFolder

_CAMERAS, _SHOWN = 4, 12  # the first of the test split, whatever they show


def is_demo(run: RunFolder) -> bool:
    settings = run.settings()
    has_data = settings.source.data or settings.source.dataset
    return (
        not has_data and "matched" in run.results().get("test", {}) and settings.method.adapts_on == "support"
    )


def conclude(run: RunFolder) -> list[str]:
    """Returns what to say."""
    from torchvision.transforms.functional import to_pil_image  # no other run needs these

    from mabn_fast import load
    from mabn_fast.data.demo import open_demo
    from mabn_fast.reports.before_after import answers_strip, stacked

    adapter, dataset, strips = load(run.path, "cpu"), open_demo(32), []
    picture, cameras = run.path / "before-after.png", run.path / "cameras"
    for number, rows in [*dataset.by_domain("test").items()][:_CAMERAS]:
        name, truth = dataset.domains[number], [dataset.classes[label] for label in dataset.labels[rows]]
        images = [to_pil_image(dataset.read(row)) for row in rows.tolist()]
        for place, (image, label) in enumerate(zip(images, truth, strict=True)):
            (cameras / name / label).mkdir(parents=True, exist_ok=True)
            image.save(cameras / name / label / f"{place}.png")
        site = adapter.adapt_to(images, adapter.served.support, None, print)
        answers = {
            "before adapting": adapter.predict(images[:_SHOWN]),
            "after adapting": adapter.predict(images[:_SHOWN], site),
        }
        strips.append(answers_strip(f"simulated {name}", images[:_SHOWN], truth[:_SHOWN], answers))
    write_atomically(picture, stacked(strips))
    return [
        f"{picture} shows digits from {_CAMERAS} new cameras, with the answers before and after adapting.",
        f"Wrong answers are red. The images are in {cameras}.",
        "Next, score each camera, as you would your own sites:",
        f"    {shlex.join(['mabn-fast', 'score', str(run.path), str(cameras), '--each-site'])}",
    ]
