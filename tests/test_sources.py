import gzip
import shutil
import zipfile

import h5py
import numpy as np
import pandas as pd
import pytest
from samples import SIDE, class_folders, picture, save

import engine
from engine import UserError, assembly, recipes
from engine.data import dataset, files, stores
from engine.data.pixels import surveys
from engine.errors import PatchjetError
from engine.progress import quiet


def find(config, data, **settings):
    return recipes.find(engine.configure(config, data=data, **settings)).set_index("id")


def touch(root, *names):
    rng = np.random.default_rng(0)
    for name in names:
        save(root / name, picture(rng, 0))
    return root


def survey(data, config="images", progress=quiet):
    config = engine.configure(config, data=data, image_size=SIDE)
    return assembly.inputs(config).load(recipes.find(config), True, progress)


@pytest.mark.parametrize("zipped", [False, True])
def test_kaggles_layout(tmp_path, zipped):
    root = touch(tmp_path / "wrap", "train/007.tif", "train/12e3.tif", "test/c.tif")
    (root / "train_labels.csv").write_text("id,label\n007,1\n12e3,0\n")
    (root / "sample_submission.csv").write_text("id,label\nc,0\n")
    (root / "patch_id_wsi.csv").write_text("id,wsi\n007,slide_4\n")
    data = shutil.make_archive(tmp_path / "a", "zip", tmp_path, "wrap") if zipped else root
    index = find("pcam", data)
    assert index["label"].tolist() == ["", "1", "0"]
    assert index["group"].tolist() == ["", "slide_4", ""]


def test_official_hdf5_files_plain_and_gzipped(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(2, 4, SIDE, SIDE, 3), dtype=np.uint8)
    for split, x in zip(("train", "valid"), pixels, strict=True):
        stem = tmp_path / f"camelyonpatch_level_2_split_{split}"
        for key, values in (("x", x), ("y", np.uint8([0, 1, 1, 0]).reshape(4, 1, 1, 1))):
            with h5py.File(f"{stem}_{key}.h5", "w") as stored:
                stored[key] = values
        pd.DataFrame({"coord_y": 1, "wsi": [f"{split}_slide"] * 4}).to_csv(f"{stem}_meta.csv")
    for path in list(tmp_path.glob("*valid*.h5")):
        path.with_suffix(".h5.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    data = survey(tmp_path, "pcam")
    np.testing.assert_array_equal(stores.read(data.store, np.arange(8)), np.concatenate(pixels))
    assert "".join(data.index["label"]) == "01100110"
    assert (data.index["group"] == data.index["split"] + "_slide").all()


def test_clutter_is_neither_image_nor_class(tmp_path):
    clutter = ("a/._1.png", "__MACOSX/a/1.png", "a/.ipynb_checkpoints/1.png")
    touch(tmp_path, "a/1.png", "b/2.PNG", *clutter)
    for name in ("a/Thumbs.db", ".DS_Store", "README.md"):
        (tmp_path / name).write_text("x")
    assert find("images", tmp_path)["label"].to_dict() == {"a/1.png": "a", "b/2.PNG": "b"}


@pytest.mark.parametrize(
    "names",
    [
        ("PetImages/Cat/1.jpg", "PetImages/Dog/1.jpg"),
        ("train/cat.0.jpg", "train/dog.0.jpg"),
        ("training_set/cats/cat.1.jpg", "training_set/dogs/dog.1.jpg"),
    ],
)
def test_pets_have_the_same_classes_in_every_layout(tmp_path, names):
    assert find("dogs_vs_cats", touch(tmp_path, *names))["label"].tolist() == ["Cat", "Dog"]


def test_x_rays_are_grouped_by_patient_within_a_split(tmp_path):
    names = [
        "test/PNEUMONIA/person1_virus_9.jpeg",
        "train/NORMAL/IM-0115-0001.jpeg",
        "train/PNEUMONIA/person1_bacteria_1.jpeg",
        "val/PNEUMONIA/person1_virus_2.jpeg",
    ]
    index = find("pneumonia:subtype", touch(tmp_path / "chest_xray", *names).parent)
    assert index["label"].tolist() == ["VIRAL", "NORMAL", "BACTERIAL", "VIRAL"]
    assert index["split"].tolist() == ["test", "train", "train", "train"]
    assert pd.factorize(index["group"])[0].tolist() == [0, 1, 2, 2]


def test_prostate_takes_cores_or_patches(tmp_path):
    patches = ("patches/cancer/1_red_1_1.tif", "patches/no_cancer/1_red_2_2.tif")
    touch(tmp_path, "images/1_red.jpg", "images/2_green.jpg", *patches)
    assert find("prostate", tmp_path)["label"].tolist() == ["cancer", "benign", "", ""]
    index = find("prostate:patches", tmp_path)
    assert index["label"].tolist() == ["", "", "cancer", "benign"]
    assert set(index["group"][2:]) == {"1_red"}


def test_a_label_table_with_columns_chosen_by_flag(tmp_path):
    touch(tmp_path, "scans/a.png", "scans/b.png")
    rows = "Scan;Finding;Who;Set\nscans\\a.png;yes;p1;Train\nb;no;p2;val\nlost;no;p3;train\n"
    (tmp_path / "list.csv").write_text(rows)
    named = {"id": "scan", "label": "finding", "group": "who", "split": "set"}
    index = find("images", tmp_path / "list.csv", **{f"{k}_column": v for k, v in named.items()})
    assert index[["kind", "label", "group", "split"]].agg(" ".join, axis=1).to_dict() == {
        "lost": "missing no  train",
        "scans/a.png": "file yes p1 train",
        "scans/b.png": "file no p2 valid",
    }


def test_the_cache_is_reused_until_a_file_changes(tmp_path):
    class_folders(tmp_path, {"a": 3, "b": 3})
    survey(tmp_path)
    events = []
    survey(tmp_path, progress=events.append)
    assert not events
    new = picture(np.random.default_rng(9), 2)
    save(tmp_path / "a/0000.png", new)
    np.testing.assert_array_equal(stores.read(survey(tmp_path).store, np.arange(1))[0], new)


def test_an_interrupted_decode_leaves_nothing_that_is_trusted(tmp_path, images, monkeypatch):
    def interrupt(event):
        raise KeyboardInterrupt

    copy = shutil.copytree(images, tmp_path / "copy")
    with pytest.raises(KeyboardInterrupt):
        survey(copy, progress=interrupt)
    monkeypatch.setattr(surveys, "_PROCESSES_FROM", 0)  # the path that large sets take
    again, first = (stores.read(survey(path).store, np.arange(103)) for path in (copy, images))
    np.testing.assert_array_equal(again, first)


@pytest.mark.parametrize(("bad", "total", "stops"), [(10, 20, 0), (11, 1100, 0), (11, 1099, 1)])
def test_bad_files_stop_a_job_past_both_ten_and_one_percent(bad, total, stops):
    skipped, notes = pd.DataFrame({"id": ["a.jpg"] * bad, "problem": "empty"}), []
    if stops:
        with pytest.raises(UserError, match="too many"):
            dataset.tolerate(skipped, total - bad, notes.append)
    else:
        dataset.tolerate(skipped, total - bad, notes.append)
        assert f"Left out {bad}" in notes[0].text


def test_an_archive_that_unpacks_too_far_is_refused_unread(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a/1.png", b"x")
        archive.filelist[0].file_size = 3 * 10**9
    with pytest.raises(UserError, match=r"unpacks to 3\.0 GB"):
        files.list_files(tmp_path / "a.zip")


def test_a_member_is_unpacked_inside_the_cache_whatever_its_name(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("../../slide.svs", b"x")
    (member,) = files.locations(files.list_files(tmp_path / "a.zip"))
    assert files.local_path(member, str(tmp_path)).parent == tmp_path / "patchjet/unpacked"


def test_too_many_classes_are_refused(tmp_path, cli):
    (tmp_path / "t.csv").write_text("label,x\n" + "".join(f"c{n},1\n" for n in range(1001)))
    flags = (f"--data={tmp_path}/t.csv", f"--workdir={tmp_path}/run")
    assert "the limit is 1,000" in cli("--config=table", *flags, status=2).err


@pytest.mark.parametrize(
    "rows",
    [np.arange(3000), np.arange(1, 3000, 3), np.arange(3000)[::-1], [5, 5, 6, 9, 2999, 0], []],
)
def test_cached_pixels_are_read_in_any_order(tmp_path, rows):
    pixels = np.random.default_rng(0).integers(256, size=(3000, 8, 8, 3), dtype=np.uint8)
    pixels.tofile(tmp_path / "pixels")
    cached, rows = stores.Cached(tmp_path / "pixels", (8, 8, 3)), np.array(rows, int)
    np.testing.assert_array_equal(stores.read(cached, rows), pixels[rows])
    with pytest.raises(PatchjetError, match="cut short"):
        stores.read(cached, np.array([2998, 3000]))


def test_a_broken_link_is_named_and_the_rest_is_read(tmp_path):
    root = touch(tmp_path, "a/1.png", "b/2.png")
    (root / "b/3.png").symlink_to(root / "gone.png")
    data = survey(root)
    assert data.index["id"].tolist() == ["a/1.png", "b/2.png"]
    assert data.skipped.to_numpy().tolist() == [["b/3.png", "no such file"]]
