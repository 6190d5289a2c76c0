"""What lies among the data without being data: system files, documents and patchjet's outputs."""

import re

import pandas as pd

HIDDEN = re.compile(r"\.|(__MACOSX|Thumbs\.db|desktop\.ini)$", re.IGNORECASE)
# Anything else counts as an image, so that an odd extension is decoded or reported.
NOT_IMAGES = (
    r"(?i)(?:\.(?:csv|tsv|txt|md|jsonl?|geojson|xml|ya?ml|html?|pdf|rtf|docx?|xlsx?|parquet|py|"
    r"ipynb|sh|log|zip|gz|tar|h5|hdf5|npy|npz|ini|dat|safetensors|onnx|pth?|pkl)|"
    r"(?:^|/)(?:readme|licen[cs]e))$"
)
_SIGNATURES = (  # the files by which a run, a sweep, a baseline or shards are known
    ("digests.npy", "config.json"),
    ("sweep.json",),
    ("baseline.json",),
    ("runs.csv", "results.csv"),
    ("patchjet.json",),
)
_CACHE = r"(?:^|/)patchjet/(?:pixels|unpacked|arrays|shards|generated|benchmark|jax|weights)/"


def without_outputs(listing: pd.DataFrame) -> pd.DataFrame:
    """Without the sub-folders that patchjet wrote."""
    ids = listing["id"]
    documents = set(ids[ids.str.contains(r"\.(?:npy|json|csv|geojson)$")].tolist())
    folders = tuple(
        folder + "/"
        for folder in {name.rpartition("/")[0] for name in documents}
        if any(all(f"{folder}/{name}" in documents for name in names) for names in _SIGNATURES)
    )
    maps = [  # tile scores, since a folder called *_tiles may as well be the user's
        stem + suffix
        for stem in {name.removesuffix(".geojson") for name in documents}
        if "_tiles/" in stem and {f"{stem}.csv", f"{stem}.geojson"} <= documents
        for suffix in (".csv", ".geojson", ".png")
    ]
    own = ids.str.contains(_CACHE) | ids.isin(maps)
    if folders:
        own |= ids.str.startswith(folders)
    return listing[~own].reset_index(drop=True)
