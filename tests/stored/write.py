"""Writes the archive of stored runs that test_stored.py opens, with a release's own code.

cd A_CHECKOUT_OF_THE_RELEASE; PYTHONPATH=. python .../write.py EMPTY_FOLDER .../format1.zip

The archive has data/, the runs in stored/, and what the release made of them in expected/.
"""

import contextlib
import os
import shutil
import signal
import sys
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

os.environ["JAX_NUM_CPU_DEVICES"] = "8"  # as in the tests

import engine
from engine.commands import main
from engine.progress import Advance

ROOT, ARCHIVE = map(Path, sys.argv[1:])
SMALL = {"image_size": 16, "width": 4, "stages": 2, "batch_size": 8, "epochs": 4, "jitter": 2}
rng = np.random.default_rng(0)


def stripes(across, shape=(16, 16)):
    wave = np.sin(np.arange(max(shape)) * 1.3 + rng.uniform(0, 6))
    plane = wave[: shape[0], None] if across else wave[None, : shape[1]]
    return np.clip(0.5 + 0.2 * plane + rng.normal(0, 0.1, shape), 0, 1)


def save(name, image):
    (ROOT / "data" / name).parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(ROOT / "data" / name), image)


def stained(plane):
    return (plane[..., None] * (200, 90, 230)).astype(np.uint8)


def configured(name, config, data, **settings):
    return engine.configure(
        config, data=ROOT / "data" / data, workdir=ROOT / "stored" / name, report=False, **settings
    )


def expect(name, data):
    table = engine.load(ROOT / "stored" / name).predict(ROOT / "data" / data)
    table.to_csv(ROOT / "expected" / f"{name}.csv", index=False)


def stop_in_second_epoch(event):
    if isinstance(event, Advance) and event.stage.startswith("epoch 2/"):
        signal.raise_signal(signal.SIGINT)


for n in range(40):
    # Folders of patients, which this release did not group by.
    save(
        f"pictures/{('melanoma', 'nevus')[n % 2]}/patient_{n % 10}/{n}.png", stained(stripes(n % 2))
    )
    deep = stripes(n % 2) * (1000, 4000, 16000)[n % 3]
    save(f"deep/{('normal', 'tumour')[n % 2]}/{n}.png", deep.astype(np.uint16))
for n in range(12):
    save(f"cores/{('benign', 'cancer')[n % 2]}/{n}.png", stained(stripes(n % 2, (41, 57))))
rows = pd.DataFrame({"id": range(60), "PatientID": np.arange(60) // 2, "label": np.arange(60) % 2})
rows = rows.assign(area=rng.normal(rows["label"] * 2), texture=rng.normal(size=60)).round(3)
rows.to_csv(ROOT / "data/rows.csv", index=False)
(ROOT / "expected").mkdir()

for name, config, data, settings in [
    ("pictures", "images", "pictures", SMALL | {"target_recall": 0.9}),
    ("deep", "images", "deep", SMALL | {"channels": 1}),
    ("tiles", "images", "cores", SMALL | {"tiles": True}),
    ("table", "table", "rows.csv", {"epochs": 4}),
]:
    engine.train(configured(name, config, data, **settings))
    expect(name, data)

folds = {"data": ROOT / "data/rows.csv", "epochs": 4, "folds": 2, "target_recall": 0.9}
engine.sweep("table", {"seed": [0]}, workdir=ROOT / "stored/sweep", report=False, **folds)
expect("sweep", "rows.csv")

for name, data, settings in [
    ("unfinished", "pictures", SMALL),
    ("unfinished_deep", "deep", SMALL | {"channels": 1}),
]:
    config = configured(name, "images", data, **settings)
    with contextlib.suppress(engine.PatchjetError):
        engine.train(config, stop_in_second_epoch)
    resumed = shutil.copytree(config.workdir, ROOT / "stored/resumed")
    engine.train(config.replace(workdir=resumed))
    shutil.move(resumed / "predictions.csv", ROOT / f"expected/{name}.csv")
    shutil.rmtree(resumed)

main.run(
    ["pack", "--config=images", f"--data={ROOT}/data/pictures", f"--output={ROOT}/stored/shards"]
)
shutil.make_archive(str(ARCHIVE.with_suffix("")), "zip", ROOT)
