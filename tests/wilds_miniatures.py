"""Simulated miniatures of the benchmarks in their real on-disk layouts, awkward details included.

Brightness follows the label, so a small network can learn them. Each domain adds its own tint.
"""

import csv
import itertools

import numpy as np
import pandas as pd
from PIL import Image

FOLDERS = {
    "iwildcam": "iwildcam_v2.0",
    "camelyon17": "camelyon17_v1.0",
    "rxrx1": "rxrx1_v1.0",
    "fmow": "fmow_v1.1",
    "poverty": "poverty_v1.1",
    "domainnet": "domainnet_v1.0",
}


def write_miniature(name, root):
    """Write ROOT/<name>_v<version>. DomainNet needs a target, such as "sketch"; every fold works."""
    folder = root / FOLDERS[name]
    folder.mkdir(parents=True)
    (folder / f"RELEASE_{folder.name.split('_')[1]}.txt").touch()
    _WRITERS[name](folder, np.random.default_rng(0))


def _save(path, label, domain, rng, shape=(16, 16), mode="RGB"):
    tint = np.random.default_rng(domain).uniform(0, 40, 3)
    pixels = 20 + 70 * label + tint + rng.uniform(0, 40, (*shape, 3))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).convert(mode).save(path)


def _iwildcam(folder, rng):
    """Cameras of 1 to 12 images, in no order. Night shots are greyscale, and widths differ."""
    cameras = {
        "train": {0: 12, 3: 9, 4: 3, 7: 1},
        "id_val": {0: 3, 3: 2},
        "id_test": {0: 3, 4: 2},
        "val": {1: 6, 5: 4},
        "test": {2: 8, 6: 5, 8: 1},
    }
    shots = [(split, at) for split, own in cameras.items() for at, count in own.items() for _ in range(count)]
    rows = []
    for sequence, index in enumerate(rng.permutation(len(shots))):
        (split, location), y = shots[index], index % 3
        filename = f"{rng.bytes(4).hex()}-21bc-11ea-a13a-137349068a90.jpg"
        _save(folder / "train" / filename, y, location, rng, (16, 20 + location), "RGB" if index % 4 else "L")
        rows.append((split, location, 7 * location, sequence, y, "2013-05-24 17:09:11.000", filename))
    columns = ["split", "location_remapped", "location", "sequence_remapped", "y", "datetime", "filename"]
    pd.DataFrame(rows, columns=columns).to_csv(folder / "metadata.csv")


def _camelyon17(folder, rng):
    """Patients keep their leading zeros. The split column says only 0 or 1: wilds splits by hospital."""
    rows = []
    for center, node, number in itertools.product(range(5), range(2), range(6)):
        patient, x, y, tumor = f"{20 * center + 4:03}", 96 * number, 3328, number % 2
        slide = f"patient_{patient}_node_{node}"
        _save(folder / "patches" / slide / f"patch_{slide}_x_{x}_y_{y}.png", tumor, center, rng, mode="RGBA")
        rows.append((patient, node, x, y, tumor, 10 * center + node, center, int(number == 5)))
    columns = ["patient", "node", "x_coord", "y_coord", "tumor", "slide", "center", "split"]
    pd.DataFrame(rows, columns=columns).to_csv(folder / "metadata.csv")


def _rxrx1(folder, rng):
    """Each well is imaged at two sites. In training experiments, the second site is wilds' id_test."""
    experiments = {
        "HEPG2-01": "train",
        "HEPG2-08": "val",
        "HEPG2-09": "test",
        "HUVEC-01": "train",
        "HUVEC-18": "test",
        "RPE-01": "train",
        "RPE-08": "val",
    }
    rows = []
    for (number, name), plate, sirna, site in itertools.product(
        enumerate(experiments), (1, 2), range(3), (1, 2)
    ):
        well = f"B{sirna + 2:02}"
        _save(folder / "images" / name / f"Plate{plate}" / f"{well}_s{site}.png", sirna, number, rng)
        rows.append((name.split("-")[0], experiments[name], name, plate, well, site, sirna))
    columns = ["cell_type", "dataset", "experiment", "plate", "well", "site", "sirna_id"]
    pd.DataFrame(rows, columns=columns).to_csv(folder / "metadata.csv", index=False)


def _fmow(folder, rng):
    """Timestamps in two formats, a country in no region, unused rows, and "seq" rows that have no image."""
    countries = {"USA": "Americas", "KEN": "Africa"}
    pd.DataFrame(countries.items(), columns=["alpha-3", "region"]).to_csv(
        folder / "country_code_mapping.csv", index=False
    )
    periods = [("seq", 2010), ("train", 2002), ("train", 2012), ("val", 2012), ("test", 2012)]
    periods += [("val", 2014), ("test", 2017), ("train", 2017)]
    rows = []
    for (at, country), (split, year), y in itertools.product(
        enumerate([*countries, "KO-"]), periods, range(3)
    ):
        if split != "seq":
            _save(folder / "images" / f"rgb_img_{len(rows)}.png", y, at, rng)
        timestamp = f"{year}-07-05T10:31:24{'.123' if y == 1 else ''}Z"
        rows.append((split, ["airport", "barn", "zoo"][y], timestamp, country))
    columns = ["split", "category", "timestamp", "country_code"]
    pd.DataFrame(rows, columns=columns).to_csv(folder / "rgb_metadata.csv", index=False)


def _poverty(folder, rng):
    """One country from each fold's test set. wilds gives 2,000 source rows to id_val and id_test first."""
    countries = ["angola", "benin", "cameroon", "nigeria", "kenya"]
    wealth = np.linspace(-1, 2, 13)
    (folder / "images").mkdir()
    rows = []
    for row, (_, country) in enumerate(itertools.product(range(680), countries)):
        path, level = folder / "images" / f"landsat_poverty_img_{row}.npz", row % len(wealth)
        if row == level:
            np.savez_compressed(path, x=(wealth[level] + rng.normal(0, 0.3, (8, 12, 12))).astype(np.float32))
        else:  # links keep thousands of files quick to write
            path.hardlink_to(path.with_name(f"landsat_poverty_img_{level}.npz"))
        rows.append((wealth[level], country, 2011, row % 2 == 0))
    columns = ["wealthpooled", "country", "year", "urban"]
    pd.DataFrame(rows, columns=columns).to_csv(folder / "dhs_metadata.csv", index=False)


def _domainnet(folder, rng):
    """Text is quoted and numbers aren't. Quickdraw alone comes as PNG."""
    domains = ["clipart", "infograph", "painting", "quickdraw", "real", "sketch"]
    categories = ["aircraft_carrier", "airplane", "alarm_clock"]
    rows = []
    for (at, domain), (y, category), number in itertools.product(
        enumerate(domains), enumerate(categories), range(5)
    ):
        path = f"{domain}/{category}/{domain}_{y:03}_{number:06}.{'png' if domain == 'quickdraw' else 'jpg'}"
        _save(folder / path, y, at, rng, (16 + number, 16))
        rows.append((path, domain, "train" if number < 3 else "test", category, y))
    table = pd.DataFrame(rows, columns=["image_path", "domain", "split", "category", "y"])
    table.to_csv(folder / "metadata.csv", index=False, quoting=csv.QUOTE_NONNUMERIC)


_WRITERS = {
    "iwildcam": _iwildcam,
    "camelyon17": _camelyon17,
    "rxrx1": _rxrx1,
    "fmow": _fmow,
    "poverty": _poverty,
    "domainnet": _domainnet,
}
