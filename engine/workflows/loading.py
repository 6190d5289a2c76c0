"""From settings to a data set, with the settings that are fitted to it."""

from pathlib import Path

import pandas as pd

from engine.config import Config
from engine.data import dataset, files, sources
from engine.data.dataset import Dataset
from engine.data.labels import classes, splits
from engine.data.pixels import depth, slides
from engine.data.pixels.cache import Decoding
from engine.data.sources import tabular
from engine.errors import UserError, some
from engine.progress import Progress, quiet
from engine.runs import folder
from engine.runs.folder import Run
from engine.runs.formats import FORMAT
from engine.workflows import recipes

FITTED = ("bit_depth", "microns_per_pixel", "resize")


def find(config: Config, run: Run | None = None) -> pd.DataFrame:
    """The index. A run whose labels were found by an earlier release's rules keeps them."""
    if not run or run.read_as == FORMAT:
        return recipes.find(config)
    stored = run.examples()[["id", "label", "group"]]
    try:
        found = recipes.find(config)
    except UserError:  # today's rules may have a question
        found = unlabelled(config, run)
    require_all(stored["id"], found, config.data)
    if run.features:
        values = tabular.values(with_features(found, config, run), run.features)
        columns = {tabular.FEATURE + n: v for n, v in zip(run.features, values.T, strict=True)}
        found = found.filter(["id", "split"]).assign(**columns)
    located = found.drop(columns=["label", "group"], errors="ignore").drop_duplicates("id")
    sources_of = dict.fromkeys(("label_source", "group_source"), "the run's split.csv")
    return stored.merge(located, on="id").assign(**sources_of, left_out="")


def unlabelled(config: Config, run: Run) -> pd.DataFrame:
    if run.features:
        found = tabular.with_features(sources.read_table(config), run.features, config.id_column)
    else:
        found = sources.find_unlabelled(config)
    return found if "split" in found else found.assign(split="")


def with_features(found: pd.DataFrame, config: Config, run: Run) -> pd.DataFrame:
    """With those of the run's features that have another role in this table."""
    if set(run.features) <= set(tabular.features_of(found)):
        return found
    known = found.drop(columns=[tabular.FEATURE + name for name in tabular.features_of(found)])
    return known.merge(unlabelled(config, run).drop(columns="split").drop_duplicates("id"))


def require_all(ids: pd.Series, found: pd.DataFrame, source: str) -> None:
    if len(gone := ids[~files.among(ids, found["id"])]):
        raise UserError(f"{len(gone):,} examples of the run are not in {source}: {some(gone)}.")


def load(
    found: pd.DataFrame, config: Config, keep_pixels: bool, progress: Progress, fit: bool = True
) -> tuple[Dataset, Config]:
    """The data, and `config` with those of FITTED that were left open. A begun run has its own."""
    positive = classes.positive_of(classes.classes_of(found["label"]), config.positive_class)
    needs = {
        "--target_recall": config.target_recall,
        "--miss_cost": config.miss_cost != 1,
        f"--verdict={config.verdict}": config.tiles and config.verdict in ("max", "top"),
    }
    for flag in (flag for flag, needed in needs.items() if needed and not positive):
        names = some(classes.classes_of(found["label"]), 10)
        raise UserError(f"{flag} needs --positive_class, which is the disease among {names}.")
    earlier = Path(config.pretrained)
    parent = recipes.of(folder.read(earlier)) if fit and _is_run(config.pretrained) else Config()
    if fit and config.tiles and not config.microns_per_pixel:
        labelled = files.locations(found[found["label"] != ""])
        microns = parent.microns_per_pixel or slides.common_resolution(
            labelled, config.part(slides.Tiling)
        )
        config = config.replace(microns_per_pixel=microns)
    data = dataset.survey(found, config.part(Decoding), keep_pixels, progress)
    if fit and not config.bit_depth:
        if data.index["brightest"].any():
            dataset.tolerate(data.skipped, len(data.index), quiet)
            config = config.replace(bit_depth=_fitted_depth(data.index, config, positive))
            data = dataset.survey(found, config.part(Decoding), keep_pixels, progress)
        else:
            config = config.replace(bit_depth=parent.bit_depth)
    dataset.tolerate(data.skipped, len(data.index), progress)
    return data, _at_parents_scale(config, parent, data.index)


def _is_run(pretrained: str) -> bool:
    return bool(pretrained) and folder.is_run(Path(pretrained))


def _fitted_depth(index: pd.DataFrame, config: Config, positive: str) -> int:
    """Folds share one, so that their models can predict together."""
    split = splits.assign(index, config.part(splits.Splitting), positive)[0]
    return depth.fitted_depth(
        index["brightest"][split != "test" if config.folds else split == "train"]
    )


def _at_parents_scale(config: Config, parent: Config, index: pd.DataFrame) -> Config:
    """Patches are at the parent's resolution, unless it takes them as they are and we resize."""
    if config.microns_per_pixel or not parent.microns_per_pixel:
        return config
    fixed = parent.tiles or parent.resize == "none"
    if fixed and (index[["height", "width"]] != config.image_size).any(axis=None):
        return config
    resize = "none" if fixed else config.resize
    return config.replace(microns_per_pixel=parent.microns_per_pixel, resize=resize)
