"""Rows of numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from engine.data import dataset, stores
from engine.data.dataset import Dataset
from engine.data.labels import attributes, tables
from engine.data.pixels.decode import digests_of
from engine.data.sources import tabular
from engine.errors import UserError
from engine.inputs.kind import Inputs, Judge, Port
from engine.progress import Progress


@dataclass(frozen=True)
class Rows(Inputs):
    features: tuple[str, ...]
    drop_features: int

    recipe = "table"

    def preprocessing(self, shape: tuple[int, ...] = ()) -> Any:
        from engine.models import preprocessing

        return preprocessing.Rows(len(self.features), self.drop_features)

    def port(self) -> Port:
        facts = {"features": list(self.features)}
        return Port("features", np.float32, (len(self.features),), facts)

    def load(self, found: pd.DataFrame, keep: bool, progress: Progress) -> Dataset:
        values, facts = self._read(dataset.labelled(found, self.source.data))
        facts = facts.assign(count=1, copy_set=pd.factorize(facts["digest"])[0])
        return dataset.of(found, facts, stores.InMemory(values))

    def _read(self, found: pd.DataFrame) -> tuple[np.ndarray, pd.DataFrame]:
        digests = digests_of(values := tabular.values(found, self.features))
        return values, pd.DataFrame({"digest": digests, "fingerprint": digests, "problem": ""})

    def find(self) -> pd.DataFrame:
        return self._index(self.source.table())

    def _index(self, table: tables.Table) -> pd.DataFrame:
        rows = tabular.with_features(table, self.features, self.source.reading.id_column)
        return rows.assign(split="")

    def given(self, value: Any) -> pd.DataFrame | np.ndarray:
        if isinstance(value, pd.DataFrame | pd.Series | dict):
            rows = pd.DataFrame(value if isinstance(value, pd.DataFrame) else [value])
            cells = rows.astype(str).fillna("").set_axis([tables.key(str(c)) for c in rows], axis=1)
            return self._index(tables.Table("The table", cells))
        try:
            array = np.atleast_2d(np.asarray(value, np.float32))
        except (TypeError, ValueError):
            raise UserError("This model takes rows of numbers.") from None
        count = len(self.features)
        if not array.size or array.shape[1:] != (count,) or not np.isfinite(array).all():
            raise UserError(f"Give finite rows of {count} features, not {array.shape}.")
        return array

    def completed(self, found: pd.DataFrame) -> pd.DataFrame:
        """A feature of the model may have another role in this table, as a patient's number."""
        described = found.drop(columns=found.filter(like=tabular.FEATURE).columns)
        if not set(self.features) <= set(tabular.features_of(found)):
            return described.merge(self.find().drop(columns="split").drop_duplicates("id"))
        return described.join(found[[tabular.FEATURE + name for name in self.features]])

    def attributes(self, found: pd.DataFrame) -> list[attributes.Column]:
        if not self.source.data:
            return []
        table = self.source.table()
        ids = tabular.with_features(table, (), self.source.reading.id_column)["id"]
        return attributes.of_frame(table.cells.rename(columns=table.spelt), ids)

    def recognised(self, found: pd.DataFrame, own: pd.DataFrame) -> pd.Series | None:
        """Rows without ids may have changed places. Equal ones pair off in order."""
        ours, theirs = (
            pd.MultiIndex.from_arrays([digests, digests.groupby(digests).cumcount()])
            for digests in (own["digest"], self._read(found)[1]["digest"])
        )
        ids = own["id"].set_axis(ours).reindex(theirs, fill_value="").set_axis(found.index)
        return ids if ours.isin(theirs).all() else None

    def score(self, found: pd.DataFrame, judge: Judge) -> tuple[np.ndarray, pd.DataFrame]:
        values, facts = self._read(found)
        return judge.probabilities([values], len(values)), facts

    def measure(self, data: Dataset, asked: Sequence[str], progress: Progress) -> dict[str, Any]:
        if asked:
            raise UserError("--features describe images. A table's columns are used as they are.")
        return {"columns": self._read(data.index)[0][:, self.drop_features :]}
