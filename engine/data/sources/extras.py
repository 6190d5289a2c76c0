"""Images that are not examples: masks, and the second copy in an archive nested in itself."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pandas as pd

from engine.data import files
from engine.data.labels import splitnames

MASKS, COPIES = "masks", "copies in a nested folder"

_WORD = r"(?:masks?|seg|segmentation|gt|labels?|anno|annotations?|superpixels|contours?)"
_MASK_FILE = re.compile(rf"(?:[_ .-]{_WORD}|mask)(?:[_ -]?\d+)?$|^{_WORD}[_ -]")
_MASK_FOLDER = re.compile(rf"mask|segmentation|annotation|ground.?truth|(^|/){_WORD}(/|$)")
_ANY_MASK = "mask|seg|gt|label|anno|superpixels|contour|truth"
_SUFFIXED = r"(.*)([_-][A-Za-z]+)\.\w+$"
_MOST_MASK_LEVELS = 8
_IMAGE_WORD = re.compile(r"[_ .-](?:image|img)$|^(?:image|img)[_ -]")


def reasons(images: pd.DataFrame) -> np.ndarray:
    """MASKS, COPIES or "" for each image."""
    found = np.full(len(images), "", object)
    paths = images["id"].tolist()
    found[_copies(images, paths)] = COPIES
    if images["id"].str.contains(_ANY_MASK, case=False).any():
        found[_masks(paths)] = MASKS
    if images["id"].str.count(_SUFFIXED).any():
        found[_drawn(images, paths)] = MASKS
    return found


def _masks(paths: list[str]) -> list[int]:
    """Files that are named like masks, wherever at least half of them have a partner image."""
    wrapper = len(os.path.commonpath([path.rpartition("/")[0].lstrip("/") for path in paths]))
    suspects, partners = defaultdict(list), set()
    for position, path in enumerate(paths):
        folder, _, name = path[wrapper:].lower().rpartition("/")
        stem = name.rpartition(".")[0] or name
        plain = _MASK_FILE.sub("", stem)
        in_masks = bool(_MASK_FOLDER.search(folder))
        if in_masks or plain != stem:
            suspects[in_masks, plain != stem].append((position, plain))
        else:
            partners |= {stem, _IMAGE_WORD.sub("", stem)}
    return [
        position
        for alike in suspects.values()
        if 2 * sum(plain in partners for _, plain in alike) >= len(alike)
        for position, _ in alike
    ]


def _drawn(images: pd.DataFrame, paths: list[str]) -> list[int]:
    """Files such as 7-d.bmp beside 7.bmp, if a sample of those with their suffix has few levels."""
    from engine.data.pixels import decode

    stems, by_suffix = {path.rpartition(".")[0] for path in paths}, defaultdict(list)
    for position, path in enumerate(paths):
        if (parts := re.match(_SUFFIXED, path)) and parts[1] in stems:
            by_suffix[parts[2]].append(position)

    def is_flat(location: files.Location) -> bool:
        try:
            return len(np.unique(decode.read_raw(location)[::4, ::4])) <= _MOST_MASK_LEVELS
        except decode.Unreadable:
            return False

    samples = ((own, files.locations(images.iloc[own[:5]])) for own in by_suffix.values())
    return [position for own, sample in samples if all(map(is_flat, sample)) for position in own]


def _copies(images: pd.DataFrame, paths: list[str]) -> list[int]:
    """Files that a shallower folder of a like path holds too, by name, size and sampled bytes."""
    names = [path.rpartition("/")[2] for path in paths]
    if len(set(names)) == len(names):
        return []
    held: dict[tuple[str, ...], dict[tuple[str, int], int]] = defaultdict(dict)
    for position, (path, size) in enumerate(zip(paths, images["size"].tolist(), strict=True)):
        held[tuple(path.split("/")[:-1])][names[position], size] = position
    first = {tuple(map(str.casefold, folder)): folder for folder in sorted(held, reverse=True)}
    depths, copies = set(map(len, held)), []
    for folder, own in held.items():
        for shorter, must_be_whole in _shortened(tuple(map(str.casefold, folder)), depths):
            if first.get(shorter, folder) == folder:
                continue
            other = held[first[shorter]]
            pairs = [(own[key], other[key]) for key in own if key in other]
            enough = len(other) if must_be_whole else 1
            if len(pairs) >= enough and _are_identical(images, pairs[:: len(pairs) // 3 + 1]):
                copies += [copy for copy, _ in pairs]
    return copies


def _shortened(folder: tuple[str, ...], depths: set[int]) -> Iterator[tuple[tuple[str, ...], bool]]:
    """The path itself, and without each run of folders. A last folder may be a file's class."""
    yield folder, False
    for cut in (len(folder) - depth for depth in depths if depth < len(folder)):
        for start in range(len(folder) - cut + 1):
            rest = folder[:start] + folder[start + cut :]
            if all(name in rest or not splitnames.exact(name) for name in folder):
                yield rest, start + cut == len(folder)


def _are_identical(images: pd.DataFrame, pairs: list[tuple[int, int]]) -> bool:
    def start(position: int) -> bytes:
        location = files.Location(*(images[name].iat[position] for name in files.Location._fields))
        return files.read_bytes(location._replace(size=min(location.size, 1 << 20)))

    try:
        return all(start(one) == start(other) for one, other in pairs)
    except files.READ_ERRORS:  # decoding will name the file
        return False
