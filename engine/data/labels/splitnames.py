"""What the name of a folder or table says about splits and storage, as in seg_train or part_2."""

import functools
import re

UNLABELLED = "unlabelled"  # set aside like a split, but none of the three
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "val", "validation", "dev", "tune", "tuning"), "valid"),
    **dict.fromkeys(("test", "testing", "test1"), "test"),
}
_KINDS = SPLITS | dict.fromkeys(
    ("pred", "predict", "prediction", "predictions", "unlabelled", "unlabeled"), UNLABELLED
)
_SPLIT = re.compile(rf"(?<![a-z])({'|'.join(_KINDS)})(?:set|data|images)?(?![a-z])", re.I)
_GENERIC = (
    r"(?:images?|imgs?|pictures|data|datasets?|files|inputs?|raw|archive|png|jpe?g|tiff?|dicom|"
    r"patches|tiles|slides|sets?|split)"
)
_NUMBERED = r"(?:part|batch|fold|folder|chunk|shard|dis[ck]|vol|volume|site|hospital|cent(?:er|re))"
_STORAGE = re.compile(rf"(?:{_GENERIC}[\W_]*)+\d*|\d+(?:\.\d+)?x|x\d+", re.I)
_STORAGE_SUFFIX = re.compile(
    rf"(?:(?:^|[\W_]+)(?:{_NUMBERED}(?:[\W_]*\d+|[\W_][a-z])|images?[\W_]*\d+))+$", re.I
)


@functools.lru_cache(maxsize=4096)
def parse(name: str) -> tuple[str, str]:
    """The one split that a name mentions, or "", and the rest of the name."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    kinds = {_KINDS[word.casefold()] for word in _SPLIT.findall(spaced)}
    if len(kinds) != 1:
        return "", name
    rest = without_storage(_SPLIT.sub("", spaced).strip("_-. "))
    return kinds.pop(), "" if rest.isdecimal() else rest


def exact(name: str) -> str:
    """The split of a name that says nothing else."""
    kind, rest = parse(name)
    return "" if rest else kind


@functools.lru_cache(maxsize=4096)
def without_storage(name: str) -> str:
    """The part of a name that could tell classes or patients apart: none of images_001 or 40X."""
    rest = _STORAGE_SUFFIX.sub("", name)
    return "" if _STORAGE.fullmatch(rest) else rest
