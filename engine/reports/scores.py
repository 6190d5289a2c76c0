"""The parts of a page that come from a table of predictions."""

import re
from typing import Any

import numpy as np
import pandas as pd

from engine.data.labels.findings import one_by_one
from engine.evaluation import curves, metrics
from engine.evaluation.predictions import Question
from engine.evaluation.scored import Scored
from engine.reports import plots, words
from engine.reports.pages import Card
from engine.reports.pictures import Gallery

_CARDS = 12
_OTHER = "the other model"
_KINDS_OF_MISTAKE = 6
_NOT_SHOWN = ["intervals", "confusion", "loss", "majority_accuracy"]
_MOST_IN_A_TABLE = 12  # classes


def sections(
    scored: Scored,
    scores: dict[str, Any],
    gallery: Gallery,
    shareable: bool = False,
    rival: Scored | None = None,
) -> dict[str, Any]:
    table, decision = scored.table, scored.decision
    asked = decision.questions(table)
    many = len((counts := scores["confusion"]) or ()) > _MOST_IN_A_TABLE
    per_class = pd.DataFrame.from_dict(scores["per_class"], "index")
    if "intervals" in per_class:
        bounds = (own.get("auc") for own in per_class["intervals"])
        ranges = ["{:.3f} to {:.3f}".format(*own) if own else None for own in bounds]
        per_class.insert(list(per_class).index("auc") + 1, "95%", ranges)
    per_class = per_class.drop(columns=_NOT_SHOWN, errors="ignore")
    per_class = per_class.astype({n: float for n in per_class if per_class[n].isna().all()})
    per_class = per_class.rename_axis("class").reset_index()
    scores = _without_names(scores) if shareable else scores
    by = scores.get("by", {})
    return {
        "scores": scores,
        "classes": decision.classes,
        "curves": _curves(asked, rival.decision.questions(rival.table) if rival else []),
        "confusion_plot": counts and plots.confusion(np.array(counts), decision.classes),
        "many": many,
        "per_class": per_class.nsmallest(20, "f1") if many else per_class,
        "names": words.NAMES,
        "levels": words.levels(scores),
        "differences": words.differences(scores),
        "subgroups": {name: words.side_by_side(name, own) for name, own in by.items() if own},
        "subgroup_plots": [_forest(name, own, scores) for name, own in by.items() if own],
        "small": words.about_small(scores),
        "shareable": shareable,
        "worst_groups": [] if shareable else _worst_groups(table, asked),
        "mistakes": {} if shareable else _mistakes(asked, gallery),
        "margin": gallery.margin,
        "cautions": words.all_cautions(scores),
    }


def _without_names(scores: dict[str, Any]) -> dict[str, Any]:
    """A small subgroup may be one person, under their own name."""
    method = re.sub(r"(?s)^(all|the \w+ split) of .*", r"\1 of the data", scores["split_method"])
    by = {
        column: {name: own for name, own in values.items() if not own["too_small"]}
        for column, values in scores.get("by", {}).items()
    }
    compared = scores.get("compared") and scores["compared"] | {"with": _OTHER}
    return scores | {"split_method": method, "by": by, "compared": compared}


def _curves(asked: list[Question], rival: list[Question]) -> list[plots.Plot]:
    """Of the positive classes, or without any, of all. The commonest are drawn."""
    models = {"this model": asked, _OTHER: rival} if rival else {"": asked}
    cases = {
        name: count
        for table, decision, _ in asked
        for name, count in table["label"].value_counts().items()
        if count < len(table) and decision.positive in ("", name)
    }
    shown = sorted(cases, key=lambda name: -cases[name])[: plots.MOST_LINES // len(models)]
    roc, precision, points, reliability = ({} for _ in range(4))
    for model, questions in models.items():
        for table, decision, _ in questions:
            for name in (name for name in map(str, shown) if name in decision.classes):
                series = ", ".join(filter(None, [name * (len(shown) > 1), model])) or name
                actual, called = ((table[c] == name).to_numpy() for c in ("label", "prediction"))
                pair = actual, table[f"p_{name}"].to_numpy()
                roc[series], precision[series] = curves.roc(*pair), curves.precision_recall(*pair)
                points[series] = called[~actual].mean(), called[actual].mean()
            if len(questions) == 1 or decision.positive in shown:
                series = series if len(questions) > 1 else model or "this model"
                reliability[series] = curves.reliability(*metrics.confidences(table, decision))
    own = asked[0].decision
    of = own.positive or (own.classes[1] if len(own.classes) == 2 else "the likeliest class")
    x = "probability" if len(asked) > 1 else f"probability of {of}"
    drawn = [plots.reliability(x, "observed share", reliability)] if reliability else []
    if not roc:
        return drawn
    return [
        plots.lines("ROC", "1 - specificity", "sensitivity", roc, True, True, points),
        plots.lines("Precision and recall", "recall", "precision", precision, True),
        *drawn,
    ]


def _forest(column: str, by_value: dict[str, Any], scores: dict[str, Any]) -> plots.Plot:
    """Of the AUC, unless no subgroup has one."""
    key = "auc" if any(own["auc"] is not None for own in by_value.values()) else "accuracy"
    rows = [
        (name, own[key], *(own["intervals"][key] or [None] * 2), own["examples"], own["too_small"])
        for name, own in by_value.items()
    ]
    x = words.NAMES[key]
    table = pd.DataFrame(rows, columns=["series", x, "low", "high", "examples", "too_small"])
    table = table.astype(dict.fromkeys([x, "low", "high"], float))
    return plots.forest(f"By {column}", x, table, scores[key])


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
