import html
import re
import shlex
import shutil

import flax.linen as nn
import jax
import numpy as np
import pandas as pd
import pytest
from models import classifier
from playwright.sync_api import sync_playwright
from samples import class_folders, tiny, tiny_flags, weights

import engine
from engine.evaluation.predictions import Decision
from engine.evaluation.scored import Scored
from engine.models import introspection
from engine.reports import pages, scores
from engine.reports.pictures import Gallery
from engine.workflows.inspect import inspect

MARKUP = "<img src=x onerror=alert(1)>$a^$"


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_every_page_opens_offline_fits_its_window_and_keeps_names_as_text(tmp_path, cli):
    data = class_folders(tmp_path / "data", {MARKUP: 30, "=1+1": 30})
    model, given = f"--workdir={tmp_path}/run", ("--config=images", f"--data={data}")
    cli(*tiny_flags(data, tmp_path / "run", report=True, learning_rate=1e-9))
    cli("sweep", *tiny_flags(data, tmp_path / "sweep", report=True), "--vary=epochs=1,2")
    cli("baseline", *given, "--features=histogram", f"--workdir={tmp_path}/baseline")
    cli("inspect", *given, f"--output={tmp_path}/inspect.html")
    cli("predict", model, f"--data={data}", f"--gallery={tmp_path}/gallery.html")
    cli("explain", model, f"--data={data}/=1+1/1000.png", f"--output={tmp_path}/explain.html")
    found = list(tmp_path.rglob("*.html"))
    assert len(found) == 6
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, requests = browser.new_page(), set()
        page.on("request", lambda request: requests.add(request.url))
        for path in found:
            page.goto(path.as_uri())
            assert MARKUP in page.inner_text("body"), path
            assert (
                page.evaluate("[...document.images].map(i => i.naturalWidth > 0)").count(False) == 0
            )
            for width in (1280, 375):
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate("document.documentElement.scrollWidth") <= width, path
    assert {url for url in requests if not url.startswith("data:")} == {p.as_uri() for p in found}


def test_the_reports_command_reproduces_the_run(images, tmp_path, cli):
    """--flips=none is the engine's default but not the recipe's, so it must be spelled out."""
    run = engine.train(tiny(images, tmp_path / "a", report=True, flips="none", model="dense1"))
    (command,) = re.findall("<pre>(.*)</pre>", (run.path / "report.html").read_text())
    cli(*shlex.split(html.unescape(command))[1:-1], f"--workdir={tmp_path}/b", "--noreport")
    np.testing.assert_array_equal(weights(tmp_path / "b"), weights(run.path))


def test_inspect_leads_with_what_needs_attention(tmp_path):
    data = tmp_path / "data"
    class_folders(data / "train", {"a": 10, "b": 10})
    class_folders(data / "valid", {"a": 3, "b": 3}, seed=1)
    shutil.copy(data / "train/a/0000.png", data / "train/b/twin.png")
    shutil.copy(data / "train/a/0001.png", data / "valid/a/leak.png")
    (data / "train/a/empty.png").touch()
    findings = inspect(engine.configure("images", data=data), tmp_path / "page.html")
    assert [set(finding.rows["id"]) for finding in findings[:3]] == [
        {"train/a/empty.png"},
        {"train/a/0000.png", "train/b/twin.png"},
        {"train/a/0001.png", "valid/a/leak.png"},
    ]


def test_inspect_shows_a_tables_missing_values(tmp_path):
    rows = "".join(f"{n % 2},{n},{n if n != 3 else ''}\n" for n in range(20))
    (tmp_path / "t.csv").write_text("label,x,y\n" + rows)
    (finding,) = inspect(engine.configure("table", data=tmp_path / "t.csv"), tmp_path / "page.html")
    assert finding.rows[["line", "column"]].to_numpy().tolist() == [[5, "y"]]


def test_a_hundred_classes_still_give_a_short_page(tmp_path):
    rng, decision = np.random.default_rng(0), Decision(tuple(f"c{n}" for n in range(100)))
    examples = pd.DataFrame({"label": rng.choice(decision.classes, 5000), "group": ""})
    table = decision.table(examples.assign(id="x"), rng.dirichlet(np.ones(100), 5000))
    marks = pd.DataFrame({"trained_on": [False], "in_trained_groups": [False]})
    scored = Scored(table, decision, marks, "valid", "", "", 0)
    sections = scores.sections(scored, scored.scores(), Gallery(lambda ids: [""] * len(ids)))
    pages.write(tmp_path / "page.html", "scores.html", **sections)
    assert (tmp_path / "page.html").read_text().count("<tr>") == 21


def test_grad_cam_points_at_the_evidence():
    class RedDetector(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            red = nn.Conv(1, (1, 1), kernel_init=lambda *_: np.float32([[[[1], [0], [0]]]]))
            return red(x).mean((1, 2))

    image = np.zeros((8, 8, 3), np.uint8)
    image[2, 5, 0] = image[6, 1, 1] = 255
    model = classifier(engine.Config(image_size=8), module=RedDetector())
    variables = model.init(jax.random.key(0), image[None])
    heat, maps = introspection.explain(model, variables, image, 1)
    assert np.argwhere(heat).tolist() == [[2, 5]]
    assert list(maps) == ["Conv_0"]
