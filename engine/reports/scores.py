"""The parts of a page that come from a table of predictions."""

from typing import Any

import numpy as np
import pandas as pd

from engine.evaluation import curves
from engine.evaluation.predictions import Decision
from engine.evaluation.scored import Scored, cautions
from engine.reports import plots
from engine.reports.pages import Card
from engine.reports.pictures import Gallery

_CARDS = 12
_KINDS_OF_MISTAKE = 6
_MOST_IN_A_TABLE = 12  # classes


def sections(scored: Scored, scores: dict[str, Any], gallery: Gallery) -> dict[str, Any]:
    table, decision = scored.table, scored.decision
    many = len(decision.classes) > _MOST_IN_A_TABLE
    per_class = pd.DataFrame(scores["per_class"]).T.astype(float).astype({"examples": int})
    per_class = per_class.rename_axis("class").reset_index()
    return {
        "scores": scores,
        "classes": decision.classes,
        "curves": _curves(table, decision),
        "confusion_plot": plots.confusion(np.array(scores["confusion"])) if many else None,
        "per_class": per_class.nsmallest(20, "f1") if many else per_class,
        "worst_groups": _worst_groups(table),
        "mistakes": _mistakes(table, decision, gallery),
        "margin": gallery.margin,
        "cautions": cautions(scores),
    }


def _curves(table: pd.DataFrame, decision: Decision) -> list[plots.Plot]:
    counts = table["label"].value_counts()
    shown = [decision.positive] if decision.positive else counts.index[: plots.MOST_LINES]
    pairs = {
        name: ((table["label"] == name).to_numpy(), table[f"p_{name}"].to_numpy())
        for name in shown
        if 0 < counts.get(name, 0) < len(table)
    }
    kinds = (
        ("ROC", "1 - specificity", "sensitivity", curves.roc),
        ("Precision and recall", "recall", "precision", curves.precision_recall),
        ("Calibration", "predicted probability", "observed share", curves.calibration),
    )
    return [
        plots.lines(title, x, y, {n: curve(*p) for n, p in pairs.items()}, True, y != "precision")
        for title, x, y, curve in kinds
        if pairs
    ]


def _worst_groups(table: pd.DataFrame) -> pd.DataFrame:
    grouped = table[table["group"] != ""]
    wrong = (grouped["label"] != grouped["prediction"]).groupby(grouped["group"])
    rows = wrong.agg(examples="size", mistakes="sum").assign(accuracy=1 - wrong.mean())
    return rows[rows["mistakes"] > 0].nlargest(10, "mistakes").reset_index()


def _mistakes(table: pd.DataFrame, decision: Decision, gallery: Gallery) -> dict[str, list[Card]]:
    """Missed cases first, since they are the worse error."""
    wrong = table[table["label"] != table["prediction"]]
    kinds = wrong.value_counts(["label", "prediction"]).index.tolist()
    kinds.sort(key=lambda kind: kind[0] != decision.positive)
    galleries = {}
    for label, called in kinds[:_KINDS_OF_MISTAKE]:
        rows = wrong[(wrong["label"] == label) & (wrong["prediction"] == called)]
        title = f"Class {label} predicted as {called} ({len(rows):,} in all)"
        galleries[title] = cards(rows.nlargest(_CARDS, f"p_{called}"), called, gallery)
    return galleries


def cards(rows: pd.DataFrame, name: str, gallery: Gallery) -> list[Card]:
    ids = rows["id"].tolist()
    captions = [f"p({name}) = {p:.3f}" for p in rows[f"p_{name}"]]
    return list(map(Card, ids, captions, gallery.pictures(ids)))


def prediction_galleries(table: pd.DataFrame, gallery: Gallery) -> dict[str, list[Card]]:
    galleries = {}
    for name, count in table["prediction"][table["prediction"] != ""].value_counts()[:10].items():
        rows = table[table["prediction"] == name].sort_values(f"p_{name}", ascending=False)
        ends = {f" ({count:,} in all): the most": rows, ": the least": rows[_CARDS:][::-1]}
        for end, shown in ends.items():
            if len(shown):
                title = f"Predicted as {name}{end} confident"
                galleries[title] = cards(shown[:_CARDS], str(name), gallery)
    return galleries


def learning_curves(history: pd.DataFrame) -> list[plots.Plot]:
    drawn = []
    for title, name in (("Loss", "loss"), ("Accuracy", "accuracy"), ("Validation AUC", "auc")):
        columns = {"validation": f"valid_{name}", "training": name}
        series = {k: (history["epoch"], history[c]) for k, c in columns.items() if c in history}
        drawn.append(plots.lines(title, "epoch", name.replace("auc", "AUC"), series))
    return drawn
