"""From a Config to the engine's parts. The kinds of inputs, targets and network are chosen here."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from engine import recipes
from engine.config import Config
from engine.data import dataset
from engine.data.dataset import Dataset
from engine.data.labels import classes, findings, splits
from engine.data.pixels.slides import Tiling
from engine.data.sources import Source, tabular
from engine.errors import UserError
from engine.evaluation.holdout import Design, Holdout, held_out
from engine.inputs.annotated import AnnotatedTiles
from engine.inputs.bags import Bags
from engine.inputs.embedding import Embedder
from engine.inputs.kind import Fitting, Inputs
from engine.inputs.pictures import Pictures
from engine.inputs.rows import Rows
from engine.inputs.tiles import Tiles
from engine.progress import Progress
from engine.runs import folder, formats
from engine.runs.folder import Run
from engine.targets import Findings, OneClass, Targets

_OF_PIXELS = ("microns_per_pixel", "bit_depth", "window")
_OF_READING = ("cache_dir", "precision", "image_microns_per_pixel", "stride")


def inputs(config: Config, features: Sequence[str] = ()) -> Inputs:
    if features:
        return Rows(config.part(Source), config.verdict, tuple(features), config.drop_features)
    if config.drop_features:
        raise UserError("--drop_features applies to tables, and this data is images.")
    if not config.bags:
        return pictures(config)
    stated = (config.feature_width, config.features_from, config.tiles_per_image)
    encoder = functools.cache(functools.partial(embedder, config)) if config.encoder else None
    return Bags(config.part(Source), "mean", *stated, config.image_microns_per_pixel, encoder)


def pictures(config: Config) -> Pictures:
    return config.part(
        AnnotatedTiles if config.annotations else Tiles if config.tiles else Pictures
    )


def embedder(config: Config) -> Embedder:
    """Of `config.encoder`, which is a published network or a run."""
    from engine.runs import origins, weights
    from engine.training import devices, scoring

    devices.prepare()
    if folder.can_be_parent(path := Path(config.encoder)):
        run = folder.read(path)
        trained, origin, variables = recipes.of(run), origins.of(run), weights.read(path)
        if run.own_model or inputs(trained, run.features).recipe != "images":
            raise UserError(f"{path} cannot embed: it is none of patchjet's networks for images.")
        kept = {name: getattr(config, name) for name in (*_OF_READING, "image_size")}
        kept |= {n: getattr(config, n) or getattr(trained, n) for n in _OF_PIXELS}
        config, name = trained.replace(**kept, annotations="", unannotated=""), "a run"
    else:
        start = origins.Start(config.encoder, config.part(origins.Stated), "resnet18", "")
        variables, origin = start.weights(), start.origin()
        assert origin
        config, name = config.replace(model=origin.model, pretrained=config.encoder), origin.name
    config = config.replace(labelled_centre=0, skip_edges=False, bags=False, encoder="")
    model = classifier(config, config.part(Pictures), OneClass(("", "")), None, origin).headless()
    pooling = getattr(model.network.backbone, "pooling", "pooled")
    described = f"{Path(name).name} ({weights.checksum(variables)[:8]}, {pooling})"
    return Embedder(described, scoring.Scorer(model, [variables], 1), config.part(Tiling))


def targets(index: pd.DataFrame) -> Targets:
    if named := findings.of(index):
        return Findings(named)
    return OneClass(classes.classes_of(index["label"]))


def classifier(
    config: Config,
    taking: Inputs,
    targets: Targets,
    builder: Any = None,
    origin: Any = None,
    shape: tuple[int, ...] = (),
) -> Any:
    """`origin` describes the published weights that it starts from, and `shape` is its store's."""
    from engine.models import attention
    from engine.models.adapter import Adapted
    from engine.models.classifier import Classifier
    from engine.models.network import Architecture
    from engine.models.vit import ViT
    from engine.training.devices import compute_type

    if config.bags != (config.model in attention.MODELS) or (config.bags and builder):
        raise UserError(f"Bags, and only bags, take --model={' or '.join(attention.MODELS)}.")
    ours, outputs = config.part(Architecture), targets.outputs
    published = origin.backbone if origin else None
    if isinstance(published, ViT):
        published.require_whole_patches(config.crop or config.image_size, bool(config.crop))
    network = Adapted(builder(config, outputs)) if builder else ours.network(outputs, published)
    arithmetic = compute_type(config.precision), config.deterministic
    return Classifier(taking.preprocessing(shape), network, targets, *arithmetic)


def find(config: Config, run: Run | None = None) -> tuple[pd.DataFrame, Inputs]:
    """The index and its kind. A run whose labels an earlier release found keeps them."""
    if not run or run.read_as == formats.FORMAT:
        found = recipes.find(config)
        microns = config.microns_per_pixel or (0 if run else _parent(config).microns_per_pixel)
        kind = inputs(config.replace(microns_per_pixel=microns), tabular.features_of(found))
        return kind.completed(found), kind
    kind = inputs(config, run.features)
    try:
        found = kind.completed(recipes.find(config))
    except UserError:  # today's rules may have a question
        found = kind.find()
    return formats.labelled_as_stored(found, run.examples(), config.data), kind


def load(
    config: Config, found: pd.DataFrame, keep: bool, progress: Progress, fit: bool = True
) -> tuple[Dataset, Config]:
    """The data, and `config` with the scales that it left open. A begun run has its own."""
    plain = targets(found).decision()
    if "miss_cost" in config.open and not plain.about(config.positive_class).positive:
        config = config.replace(miss_cost=1)  # a recipe's has no class to apply to
    kind, design = inputs(config, tabular.features_of(found)), config.part(Design)
    decision = design.decision(plain, kind.rules if kind.by_verdict else ())

    def trained_on(index: pd.DataFrame) -> np.ndarray:
        split = splits.assign(index, design.splitting, decision.strata)[0]
        return split != "test" if config.folds else split == "train"  # folds predict together

    parent = _parent(config) if fit else Config()
    fitting = Fitting(lambda own: own.load(found, keep, progress), vars(parent), trained_on)
    data, fitted = kind.fit(found, fitting) if fit else (fitting.load(kind), {})
    dataset.tolerate(data.skipped, len(data.index), progress)
    return data, config.replace(**fitted)


def _parent(config: Config) -> Config:
    inherits = config.pretrained and folder.can_be_parent(Path(config.pretrained))
    return recipes.of(folder.read(Path(config.pretrained))) if inherits else Config()


def holdout(config: Config, data: Dataset, begun: Run | None = None) -> Holdout:
    kind, stored = inputs(config, data.features), None
    if begun and begun.read_as < formats.FORMAT:
        examples = formats.split_as_stored(data.index, begun.examples(), begun.path)
        stored = examples, begun.split_method
    elif config.keep_split:
        earlier, fold = begun or folder.read(Path(config.pretrained)), config.only("folds", "fold")
        if config.folds and fold != recipes.of(earlier).only("folds", "fold"):
            raise UserError("--keep_split takes one run's split. Leave out --folds.")
        stored = folder.with_its_split(earlier, data.index), earlier.split_method
    plain = targets(data.index).decision()
    return held_out(data, config.part(Design), plain, kind.rules, kind.by_verdict, stored)
