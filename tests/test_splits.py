import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import Config, UserError
from engine.data.feeds.lanes import Lanes
from engine.data.labels import classes, splits


def index_of(count, groups=0, copies=0, seed=0):
    rng = np.random.default_rng(seed)
    digests = np.arange(count)
    digests[rng.choice(count, copies)] = rng.choice(count, copies)
    group = rng.integers(groups, size=count).astype(str) if groups else ""
    labels = np.where(np.arange(count) % 10 < 3, "ill", "well")
    return pd.DataFrame({"label": labels, "group": group, "split": "", "copy_set": digests})


@given(st.integers(100, 400), st.sampled_from([0, 30, 80]), st.integers(0, 8), st.integers(0, 99))
def test_groups_and_copies_stay_on_one_side(count, groups, copies, seed):
    index, config = (
        index_of(count, groups, copies, seed),
        Config(test_fraction=0.2, split_seed=seed),
    )
    index["made"] = splits.assign(index, config.part(splits.Splitting))[0]
    assert set(index["made"]) == {"train", "valid", "test"}
    assert index.groupby("copy_set")["made"].nunique().max() == 1
    assert not groups or index.groupby("group")["made"].nunique().max() == 1
    assert (splits.assign(index, config.part(splits.Splitting))[0] == index["made"]).all()


@given(st.integers(60, 300), st.sampled_from([0, 25]), st.integers(2, 6))
def test_folds_hold_out_each_example_once_with_its_class_in_proportion(count, groups, folds):
    index = index_of(count, groups)
    held = [
        splits.assign(index, Config(folds=folds, fold=n).part(splits.Splitting))[0] == "valid"
        for n in range(folds)
    ]
    assert (np.sum(held, axis=0) == 1).all()
    ill = [(index["label"][rows] == "ill").sum() for rows in held]
    assert np.ptp(ill) <= (max(4, count / 15) if groups else 1)


def test_another_seed_gives_another_split():
    first, second = (
        splits.assign(index_of(200, 40), Config(split_seed=n).part(splits.Splitting))[0]
        for n in (0, 1)
    )
    assert (first != second).any()


def test_own_splits_are_kept_and_their_leaks_are_told():
    index = index_of(10).assign(split=["train"] * 6 + ["valid"] * 2 + ["test"] * 2)
    index.loc[9, "copy_set"] = 0
    made, how = splits.assign(index, Config().part(splits.Splitting))
    assert made.tolist() == index["split"].tolist()
    assert "own validation split; 1 held-out" in how


def test_more_folds_than_groups_is_refused():
    with pytest.raises(UserError, match="--folds=5 needs 5 groups or more, but there are 3"):
        splits.assign(index_of(50, 3), Config(folds=5).part(splits.Splitting))


def test_a_balanced_subset_is_capped_by_the_rarer_class():
    labels = np.repeat([0, 1], [50, 7])
    assert np.bincount(labels[splits.balanced_subset(labels, 20, 0)]).tolist() == [7, 7]


@given(st.integers(1, 300), st.integers(1, 40), st.sampled_from([1, 8]), st.integers(0, 9))
def test_padding_shows_each_example_once_an_epoch(count, width, run, epoch):
    lanes = Lanes(count, width, run)
    positions, real = (np.take_along_axis(a, lanes.order(0, epoch), 1) for a in lanes.layout())
    assert sorted(positions[real]) == list(range(count))
    assert lanes.collect(lanes.layout()[0].T).tolist() == list(range(count))


@pytest.mark.parametrize(
    ("names", "disease"),
    [
        (("0", "1"), "1"),
        (("B", "M"), "M"),
        (("NORMAL", "PNEUMONIA"), "PNEUMONIA"),
        (("cancer", "no_cancer"), "cancer"),
        (("COVID", "Normal"), "COVID"),
    ],
)
def test_the_positive_class_is_the_disease(names, disease):
    assert classes.positive_of(names, "") == disease
