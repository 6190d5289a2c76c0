"""Labels, groups and splits of data as it is published. Nothing here is decoded."""

import itertools
import random
import shutil
import time
import unicodedata
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from samples import class_folders, save

import engine
from engine import UserError, recipes
from engine.data import files
from engine.data.labels.matching import Matcher


def build(root, paths, **tables):
    """Each file holds its own path, or the second of a pair. `__` in a table's name is a slash."""
    for path in paths:
        name, content = path if isinstance(path, tuple) else (path, path)
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    for name, rows in tables.items():
        (root / f"{name.replace('__', '/')}.csv").write_text("\n".join(rows) + "\n")
    return root


def read(data, config="images", **settings):
    index = recipes.find(engine.configure(config, data=data, **settings))
    return index[index["label"] != ""].set_index("id")


def left_out(data, **settings):
    why = recipes.find(engine.configure("images", data=data, **settings))["left_out"]
    return why[why != ""].value_counts().to_dict()


def same_partition(one, other):
    return pd.factorize(pd.Series(one))[0].tolist() == pd.factorize(pd.Series(other))[0].tolist()


FLAT = [f"images_part_{1 + n // 6}/im{n:02d}.png" for n in range(12)]
SORTED = [f"{('cat', 'dog')[n // 6]}/im{n:02d}.png" for n in range(12)]
PETS = ["cat"] * 6 + ["dog"] * 6


def table(header, row, count=12):
    return [header, *(row(n) for n in range(count))]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("lesion_id,Scan Code,dx,age", lambda n: f"L{n // 2},im{n:02d},{n % 2},5{n}"),
        ("id_code,recurred", lambda n: f"im{n:02d},{n % 2}"),
        ("id,picture,label", lambda n: f"{n},im{n:02d}.png,{n % 2}.0"),
        ("image,x,Target", lambda n: f"im{n:02d},1,{n % 2}\nim{n:02d},2,{n % 2}"),
    ],
)
def test_the_file_column_is_the_one_that_matches(tmp_path, header, row):
    index = read(build(tmp_path, FLAT, meta=table(header, row)))
    assert "".join(index["label"]) == "01" * 6
    assert "meta.csv" in index["label_source"].iloc[0]


def test_one_hot_columns_and_groups_from_a_second_table(tmp_path):
    truth = table("image,MEL,NV,UNK", lambda n: f"im{n:02d},{n % 2}.0,{1 - n % 2}.0,0.0")
    slides = table("image,slide_id", lambda n: f"im{n:02d},s{n // 2}")
    patients = table("Slide ID,patientId", lambda n: f"s{n},{n // 2}", 6)
    index = read(build(tmp_path, FLAT, truth=truth, slides=slides, patients=patients))
    assert index["label"].tolist() == ["NV", "MEL"] * 6
    assert "".join(index["group"]) == "000011112222"


@pytest.mark.parametrize(
    ("paths", "rows", "message", "answer"),
    [
        (
            FLAT,
            table("file,Diagnosis,target", lambda n: f"im{n:02d},d{n % 3},{n % 2}"),
            r"--label_column with one of Diagnosis .* target",
            {"label_column": "target"},
        ),
        (
            FLAT,
            table("file,ward,relapse", lambda n: f"im{n:02d},{n % 3},{n % 2}"),
            "--label_column",
            {"label_column": "relapse"},
        ),
        (
            SORTED,
            table("file,label", lambda n: f"im{n:02d},{PETS[n] if n else 'dog'}"),
            r"differ for 1: cat/im00\.png is dog.*--label_folder=1",
            {"label_folder": 1},
        ),
        (
            SORTED,
            table("file,relapse", lambda n: f"im{n:02d},{n % 2}"),
            "--label_column='relapse' or --label_folder=1",
            {"label_column": "relapse"},
        ),
        (
            SORTED,
            table("file,category", lambda n: f"im{n:02d},{('blurred', 'dark')[n % 2]}", 4),
            "--label_folder=1",
            {"label_folder": "cat"},
        ),
        (
            FLAT,
            table("file,label", lambda n: f"im{n:02d},{n % 3 - 1}.0"),
            "--uncertain",
            {"uncertain": "skip"},
        ),
    ],
)
def test_two_readings_are_a_question_that_a_flag_answers(tmp_path, paths, rows, message, answer):
    build(tmp_path, paths, meta=rows)
    with pytest.raises(UserError, match=message):
        read(tmp_path)
    assert read(tmp_path, **answer)["label"].nunique() == 2


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (table("file,label", lambda n: f"im{n:02d},{('A', 'B', 'A;B')[n % 3]}"), "A;B"),
        (table("file,label", lambda n: f"im{n // 2:02d},{n % 2}"), "more than one label"),
        (table("file,label", lambda n: f"other{n},{n % 2}"), "No id in meta.csv matches"),
        (table("im00.png,0", lambda n: f"im{n:02d}.png,{n % 2}"), "no header"),
    ],
)
def test_a_table_that_is_not_understood_never_yields_to_the_folders(tmp_path, rows, message):
    with pytest.raises(UserError, match=message):
        read(build(tmp_path, SORTED, meta=rows))


def test_a_table_in_another_encoding_matters_only_if_it_names_the_images(tmp_path):
    build(tmp_path, SORTED)
    (tmp_path / "costs.csv").write_bytes("item,price\ncafé,2\n".encode("cp1252"))
    assert read(tmp_path)["label"].tolist() == PETS
    (tmp_path / "meta.csv").write_text("file,label\nim00.png,1\n", "utf-16")
    with pytest.raises(UserError, match=r"meta\.csv is not UTF-8"):
        read(tmp_path)


def test_results_and_run_folders_among_the_data_are_not_data(tmp_path):
    stray = {
        "out": table("id,prediction,p_cat,p_dog", lambda n: f"{SORTED[n]},dog,0.2,0.8"),
        "kaggle": table("id,label", lambda n: f"im{n:02d},0.{n + 1}1"),
        "sample_submission": table("id,label", lambda n: f"im{n:02d},0"),
        "notes": table("file,age,sex", lambda n: f"im{n:02d},{n % 3},{n % 2}"),
        "run__split": table("id,label", lambda n: f"{SORTED[n]},dog"),
    }
    run = ["run/config.json", "run/digests.npy", "run/checkpoints/1/d", "run/events.out.1"]
    build(tmp_path, SORTED + run, **stray)
    assert read(tmp_path)["label"].tolist() == PETS
    assert not left_out(tmp_path)


def test_a_submission_of_classes_is_not_taken_for_the_test_labels(tmp_path):
    paths = [f"{('train', 'test')[n // 6]}/im{n:02d}.png" for n in range(12)]
    rows = table("id,label", lambda n: f"im{n:02d},{n % 2}")
    build(tmp_path, paths, train_labels=rows[:7], out=[rows[0], *rows[7:]])
    with pytest.raises(UserError, match=r"out\.csv"):
        read(tmp_path)


def test_tables_per_split_add_up_and_blanks_are_counted(tmp_path):
    rows = table("Path,Edema,Mass", lambda n: f"v1/{FLAT[n]},{'' if n == 2 else n % 2},{n % 3}")
    build(tmp_path, FLAT, train=rows[:9], valid=[rows[0], *rows[9:]])
    for data in (tmp_path, tmp_path / "train.csv"):
        assert read(data, label_column="edema")["split"].tolist() == ["train"] * 7 + ["valid"] * 4
    assert len(read(tmp_path / "valid.csv", label_column="Edema")) == 4
    assert left_out(tmp_path, label_column="Edema") == {"blank labels": 1}


def test_spellings_of_a_class_are_one(tmp_path):
    names = ["bénin", unicodedata.normalize("NFD", "bénin"), "Tumor", "tumor"]
    paths = [f"{('train', 'val')[n % 2]}/{name}/{n}.png" for n, name in enumerate(names)]
    assert read(build(tmp_path, paths))["label"].nunique() == 2


def test_masks_and_nested_copies_are_left_out_and_counted(tmp_path):
    masks = [path.replace(".png", "_mask.png") for path in SORTED]
    copies = [(f"archive/{path}", path) for path in SORTED]
    build(tmp_path, SORTED + masks + copies)
    assert read(tmp_path).index.tolist() == SORTED
    assert left_out(tmp_path) == {"masks": 12, "copies in a nested folder": 12}


def test_several_levels_are_a_question(tmp_path):
    places = itertools.product(("benign/cyst", "benign/scar", "malignant/ductal"), range(3))
    paths = [f"{kind}/SOB_{n}{14 + p}-9{p}/40X/a.png" for n, (kind, p) in enumerate(places)]
    build(tmp_path, paths)
    with pytest.raises(UserError, match=r"level 1 \(benign, malignant\), level 2"):
        read(tmp_path)
    index = read(tmp_path, label_folder=1, group_folder=-2)
    assert (index["label"].nunique(), index["group"].nunique()) == (2, 9)


def test_patient_folders_alone_are_never_classes(tmp_path):
    build(tmp_path, [f"{7000 + n}/{k}.png" for n in range(8) for k in range(2)])
    with pytest.raises(UserError, match="--label_folder"):
        read(tmp_path)


def test_a_patient_outranks_other_groups(tmp_path):
    def row(n):
        return f"im{n:02d},{n},{n},{n // 2},{n // 4}{'.0' * (n % 2)}"

    index = read(build(tmp_path, SORTED, who=table("file,group,case_id,lesion_id,Patient ID", row)))
    assert index["label"].tolist() == PETS
    assert "".join(index["group"]) == "000011112222"
    assert set(index["group_source"]) == {"column Patient ID of who.csv"}


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        ("labels.csv", table("im00.png,ill", lambda n: f"im{n:02d}.png,ill"), "no header"),
        ("clinic.csv", table("Patient,label", lambda n: f"P-{n},{n % 2}"), "No id in clinic"),
        ("labels.xlsx", ["PK"], "Save it as CSV"),
        ("train.txt", table("im00.png 0", lambda n: f"im{n:02d}.png {n % 2}"), "train.txt"),
    ],
)
def test_folders_that_may_be_sites_do_not_outlast_an_unusable_table(tmp_path, name, rows, message):
    (build(tmp_path, SORTED) / name).write_text("\n".join(rows))
    with pytest.raises(UserError, match=f"{message}.*--label_folder=1"):
        read(tmp_path)
    assert read(tmp_path, label_folder=1)["label"].tolist() == PETS


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("file,Subject,Group,Sex", lambda n: f"{n},{'AB'[n % 2]},{'MF'[n // 6]}", "Group .* Sex"),
        ("file,laterality", lambda n: "LR"[n % 2], "--label_column"),
        ("file,label,patient", lambda n: f"{n % 2},{'' if n % 3 else n + 1}", "merged cells"),
        ("file,label,set", lambda n: f"{n % 2},{'train' if n else 'abroad'}", "abroad is not"),
        ("file,label", lambda n: ("A", "B", "A; B")[n % 3], "joins several"),
    ],
)
def test_a_doubtful_column_is_never_guessed_at(tmp_path, header, row, message):
    with pytest.raises(UserError, match=message):
        read(build(tmp_path, FLAT, meta=table(header, lambda n: f"im{n:02d},{row(n)}")))


@pytest.mark.parametrize(
    ("column", "cells"), [("Usage", ("Training", "PublicTest")), ("is_test", "01"), ("x", "..")]
)
def test_a_test_split_is_kept_however_it_is_marked(tmp_path, column, cells):
    rows = table(f"file,label,{column}", lambda n: f"im{n:02d},{n % 2},{cells[n > 8]}")
    build(tmp_path, FLAT, meta=rows)
    if column == "x":
        (tmp_path / "test_list.txt").write_text("im09.png\nim10.png\nim11.png\n")
    assert (read(tmp_path)["split"] == "test").tolist() == [False] * 9 + [True] * 3


def test_both_eyes_are_one_patient(tmp_path):
    eyes = [f"eyes/{n}_{side}.jpg" for n in range(12) for side in ("left", "right")]
    rows = table("Left-Fundus,Right-Fundus,label", lambda n: f"{n}_left,{n}_right,{n % 2}")
    index = read(build(tmp_path, eyes, meta=rows))
    assert index.groupby("group")["label"].agg("".join).isin(["00", "11"]).sum() == 12


def test_a_mask_under_any_suffix_is_known_by_its_pixels(tmp_path):
    for path in sorted(class_folders(tmp_path, {"a": 3, "b": 3}).rglob("*.png")):
        save(path.with_stem(f"{path.stem}-d"), np.eye(16, dtype=np.uint8) * 255)
        shutil.copy(path, path.with_stem(f"{path.stem}_zoomed"))
    assert left_out(tmp_path) == {"masks": 6}


def test_pcams_full_slide_table_gives_the_groups(tmp_path):
    labels = table("id,label", lambda n: f"im{n:02d},{n % 2}")
    slides = table("id,wsi", lambda n: f"im{n:02d},camelyon16_train_tumor_00{n // 3}")
    build(tmp_path, FLAT, train_labels=labels, patch_id_wsi_full=slides)
    assert read(tmp_path, "pcam")["group"].nunique() == 4


def test_a_find_that_supplies_labels_is_not_asked_about_them(tmp_path):
    data = build(tmp_path / "data", [f"{7000 + n}/{'ab'[n % 2]}.png" for n in range(8)])
    (tmp_path / "mine.py").write_text(
        "from engine.data.sources import find_images\n"
        "def find(config):\n"
        "    index = find_images(config)\n"
        "    return index.assign(label=index['id'].str[-5])\n"
    )
    assert "".join(read(data, str(tmp_path / "mine.py"))["label"]) == "abababab"


def test_matching_namesakes_is_not_quadratic():
    paths = [f"train/patient{n}/study1/view1.jpg" for n in range(30_000)]
    begun = time.process_time()
    assert Matcher(paths).positions([f"v1/{p}" for p in paths]).tolist() == list(range(30_000))
    assert time.process_time() - begun < 60  # all pairs would take a quarter of an hour


def test_threads_keep_their_own_place_in_a_zip(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.png", "x")
    shared = files._archive(str(tmp_path / "a.zip")).fp
    shared.seek(2)
    with ThreadPoolExecutor(1) as other:
        other.submit(shared.read, 20).result()
    assert shared.seek(1, 1) == 3


def random_layout(rng):
    """Paths, tables, and each path's true label, patient and split."""
    classes = rng.choice(
        [("benign", "malignant"), ("0", "1"), ("Cat", "Dog", "Fox"), ("AMD", "DME")]
    )
    patient = rng.choice(["patient{:03d}", "P{}", "{}", "TCGA-A{}-01", "Subject_{}"])
    split_names = rng.choice(
        [("", ""), ("train", "val"), ("seg_train", "seg_test"), ("Training Set", "TestData")]
    )
    labels_in, patients_in = rng.choice(["folder", "table"]), rng.choice(["folder", "table", ""])
    levels = ["class"] * (labels_in == "folder") + ["patient"] * (patients_in == "folder")
    rng.shuffle(levels)
    wrapper, store = rng.choice(["", "data/", "Study v2/archive/"]), rng.choice(["", "images/"])
    numbered_anew, truth = rng.random() < 0.3, {}
    for number in range(36):
        own = {
            "class": classes[number // 2 % len(classes)],
            "patient": patient.format(100 + number // 3),
        }
        split = split_names[number >= 24]
        folder = wrapper + (split and split + "/") + store + "".join(own[n] + "/" for n in levels)
        name = sum(path.startswith(folder) for path in truth) if numbered_anew else f"im{number}"
        kind = split and ("train" if number < 24 else "valid" if split == "val" else "test")
        truth[f"{folder}{name}.png"] = (own["class"], own["patient"] if patients_in else "", kind)
    header = [rng.choice(["file", "Image Index", "id_code", "SOPName"])]
    header += [rng.choice(["label", "Diagnosis", "dx", "relapse"])] * (labels_in == "table")
    spellings = ["PatientID", "patientId", "Patient ID", "subject", "lesion_id"]
    header += [rng.choice(spellings)] * (patients_in == "table")
    per_split, spell, tables = rng.random() < 0.5, rng.choice(["path", "name", "stem"]), {}
    for path, (label, who, kind) in truth.items() if len(header) > 1 else ():
        name = path.rpartition("/")[2]
        file = path if numbered_anew or spell == "path" else name if spell == "name" else name[:-4]
        cells = [file, *[label] * (labels_in == "table"), *[who] * (patients_in == "table")]
        where = wrapper.replace("/", "__") + (f"{kind}_meta" if per_split and kind else "meta")
        tables.setdefault(where, [",".join(header)]).append(",".join(cells))
    return truth, tables


def test_random_layouts_are_read_right_and_seldom_refused(tmp_path):
    refused = []
    for seed in range(150):
        truth, tables = random_layout(random.Random(seed))
        try:
            index = read(build(tmp_path / str(seed), truth, **tables))
        except UserError as error:
            refused.append((seed, str(error)))
            continue
        assert sorted(index.index) == sorted(truth), seed
        labels, patients, splits = zip(*(truth[path] for path in index.index), strict=True)
        assert (tuple(index["label"]), tuple(index["split"])) == (labels, splits), seed
        assert same_partition(index["group"].tolist(), patients), seed
    assert len(refused) <= 3, refused


@pytest.mark.parametrize("flags", [{}, {"label_column": "diagnosis"}])
def test_a_table_that_matches_nothing_is_named_before_the_folders(tmp_path, flags):
    paths = [f"{7001 + n}/{n}{k}.png" for n in range(8) for k in "ab"]
    rows = ["PatientID,diagnosis", *(f"MRN-{n},{'ab'[n % 2]}" for n in range(8))]
    with pytest.raises(UserError, match=r"^No id in labels.csv matches a file.*MRN-0"):
        read(build(tmp_path, paths, labels=rows), **flags)
