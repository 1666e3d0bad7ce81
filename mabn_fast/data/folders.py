"""Datasets laid out as ROOT/domain/class/image."""

from pathlib import Path

from mabn_fast.data.dataset import counted, some
from mabn_fast.data.images import is_image, visible_files
from mabn_fast.data.listing import SPLITS, Listing, clean_name
from mabn_fast.errors import UserError


def list_folders(root: Path) -> Listing:
    listing = Listing(source=root, root=root, files=[], labels=[], domains=[])
    others, misplaced = [], []
    for name in visible_files(root):
        if not is_image(name):
            others.append(name)
        elif name.count("/") < 2:
            misplaced.append(name)
        else:
            domain, label, _ = name.split("/", 2)
            listing.files.append(name)
            listing.domains.append(clean_name(domain))
            listing.labels.append(clean_name(label))

    if not listing.files:
        message = f"No images laid out as {root}/DOMAIN/CLASS/IMAGE"
        if found := misplaced or others:
            message += f"; found {some(found, 3)}"
        if manifests := [name for name in others if name.lower().endswith((".csv", ".json"))]:
            message += f". To use a manifest, pass the file itself: --data {root / manifests[0]}"
        raise UserError(message)
    for name in listing.files:  # DOMAIN/train/CLASS/IMAGE and train/DOMAIN/CLASS/IMAGE are common layouts
        for folder, role in zip(name.split("/"), ("domain", "class"), strict=False):
            if folder.strip().lower() in SPLITS and name.count("/") > 2:
                raise UserError(
                    f"'{folder}' in {root / name} looks like a split, but would be read as a {role}. "
                    "Lay images out as DOMAIN/CLASS/IMAGE, or list them in a manifest with a split column"
                )
    if others:
        listing.notes.append(f"Skipped {counted(len(others), 'file')} of other kinds: {some(others)}")
    if misplaced:
        listing.notes.append(
            f"Warning: skipped {counted(len(misplaced), 'image')} outside any class folder: {some(misplaced)}"
        )
    return listing
