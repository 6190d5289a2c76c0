import os
import tempfile

import pandas as pd
import pytest
from samples import class_folders, tiny

import engine
from engine import host
from engine.data.labels import annotation
from engine.data.labels.columns import Reading
from engine.data.sources import Source, indexes
from engine.errors import UserError

BY_USER = f"patchjet-{os.geteuid()}"
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make another user's folder")


@pytest.fixture
def fallback(tmp_path, monkeypatch):
    """Where the cache goes, now that nothing can be made in the home folder, even by root."""
    (tmp_path / "home").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / BY_USER


def another_users(folder):
    (folder / "pixels").mkdir(parents=True)
    folder.chmod(0o777)
    os.chown(folder, 12345, 12345)
    return folder


def test_training_works_with_a_read_only_home(images, tmp_path, fallback, cli):
    engine.train(tiny(images, tmp_path / "run", model="dense3", epochs=1))
    assert list(fallback.glob("pixels/*/pixels"))
    assert fallback.stat().st_mode & 0o777 == 0o700
    cli("cache", "--clear")
    assert not list(fallback.iterdir())


@as_root
@pytest.mark.parametrize("kind", ["folder", "their link", "our link"])
def test_another_users_fallback_is_never_used(tmp_path, fallback, kind):
    if kind == "folder":
        another_users(fallback)
    elif kind == "our link":
        fallback.symlink_to(another_users(tmp_path / "theirs"))
    else:
        (tmp_path / "ours").mkdir()
        fallback.symlink_to(tmp_path / "ours")
        os.lchown(fallback, 12345, 12345)
    with pytest.raises(UserError, match="--cache_dir"):
        host.cache_folder("", "compiled")
    assert not (fallback / "compiled").exists()


@as_root
def test_two_users_can_pass_the_same_cache_dir(tmp_path, cli):
    theirs = another_users(tmp_path / "patchjet")
    assert host.cache_folder(str(tmp_path), "pixels") == tmp_path / BY_USER / "pixels"
    cli("cache", f"--cache_dir={tmp_path}", "--clear")
    assert (theirs / "pixels").exists()
    assert not (tmp_path / BY_USER / "pixels").exists()


def test_an_existing_cache_is_kept_and_closed_to_others(tmp_path):
    (tmp_path / "patchjet").mkdir()
    (tmp_path / "patchjet").chmod(0o777)
    assert host.cache_folder(str(tmp_path), "pixels") == tmp_path / "patchjet/pixels"
    assert (tmp_path / "patchjet").stat().st_mode & 0o777 == 0o700


def test_a_cached_index_is_the_fresh_one_whatever_changes(tmp_path, monkeypatch):
    data = class_folders(tmp_path / "data", {"images": 6})
    rows = [f"000{n},{'ab'[n % 2]},{'yx'[n % 2]},p{n // 2}" for n in (0, 1, 2, 3, 4, 9)]
    made, annotated = [], annotation.annotated
    monkeypatch.setattr(annotation, "annotated", lambda *given: made.append(1) or annotated(*given))

    def is_made_anew(path=data, **reading):
        source = Source(str(path), str(tmp_path), reading=Reading(**reading))
        monkeypatch.setattr(indexes, "_WORTH_KEEPING", 100)
        fresh = source.images()
        monkeypatch.setattr(indexes, "_WORTH_KEEPING", 1)
        made.clear()
        for _ in range(2):
            pd.testing.assert_frame_equal(source.images(), fresh)
        return made == [1]

    for path in (data / "labels.csv", data):
        for label in "ba":  # the file keeps its size
            rows[0] = f"0000,{label},y,p0"
            (data / "labels.csv").write_text("\n".join(["id,label,other,patient", *rows]))
            assert is_made_anew(path)
    assert not is_made_anew()
    (data / "images/0005.png").rename(data / "images/0009.png")
    assert is_made_anew()
    assert is_made_anew(label_column="other")
    for kept in tmp_path.glob("patchjet/pixels/*.index"):
        kept.write_bytes(kept.read_bytes()[:-99])
    assert is_made_anew(label_column="other")
