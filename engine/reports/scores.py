"""The parts of a page that come from a table of predictions."""

from typing import Any

import numpy as np
import pandas as pd

from engine.data.labels.findings import one_by_one
from engine.evaluation import curves
from engine.evaluation.predictions import Question
from engine.evaluation.scored import Scored, cautions
from engine.reports import plots
from engine.reports.pages import Card
from engine.reports.pictures import Gallery

_CARDS = 12
_KINDS_OF_MISTAKE = 6
_NOT_SHOWN = ["intervals", "confusion", "loss", "majority_accuracy"]
_MOST_IN_A_TABLE = 12  # classes


def sections(scored: Scored, scores: dict[str, Any], gallery: Gallery) -> dict[str, Any]:
    table, decision = scored.table, scored.decision
    asked = decision.questions(table)
    many = len(scores["confusion"] or ()) > _MOST_IN_A_TABLE
    per_class = pd.DataFrame.from_dict(scores["per_class"], "index")
    if "intervals" in per_class:
        bounds = (own.get("auc") for own in per_class["intervals"])
        ranges = ["{:.3f} to {:.3f}".format(*own) if own else None for own in bounds]
        per_class.insert(list(per_class).index("auc") + 1, "95%", ranges)
    per_class = per_class.drop(columns=_NOT_SHOWN, errors="ignore")
    per_class = per_class.astype({n: float for n in per_class if per_class[n].isna().all()})
    per_class = per_class.rename_axis("class").reset_index()
    return {
        "scores": scores,
        "classes": decision.classes,
        "curves": _curves(asked),
        "confusion_plot": plots.confusion(np.array(scores["confusion"])) if many else None,
        "per_class": per_class.nsmallest(20, "f1") if many else per_class,
        "worst_groups": _worst_groups(table, asked),
        "mistakes": _mistakes(asked, gallery),
        "margin": gallery.margin,
        "cautions": cautions(scores),
    }


def _curves(asked: list[Question]) -> list[plots.Plot]:
    """Of the positive classes, or without any, of all. The commonest are drawn."""
    columns = [
        (name, table, count)
        for table, decision, _ in asked
        for name, count in table["label"].value_counts().items()
        if count < len(table) and decision.positive in ("", name)
    ]
    pairs = {
        str(name): ((table["label"] == name).to_numpy(), table[f"p_{name}"].to_numpy())
        for name, table, _ in sorted(columns, key=lambda column: -column[2])[: plots.MOST_LINES]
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


def _worst_groups(table: pd.DataFrame, asked: list[Question]) -> pd.DataFrame:
    answers = pd.concat([question.table for question in asked])
    grouped = answers[answers["group"] != ""]
    wrong = (grouped["label"] != grouped["prediction"]).groupby(grouped["group"].to_numpy())
    rows = pd.DataFrame({"examples": table["group"].value_counts(), "mistakes": wrong.sum()})
    rows = rows.dropna().astype(int).assign(accuracy=1 - wrong.mean()).rename_axis("group")
    return rows[rows["mistakes"] > 0].nlargest(10, "mistakes").reset_index()


def _mistakes(asked: list[Question], gallery: Gallery) -> dict[str, list[Card]]:
    """Missed cases first, since they are the worse error."""
    kinds = [
        (label != decision.positive, -len(rows), label, str(called), rows)
        for table, decision, _ in asked
        for wrong in [table[table["label"] != table["prediction"]]]
        for (label, called), rows in wrong.groupby(["label", "prediction"])
    ]
    galleries = {}
    for *_, label, called, rows in sorted(kinds, key=lambda kind: kind[:2])[:_KINDS_OF_MISTAKE]:
        title = f"Class {label} predicted as {called} ({len(rows):,} in all)"
        galleries[title] = cards(rows.nlargest(_CARDS, f"p_{called}"), called, gallery)
    return galleries


def cards(rows: pd.DataFrame, name: str, gallery: Gallery) -> list[Card]:
    ids = rows["id"].tolist()
    captions = [f"p({name}) = {p:.3f}" for p in rows[f"p_{name}"]]
    return list(map(Card, ids, captions, gallery.pictures(ids)))


def prediction_galleries(table: pd.DataFrame, gallery: Gallery) -> dict[str, list[Card]]:
    galleries = {}
    table = one_by_one(table, "prediction")
    called = table["prediction"][("p_" + table["prediction"]).isin(table.columns)]
    for name, count in called.value_counts()[:10].items():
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
