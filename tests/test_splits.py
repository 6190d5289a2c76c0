import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import Config, UserError
from engine.data.feeds.lanes import Lanes, Seating
from engine.data.labels import audit, splits
from engine.data.labels.strata import ByClass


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
    index["made"] = splits.assign(index, config.part(splits.Splitting), ByClass())[0]
    assert set(index["made"]) == {"train", "valid", "test"}
    assert index.groupby("copy_set")["made"].nunique().max() == 1
    assert not groups or index.groupby("group")["made"].nunique().max() == 1
    assert (
        splits.assign(index, config.part(splits.Splitting), ByClass())[0] == index["made"]
    ).all()


@given(st.integers(60, 300), st.sampled_from([0, 25]), st.integers(2, 6))
def test_folds_hold_out_each_example_once_with_its_class_in_proportion(count, groups, folds):
    index = index_of(count, groups)
    held = [
        splits.assign(index, Config(folds=folds, fold=n).part(splits.Splitting), ByClass())[0]
        == "valid"
        for n in range(folds)
    ]
    assert (np.sum(held, axis=0) == 1).all()
    ill = [(index["label"][rows] == "ill").sum() for rows in held]
    assert np.ptp(ill) <= (max(4, count / 15) if groups else 1)


def test_another_seed_gives_another_split():
    first, second = (
        splits.assign(index_of(200, 40), Config(split_seed=n).part(splits.Splitting), ByClass())[0]
        for n in (0, 1)
    )
    assert (first != second).any()


def test_own_splits_are_kept_and_their_leaks_are_told():
    index = index_of(10).assign(split=["train"] * 6 + ["valid"] * 2 + ["test"] * 2)
    index.loc[9, "copy_set"], index.loc[6, "label"] = 0, "ill"
    made, how = splits.assign(index, Config().part(splits.Splitting), ByClass())
    assert made.tolist() == index["split"].tolist()
    assert "own validation split; 1 held-out" in how


def test_more_folds_than_groups_is_refused():
    with pytest.raises(UserError, match="--folds=5 needs 5 groups or more, but there are 3"):
        splits.assign(index_of(50, 3), Config(folds=5).part(splits.Splitting), ByClass())


def test_a_balanced_subset_is_capped_by_the_rarer_class():
    labels = np.repeat([0, 1], [50, 7])
    assert np.bincount(labels[splits.balanced_subset(labels, 20, 0)]).tolist() == [7, 7]


@given(st.integers(1, 300), st.integers(1, 40), st.sampled_from([1, 8]), st.integers(0, 9))
def test_padding_shows_each_example_once_an_epoch(count, width, run, epoch):
    lanes = Lanes(count, width, run)
    positions, real = (np.take_along_axis(a, lanes.order(0, epoch), 1) for a in lanes.layout())
    assert sorted(positions[real]) == list(range(count))
    assert lanes.collect(lanes.layout()[0].T).tolist() == list(range(count))


@pytest.mark.parametrize("run", [1, 8])
def test_groups_of_lanes_mix_classes_that_are_sorted(run):
    lanes = Lanes(5001, 128, run).in_groups(32, seed=0)
    positions, real = lanes.layout()
    assert sorted(positions[real]) == list(range(5001))
    by_group = np.take_along_axis(positions, lanes.order(0, 0), 1).reshape(4, 32, -1)
    assert np.abs((by_group > 2500).mean(1) - 0.5).max() < 0.35
    assert (positions != lanes.in_groups(32, seed=1).layout()[0]).mean() > 0.9
    assert (np.diff(positions) == 1).mean() == pytest.approx(1 - 1 / run, abs=0.02)
    assert (np.diff(lanes.in_groups(0, seed=0).layout()[0][:-1]) == 1).all()


@given(st.integers(1, 600), st.sampled_from([0, 4, 32]), st.integers(1, 24))
def test_every_lane_has_one_place_and_no_groups_place_holds_anothers_lane(width, least, count):
    groups = Lanes(1, width).in_groups(least, 0).groups
    seating = Seating(width, groups, count)
    seated, size = seating.lane_at(), width // groups
    assert seated[seated >= 0].tolist() == list(range(width))
    assert size >= min(least, width)
    room = seating.places * seating.span // seating.groups_per_device
    assert (np.flatnonzero(seated >= 0) // room == np.arange(width) // size).all()


def patients(*holdings, size=3):
    """Each argument is one patient's classes, as letters."""
    rows = [(label, f"p{n}") for n, held in enumerate(holdings) for label in held * size]
    index = pd.DataFrame(rows, columns=["label", "group"])
    return index.assign(split="", copy_set=range(len(index)))


def assign(index, positive="", **settings):
    return splits.assign(index, Config(**settings).part(splits.Splitting), ByClass(positive))


@pytest.mark.parametrize(
    ("index", "settings", "message"),
    [
        (patients(*"bbm"), {}, "Class m has too few patients"),
        (patients(*"bbm", size=1).assign(group=""), {}, "Class m has too few distinct examples"),
        (patients(*"aabbm"), {"positive": "m"}, "Class m has too few"),
        (patients(*"bbbbbmmm"), {"folds": 4}, "Class m .* lower --folds"),
        (patients(*"bbbbbmm"), {"test_fraction": 0.2}, "Class m .* --test_fraction=0"),
        (patients(*"bmb", size=1).assign(split=["train", "train", "valid"]), {}, "own .* class m"),
    ],
)
def test_a_held_out_side_that_would_mislead_is_refused(index, settings, message):
    with pytest.raises(UserError, match=message):
        assign(index, **settings)


@pytest.mark.parametrize("seed", range(40))
def test_every_class_is_on_every_side_whenever_a_search_of_all_splits_finds_a_way(seed):
    rng = np.random.default_rng(seed)
    holdings = ["".join(rng.choice(list("abcd"), rng.integers(1, 4))) for _ in range(6)]
    index, sides = patients(*holdings), 2 + seed % 2
    names = set(index["label"])
    possible = any(
        len({(c, side) for held, side in zip(holdings, way, strict=True) for c in held})
        == sides * len(names)
        for way in itertools.product(range(sides), repeat=len(holdings))
    )
    try:
        index["made"] = assign(index, test_fraction=0.2 * (sides - 2), split_seed=seed)[0]
    except UserError:
        assert not possible
        return
    assert (len(index.value_counts(["made", "label"])) == sides * len(names)) == possible
    assert set(index["label"][index["made"] == "train"]) == names
    assert index.groupby("group")["made"].nunique().max() == 1


@pytest.mark.parametrize("settings", [{}, *({"folds": 3, "fold": n} for n in range(3))])
def test_a_class_of_one_patient_stays_in_training(settings):
    index = patients(*"aaabbbr")
    made, how = assign(index, **settings)
    assert set(index["label"][made == "valid"]) == {"a", "b"}
    assert "class r stays in training" in how


def test_the_description_gives_the_real_shares_and_how_many_have_a_group():
    index = patients(*"aaabbb")
    assert assign(index)[1].startswith("33% held out, stratified, by group")
    how = assign(index, test_fraction=0.1)[1]
    assert how.startswith("50% held out")
    assert "33% was set aside" in how
    index.loc[6:, "group"] = ""
    assert "a group for only 6 of 18 examples" in assign(index)[1]


def test_rows_without_a_split_follow_their_patient():
    index = patients(*"aaabbb")
    index.loc[0, "split"] = "test"
    made, how = assign(index)
    assert np.flatnonzero(made == "test").tolist() == [0, 1, 2]
    assert "2 examples without a split" in how


def test_the_audit_counts_turned_copies():
    index = patients(*"ab", size=1).assign(id=["x", "y"], digest=[1, 2], copy_set=0)
    assert "copy under another label: 2" in next(audit.findings(index, pd.DataFrame())).headline
