"""The roles of a table's columns, and the labels, groups and splits that they hold."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from engine.data.labels import findings, names, splitnames
from engine.data.labels.folders import NONE, Question
from engine.data.labels.tables import Table, key
from engine.errors import UserError, some

IDS = ("file", "filename", "file_name", "path", "filepath", "image", "image_id", "image_name", "id")
LABELS = ("label", "class", "diagnosis", "target", "category", "labels")
NO_LABEL, BLANK, UNCERTAIN = "no label", "blank labels", "uncertain labels"
PATIENT, CASE, SAMPLE, GROUP = range(4)  # the ranks of group columns

_LIKELY_LABELS = re.compile(
    r"dx|gt|truth|groundtruth|outcome|pathology|disease|grade|findings?|"
    r".*labels?|(label|class|diagnosis|target|category)(name|id|idx|code)"
)
_ID = r"(id|uid|no|nr|nbr|num|number|code|barcode|name|identifier|key)"
_PERSON = r"(patient|patienten|paciente|subject|participant|person|donor|animal|mouse|rat)"
_RANKS = (
    rf"(id)?{_PERSON}{_ID}?|(pat|pt|subj){_ID}|.*{_PERSON}u?id|pid|mrn|hospital(number|no)",
    rf"case{_ID}?",
    rf"(slide|wsi|lesion|specimen|accession){_ID}?|(study|exam|biopsy|video)(instance)?u?id",
    r"group(id)?",
)
_RESULTS = re.compile(r"pred(s|ict.*)?($|_)|prob(s|abilit.*)?($|_)|p_|confidence|problem$")
_CIRCUMSTANCES = re.compile(
    r"(^|_)(age|sex|gender|site|hospital|cent(er|re)|institution|source|provider|scanner|device|"
    r"stain|view|side|laterality|position|mag(nification)?|zoom|width|height|size|format|fold|"
    r"batch|date|year|quality|notes?|comments?|x|y|row|col(umn)?|slice|frame|visit|id|group)($|_)"
)
_MOST_RIVAL_CLASSES = 50
_OTHER_SPLITS = re.compile(r".*(split|set|partition).*|usage|cohort|phase|mode|train.?test")
_HELD_OUT = re.compile(r"is_?(train|val|valid|validation|test)")


@dataclass(frozen=True)
class Reading:
    """The user's answers about where labels, groups and splits are."""

    id_column: str = ""
    label_column: str = ""
    group_column: str = ""
    split_column: str = ""
    label_folder: str = ""
    group_folder: str = ""
    uncertain: str = "ask"
    label_columns: str = ""
    blanks: str = "ask"

    @property
    def labels(self) -> tuple[str, ...]:
        """The columns that were chosen for labels."""
        return findings.listed(self.label_columns, ",") or tuple(filter(None, [self.label_column]))


class Labels(NamedTuple):
    values: np.ndarray  # for each row; "" where blank
    columns: tuple[str, ...]
    usual: bool  # chosen by the user, or under a name that means nothing else

    def source(self, table: Table) -> str:
        many = "s" * (len(self.columns) > 1)
        return f"column{many} {some(map(table.spelt, self.columns))} of {table.name}"


def _squashed(column: str) -> str:
    return re.sub(r"[\W_]", "", column)


def rank(column: str) -> int | None:
    """The rank of a column that is named like groups."""
    return next((n for n, word in enumerate(_RANKS) if re.fullmatch(word, _squashed(column))), None)


def groups_in(table: Table, reading: Reading) -> list[tuple[int, str]]:
    """The columns of groups with their ranks, best first."""
    if chosen := reading.group_column:
        return [(PATIENT, key(chosen))] if table.has(chosen) else []
    return sorted(
        (found, name)
        for name in table.cells
        if (found := rank(name)) is not None
        and name not in map(key, reading.labels)
        and not (name in ("case", "lesion") and _is_binary(table, name))  # as in case or control
    )


def _is_binary(table: Table, column: str) -> bool:
    return {names.label(cell.lower()) for cell in table.cells[column].unique()} <= {"0", "1", ""}


def split_column(table: Table, chosen: str) -> str | None:
    if chosen == NONE:
        return None
    others = (
        name
        for name, cells in table.cells.items()
        if (_OTHER_SPLITS.fullmatch(str(name)) and "train" in map(_split, cells.unique()))
        or (_HELD_OUT.fullmatch(str(name)) and _is_binary(table, str(name)))
    )
    if chosen:
        return key(chosen) if table.has(chosen) else None
    return "split" if table.has("split") else next(map(str, others), None)


def _split(cell: str) -> str:
    return splitnames.SPLITS.get(splitnames.parse(cell)[0], "")


def splits(table: Table, column: str | None) -> np.ndarray:
    if not column:
        return np.full(len(table.cells), "", object)
    cells = table.cells[column]
    if (flag := _HELD_OUT.fullmatch(column)) and _is_binary(table, column):
        marked, own = names.each(names.label, cells) == "1", splitnames.SPLITS[flag[1]]
        return np.where(marked, own, "test" if own == "train" else "train").astype(object)
    found = names.each(_split, cells)
    for line in cells.index[(found == "") & (cells != "")][:1]:
        problem = f"{cells[line]} is not train, valid or test. Fix it, or use --split_column=none."
        raise table.fault(line, column, problem)
    return found


def of_column(table: Table, column: str, usual: bool = True) -> Labels:
    return Labels(names.merged(names.each(names.label, table.cells[column])), (column,), usual)


def holds_results(table: Table) -> bool:
    """Whether a model wrote it: patchjet's own tables, or scores under the name of labels."""
    cells = table.cells
    if table.has("prediction") and any(name.startswith("p_") for name in cells):
        return True
    scores = cells["label"] if list(cells) == ["id", "label"] else pd.Series([], dtype=str)
    return bool(scores.str.fullmatch(r"0\.\d*[1-9]\d*|[\d.]+e-\d+").mean() > 0.5)


def may_hold_labels(table: Table, reading: Reading) -> bool:
    return any(map(table.has, reading.labels)) or any(
        name in LABELS or _LIKELY_LABELS.fullmatch(_squashed(name)) for name in table.cells
    )


def left_over(table: Table, file_column: str, reading: Reading) -> list[str]:
    """The columns that are not of files, groups, splits or a model's results."""
    taken = {file_column, split_column(table, reading.split_column), *IDS}
    taken |= {name for own in (reading, Reading()) for _, name in groups_in(table, own)}
    if table.has("group") and table.cells["group"].nunique() <= 5 and not reading.group_column:
        taken.remove("group")  # as in patients and controls
    return [name for name in table.cells if name not in taken and not _RESULTS.match(name)]


def is_circumstance(column: str) -> bool:
    """Whether the name says that the column is seldom what a model is to tell."""
    return bool(_CIRCUMSTANCES.search(column))


def could_be_classes(column: str, values: np.ndarray) -> bool:
    distinct = len(set(values) - {""})
    few = 2 <= distinct <= min(_MOST_RIVAL_CLASSES, len(values) / 2)
    return few and not is_circumstance(column)


def labels_in(table: Table, file_column: str, reading: Reading) -> Labels | None:
    if reading.labels and not all(map(table.has, reading.labels)):
        return None
    usual = usual_labels(table, reading)
    return usual or likely_labels(table, left_over(table, file_column, reading))


def usual_labels(table: Table, reading: Reading) -> Labels | None:
    """The chosen columns, or the one that is named like labels."""
    if reading.label_columns:
        return _of_findings(table, reading)
    if chosen := reading.label_column:
        return None if chosen == NONE else of_column(table, table.required(chosen))
    return _only(table, [name for name in LABELS if name in table.cells], True)


def _of_findings(table: Table, reading: Reading) -> Labels:
    if not findings.listed(reading.label_columns, ",") or "|" in reading.label_columns:
        raise UserError("--label_columns takes the columns of findings, with commas between them.")
    if reading.uncertain == "class":
        raise UserError(
            "An uncertain finding is no class. Use --uncertain=skip, positive or negative."
        )
    unsure = {"positive": findings.PRESENT, "negative": findings.ABSENT}
    meanings = {"1": findings.PRESENT, "0": findings.ABSENT}
    meanings["-1"] = unsure.get(reading.uncertain, findings.UNKNOWN)
    chosen, cells = list(map(table.required, reading.labels)), []
    for column in chosen:
        written = table.cells[column]
        values = pd.Series(names.each(names.label, written), written.index)
        for line in values.index[~values.isin(["", *meanings])][:1]:
            raise table.fault(line, column, f"{written[line]} is not 1, 0, -1 or blank.")
        if (values == "").any():
            where = f"The column {table.spelt(column)} of {table.name}"
            meanings[""] = _meaning_of_blanks(reading.blanks, where)
        cells.append(values.map(meanings).to_numpy(np.int8))
    return Labels(findings.texts(np.stack(cells, 1), reading.labels), tuple(chosen), True)


def _meaning_of_blanks(answer: str, where: str) -> int:
    if answer == "ask":
        raise Question(
            f"{where} has blanks. If a blank means that a finding is not there, as in CheXpert, "
            "pass --blanks=absent. If it means that nobody knows, pass --blanks=unknown."
        )
    return findings.ABSENT if answer == "absent" else findings.UNKNOWN


def likely_labels(table: Table, free: list[str]) -> Labels | None:
    """A column under a less usual name for labels, or one-hot columns."""
    if named := [name for name in free if _LIKELY_LABELS.fullmatch(_squashed(name))]:
        return _only(table, named, False)
    binary = [name for name in free if _is_binary(table, name)]
    if len(binary) < 2:
        return None
    cells = np.stack([names.each(names.label, table.cells[name]) for name in binary], 1)
    hot, blank = cells == "1", (cells == "").all(1)
    if blank.all() or (hot.sum(1)[~blank] != 1).any():
        return None
    classes = np.array(list(map(table.spelt, binary)), object)
    return Labels(np.where(blank, "", classes[hot.argmax(1)]), tuple(binary), False)


def _only(table: Table, columns: list[str], usual: bool) -> Labels | None:
    found = [of_column(table, name, usual) for name in columns]
    found = [labels for labels in found if (labels.values != "").any()] or found
    if not all(names.equivalent(found[0].values, other.values) for other in found[1:]):
        raise which_label(table, columns)
    return max(found, key=lambda labels: (labels.values != "").sum(), default=None)


def which_label(table: Table, columns: list[str]) -> Question:
    values = {name: filter(None, table.cells[name].unique()) for name in columns}
    shown = (f"{table.spelt(name)} ({some(own, 2)})" for name, own in values.items())
    return Question(
        f"Which column of {table.name} is the label? Pass --label_column with one of "
        f"{some(shown, 20)}. For several findings, pass --label_columns=A,B."
    )


def settled(index: pd.DataFrame, reading: Reading, source: str) -> tuple[np.ndarray, np.ndarray]:
    """The labels as classes, and why each blank one is left out. A table is their `source`."""
    labels = names.merged(index["label"].to_numpy(object))
    distinct, why = set(pd.unique(labels)) - {""}, np.full(len(labels), "", object)
    why[labels == ""] = np.where(index["label_source"][labels == ""] == "", NO_LABEL, BLANK)
    if not source:
        return labels, why
    if joined := sorted(name for name in distinct if _joins(name, distinct)):
        raise Question(
            f"The {source} joins several labels, as in {joined[0]}, which cannot be a class. "
            "Join findings by |, or give each a column of 0 and 1 and pass --label_columns."
        )
    blanks = not reading.label_columns and BLANK in why and any("|" in name for name in distinct)
    if blanks and _meaning_of_blanks(reading.blanks, f"The {source}") == findings.ABSENT:
        return np.where(why == BLANK, findings.NONE, labels), np.where(why == BLANK, "", why)
    if reading.uncertain == "ask" and distinct == {"-1", "0", "1"}:
        raise Question(
            f"The {source} holds -1, 0 and 1. If -1 means uncertain, pass --uncertain=skip, "
            "positive or negative. If it is a third class, pass --uncertain=class."
        )
    meaning = {"skip": "", "positive": "1", "negative": "0"}.get(reading.uncertain)
    if meaning is not None and distinct <= {"-1", "0", "1"}:
        why[labels == "-1"] = "" if meaning else UNCERTAIN
        labels = np.where(labels == "-1", meaning, labels)
    return labels, why


def _joins(name: str, labels: set[str]) -> bool:
    parts = re.split(r"\s*[;,]\s*", name)
    return len(parts) > 1 and set(parts) <= labels


def ranked_groups(found: list[tuple[np.ndarray, np.ndarray]], count: int) -> dict[str, np.ndarray]:
    """group and group_source from pairs of them, best first. Later pairs fill the blanks."""
    group, source = np.full((2, count), "", object)
    for values, sources in found:
        values = names.merged(values, names.identity)
        gaps, known = (group == "") & (values != ""), (group != "") & (values != "")
        if gaps.any() and (group != "").any():
            # A lesion joins the patient that its other rows name. Lesion 7 is not patient 7.
            owners = dict(zip(values[known], group[known], strict=True))
            used = set(map(names.identity, pd.unique(group)))
            values = values.copy()
            values[gaps] = [
                owners.get(value)
                or (f"{value} ({where})" if names.identity(value) in used else value)
                for value, where in zip(values[gaps], sources[gaps], strict=True)
            ]
        group[gaps], source[gaps] = values[gaps], sources[gaps]
    return {"group": group, "group_source": source}
