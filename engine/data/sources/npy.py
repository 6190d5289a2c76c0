"""Images in NumPy's files, in an .npz or a folder: `images`, with `labels`, `groups` and `splits`.

A name may begin with its split, as MedMNIST's `train_images` and `val_labels` do.
"""

from typing import Any

import numpy as np
import pandas as pd

from engine.data import files
from engine.data.labels import findings, names, splitnames
from engine.errors import UserError, some

IMAGES = r"(?:^|[/_])images\.npy$"
_CHANNELS = ((), (1,), (3,))


def find(listing: pd.DataFrame, cache_dir: str) -> pd.DataFrame:
    """One row per image, with the id ROW or SPLIT_ROW."""
    by_id = {location.id: location for location in files.locations(listing)}
    found = files.named(listing, IMAGES)["id"].tolist()
    if len(sets := {name.rpartition("/")[0] for name in found}) > 1:
        raise UserError(f"There are arrays in {some(sorted(sets))}. Give one of them as --data.")

    def local(name: str) -> files.Location:
        return files.of_file(files.local_path(by_id[name], cache_dir), name)._replace(kind="npy")

    parts, named = [], set[tuple[str, ...]]()
    for name in found:
        stored, start = local(name), name[: -len("images.npy")]
        images, prefix = files.mapped(stored), start.rpartition("/")[2]
        if images.dtype.kind not in "buif" or images.ndim < 3 or images.shape[3:] not in _CHANNELS:
            raise UserError(
                f"{name} holds {images.dtype} {list(images.shape)}, not numbers [N, H, W] or "
                "[N, H, W, 1 or 3]. Volumes cannot be used."
            )
        paths = {role: f"{start}{role}s.npy" for role in ("label", "group", "split")}
        given = {role: files.mapped(local(path)) for role, path in paths.items() if path in by_id}
        beside = {role: described(role, values, len(images)) for role, values in given.items()}
        named.add(findings_of(given.get("label", ())))
        texts = {"label": "", "group": "", "split": _split(prefix)} | beside
        columns = stored._replace(size=images[:1].nbytes)._asdict() | texts
        columns["offset"] = np.arange(len(images))
        columns["id"] = pd.Series([f"{prefix}{row}" for row in range(len(images))], dtype=str)
        parts.append(pd.DataFrame(columns))
    index = pd.concat(parts, ignore_index=True)
    index["label"] = names.merged(index["label"].to_numpy(object))
    if most := max(named, key=len):
        index[findings.COLUMN] = "|".join(most)
    return index.assign(label_source="the arrays", group_source="the arrays")


def described(role: str, values: Any, count: int) -> np.ndarray:
    """The label, group or split of each of `count` examples, as text."""
    try:
        table = pd.DataFrame(values)
    except (TypeError, ValueError):
        raise UserError(f"Give the {role}s as one value for each example.") from None
    if len(table) != count or (table.shape[1] != 1 and role != "label"):
        raise UserError(f"There are {count:,} examples, but the {role}s are {list(table.shape)}.")
    if table.shape[1] != 1:
        return _findings(table)
    cells = table.iloc[:, 0].astype(str).fillna("").str.strip()
    texts = names.each({"label": names.label, "group": names.group, "split": _split}[role], cells)
    for odd in cells[(texts == "") & (cells != "")][:1] if role == "split" else ():
        raise UserError(f"The split {odd} is not train, valid or test.")
    return texts


def findings_of(labels: Any) -> tuple[str, ...]:
    """The names of several columns, unless each row has just one of them, as classes do."""
    table = pd.DataFrame(labels)
    several = table.shape[1] > 1 and (table.sum(axis=1) != 1).any()
    return tuple(map(str, table.columns)) if several else ()


def _split(name: str) -> str:
    return splitnames.SPLITS.get(splitnames.parse(name)[0], "")


def _findings(table: pd.DataFrame) -> np.ndarray:
    """Columns of 0 and 1, under their names or numbers."""
    if not table.isin([0, 1]).all(axis=None):
        raise UserError("Labels in several columns are findings, and must all be 0 or 1.")
    return findings.texts(table.to_numpy(np.int8), list(map(str, table.columns)))
