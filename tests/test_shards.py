import functools
import http.server
import shutil
import threading

import jax
import numpy as np
import pytest
from samples import SIDE, class_folders, tiny

import engine
from engine import UserError, assembly, recipes
from engine.data.feeds import feeds
from engine.data.feeds.lanes import Batch, Lanes
from engine.data.pixels import cache
from engine.data.sources import shards
from engine.progress import quiet
from engine.training import devices
from engine.workflows import train
from engine.workflows.pack import pack

tfds = shards.tfds()


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """Loose files of three kinds, and their shards."""
    loose = tmp_path_factory.mktemp("loose")
    class_folders(loose / "train", {"a": 25, "b": 12}, ".tif")
    class_folders(loose / "train", {"a": 6, "b": 7}, ".jpg", seed=1)
    class_folders(loose / "valid", {"a": 4, "b": 5}, seed=2)
    output = tmp_path_factory.mktemp("packed") / "shards"
    assert pack(engine.configure("images", data=loose), output) == {"train": 50, "valid": 9}
    return loose, output


def survey(data, keep_pixels=True, **settings):
    config = engine.configure("images", data=data, image_size=SIDE, **settings)
    return assembly.inputs(config).load(recipes.find(config), keep_pixels, quiet)


def test_tfds_opens_our_shards_and_finds_the_original_bytes(packed):
    loose, output = packed
    builder = tfds.builder_from_directory(str(output))
    examples = list(builder.as_dataset(split="train").as_numpy_iterator())
    assert len(examples) == 50
    for example in examples:
        path = loose / example["id"].decode()
        assert example["image"] == path.read_bytes()
        assert builder.info.features["label"].int2str(example["label"]) == path.parent.name


def test_shards_give_the_examples_of_the_loose_files(packed):
    loose, output = (survey(path).index.set_index("id").sort_index() for path in packed)
    assert loose[["label", "split", "digest"]].equals(output[["label", "split", "digest"]])


@pytest.mark.parametrize(("source", "cached"), [(0, False), (1, False), (0, True)])
def test_the_stream_gives_the_resident_feeds_batches_and_each_example_once(
    packed, source, cached, monkeypatch
):
    if cached:
        monkeypatch.setattr(feeds.shards, "tensorflow", None)
    rows, lanes = np.arange(59), Lanes(59, 4, feeds.SHARD_RUN if source else 1)
    examples, sharding = Batch(rows, rows, np.ones(59)), devices.by_lane(4, 3)
    resident = feeds.ResidentFeed(survey(packed[source]).store, examples, lanes, sharding)
    stream = feeds.StreamFeed(survey(packed[source], cached).store, examples, lanes, sharding)
    wanted = jax.device_get(list(resident.batches(3, 1)))
    for first in (0, 11):
        np.testing.assert_equal(jax.device_get(list(stream.batches(3, 1, first))), wanted[first:])
    seen = np.concatenate([batch.labels[batch.weights > 0] for batch in wanted])
    assert sorted(seen) == rows.tolist()
    assert all(np.ptp(batch.labels) > 29 for batch in wanted)  # sorted data, mixed batches


@pytest.mark.parametrize("name", ["patchjet.json", "dataset_info.json", "features.json"])
def test_a_damaged_description_of_shards_is_named(packed, tmp_path, cli, name):
    copy = shutil.copytree(packed[1], tmp_path / "shards")
    (copy / name).write_bytes(bytes(40))
    flags = ("--config=images", f"--data={copy}", f"--workdir={tmp_path}/run")
    assert "is damaged" in cli(*flags, status=2).err


def test_auto_streams_what_does_not_fit_and_says_so(packed, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "free_bytes", lambda: 10**8)
    events = []
    data, config = train.load_data(tiny(packed[1], tmp_path, image_size=1024), events.append, None)
    assert (config.feed, data.store.decodes) == ("stream", False)
    assert "Using the stream feed" in events[-1].text
    monkeypatch.setattr(cache.Slot, "has_room", lambda *_: False)
    assert train.load_data(tiny(packed[1], tmp_path), quiet, None)[0].store.decodes


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_truncated_shard_is_named(packed, tmp_path, kept):
    copy = shutil.copytree(packed[1], tmp_path / "copy")
    (shard,) = copy.glob("*train.tfrecord*")
    shard.write_bytes(shard.read_bytes()[: int(kept * shard.stat().st_size)])
    with pytest.raises(UserError, match=f"{shard.name} is.* truncated"):
        survey(copy)


class LoopbackPatches(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    url = ""

    def _info(self):
        features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(names="ab")}
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "label"),
        )

    def _split_generators(self, manager):
        return {"train": self._generate_examples(manager.download_and_extract(self.url))}

    def _generate_examples(self, folder):
        for path in folder.glob("*/*.png"):
            yield path.name, {"image": path, "label": path.parent.name}


def test_a_tfds_data_set_is_downloaded_only_when_asked_and_trains(tmp_path, monkeypatch):
    loose = class_folders(tmp_path / "loose", {"a": 20, "b": 20})
    shutil.make_archive(tmp_path / "patches", "zip", loose)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with pytest.raises(UserError, match="Add --download"):
        survey("tfds:loopback_patches")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        LoopbackPatches.url = f"http://127.0.0.1:{server.server_port}/patches.zip"
        fetched = survey("tfds:loopback_patches", download=True).index
        server.shutdown()
    pairs = [
        sorted(zip(i["digest"], i["label"], strict=True)) for i in (fetched, survey(loose).index)
    ]
    assert pairs[0] == pairs[1]
    config = tiny("tfds:loopback_patches", tmp_path / "run", feed="stream")
    assert engine.train(config).metrics["auc"] > 0.9


@pytest.mark.parametrize(
    ("config", "name", "names", "extra"),
    [
        ("pcam", "patch_camelyon", ["0", "1"], "id"),
        ("dogs_vs_cats", "cats_vs_dogs", ["Cat", "Dog"], "image/filename"),
    ],
)
def test_tfdss_own_builders(tmp_path, monkeypatch, config, name, names, extra):
    """Their real features and formats, filled with generated images instead of the download."""
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    config = engine.configure(config, data="" if config == "pcam" else f"tfds:{name}")
    with pytest.raises(UserError, match="--download"):
        recipes.find(config)
    builder, pixels = tfds.builder(name, data_dir=tmp_path), np.zeros((96, 96, 3), np.uint8)
    examples = [(n, {"image": pixels + n, "label": n % 2, extra: f"n{n}"}) for n in range(4)]
    monkeypatch.setattr(builder, "_split_generators", lambda _: {"train": iter(examples)})
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    index = assembly.inputs(config).load(recipes.find(config), True, quiet).index.sort_values("id")
    assert index["label"].tolist() == names * 2
    assert index["digest"].is_unique
