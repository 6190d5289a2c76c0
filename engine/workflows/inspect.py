"""A page about a data set, before any training."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from engine import assembly, recipes
from engine.config import Config
from engine.data import sources
from engine.data.labels import audit, splits, tables
from engine.data.labels.findings import one_by_one
from engine.data.sources import tabular
from engine.errors import UserError
from engine.evaluation.scored import origin
from engine.progress import Progress, quiet
from engine.reports import pages
from engine.reports.pictures import Gallery

_MOST_PLOTS = 36
_MOST_CLASSES_SHOWN = 20


def inspect(config: Config, output: Path, progress: Progress = quiet) -> list[audit.Finding]:
    """Faults that would stop training are shown here instead."""
    found, gaps = _find(config)
    inputs = assembly.inputs(config, tabular.features_of(found))
    data = inputs.load(found, False, progress)
    index, findings, gallery = data.index, [], inputs.gallery(data.index)
    if len(gaps):
        advice = "Training refuses them. The rest of this page leaves out their rows."
        headline = f"Cells that are empty or not numbers: {len(gaps):,}."
        findings.append(audit.Finding(headline, advice, gaps))
    try:
        if index["label"].nunique() < 2:
            raise UserError("There are fewer than two classes.")
        strata = assembly.targets(index).decision().strata
        split, method = splits.assign(index, config.part(splits.Splitting), strata)
        index, note = index.assign(split=split), f"Validation: {method}."
    except UserError as obstacle:
        findings.append(audit.Finding("This data cannot be trained on.", str(obstacle)))
        index, note = index.assign(split=index["split"].replace("", "all")), ""
    findings += audit.findings(index, data.skipped)
    note += f" Labels are from {origin(index, 'label')}."
    if groups := origin(index, "group"):
        note += f" Groups are from {groups}."
    note += "".join(f" Left out, {why}: {count:,}." for why, count in data.left_out.items())
    shown, name = findings, Path(config.data or config.config).name
    if config.shareable:  # a finding's advice may name examples too
        shown, name, note = [audit.Finding(own.headline, "") for own in findings], "The data", ""
    pages.write(
        output,
        "inspect.html",
        name=name,
        count=len(index),
        findings=shown,
        split_note=note,
        counts=_counts(index),
        margin=gallery.margin,
        sizes=_sizes(index.filter(["width", "height"])),
        samples={} if config.shareable else _samples(one_by_one(index), gallery),
        **_about_features(index, data.features),
    )
    return findings


def _find(config: Config) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The index, and the cells of a table that had to be left out of it."""
    try:
        return recipes.find(config), pd.DataFrame()
    except tables.BadCells as error:
        whole = error.table.cells.drop(error.faults["line"].unique())
        if whole.empty:
            raise
        return sources.find_rows(config, replace(error.table, cells=whole)), error.faults


def _counts(index: pd.DataFrame) -> pd.DataFrame:
    counts = one_by_one(index).groupby(["label", "split"]).size().unstack(fill_value=0)
    counts = counts[[name for name in ("train", "valid", "test", "all") if name in counts]]
    return counts.assign(share=counts.sum(axis=1) / len(index)).rename_axis("class").reset_index()


def _sizes(sizes: pd.DataFrame) -> pd.DataFrame:
    counts = sizes.value_counts().rename("images").reset_index() if sizes.size else sizes[:0]
    if len(counts) <= 8:
        return counts
    others = {"width": "other", "height": "", "images": counts["images"][8:].sum()}
    return pd.concat([counts[:8], pd.DataFrame([others])])


def _samples(index: pd.DataFrame, gallery: Gallery) -> dict[str, list[pages.Card]]:
    samples, each = {}, 12 if index["label"].nunique() <= 4 else 6
    for name, rows in list(index.groupby("label"))[:_MOST_CLASSES_SHOWN]:
        chosen = rows.sample(min(each, len(rows)), random_state=0)
        if any(shown := gallery.pictures(chosen["id"].tolist())):
            samples[str(name)] = list(map(pages.Card, chosen["id"], chosen["split"], shown))
    return samples


def _about_features(index: pd.DataFrame, features: tuple[str, ...]) -> dict[str, Any]:
    if not features:
        return {"features": []}
    from engine.reports import plots

    values = pd.DataFrame(tabular.values(index, features), columns=features, dtype=float)
    commonest = index["label"].value_counts().index[: plots.MOST_LINES]
    by_class = {label: values[index["label"] == label] for label in commonest}
    distributions = [
        plots.histograms(name, {label: own[name].to_numpy() for label, own in by_class.items()})
        for name in features[:_MOST_PLOTS]
    ]
    summary = values.describe().T.drop(columns="count").rename_axis("feature").reset_index()
    return {"features": summary[:1000], "distributions": distributions}
