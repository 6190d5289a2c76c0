import json

import numpy as np
import pytest
from samples import picture, save, tiny

import engine
from engine import UserError, assembly
from engine.data import files
from engine.data.labels import outlines
from engine.data.labels.outlines import BORDER, REST


def square(left, top, side):
    return [
        [left, top],
        [left + side, top],
        [left + side, top + side],
        [left, top + side],
        [left, top],
    ]


def qupath(path, *regions):
    features = [
        {
            "type": "Feature",
            "geometry": {"type": "MultiPolygon", "coordinates": parts},
            "properties": {"objectType": "annotation", "classification": {"name": name}},
        }
        for name, parts in regions
    ]
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


def asap(path, *regions):
    drawn = "".join(
        f'<Annotation Type="Polygon" PartOfGroup="{name}"><Coordinates>'
        + "".join(f'<Coordinate Order="{n}" X="{x},0" Y="{y}"/>' for n, (x, y) in enumerate(ring))
        + "</Coordinates></Annotation>"
        for name, ring in regions
    )
    path.write_text(f"<ASAP_Annotations><Annotations>{drawn}</Annotations></ASAP_Annotations>")
    return path


def classes_at(path, corners, origin=(0, 0)):
    boxes = np.hstack([corners, np.add(corners, 10)])
    return outlines.classes_at(
        boxes, outlines.read(files.of_file(path, path.name), origin)
    ).tolist()


def test_holes_parts_borders_and_the_scanned_areas_origin(tmp_path):
    parts = [[square(0, 0, 50), square(20, 20, 10)], [square(100, 0, 13)]]
    path = qupath(tmp_path / "a.geojson", ("Tumor", parts), ("Stroma", [[square(40, 40, 10)]]))
    corners = np.array([[0, 0], [20, 20], [100, 0], [110, 0], [40, 40], [70, 70]])
    wanted = ["Tumor", REST, "Tumor", BORDER, "Stroma", REST]
    assert classes_at(path, corners) == classes_at(path, corners + 500, (500, 500)) == wanted


@pytest.mark.parametrize(
    ("outer", "hole", "name"), [("_0", "_2", "tumour"), ("metastases", "normal", "metastases")]
)
def test_camelyons_groups_and_an_outline_that_crosses_itself(tmp_path, outer, hole, name):
    bow = [[100, 0], [200, 100], [200, 0], [100, 100]]
    path = asap(
        tmp_path / "a.xml", (outer, square(0, 0, 50)), (hole, square(20, 20, 10)), (outer, bow)
    )
    assert classes_at(path, [[0, 0], [20, 20], [105, 45], [185, 45]]) == [name, REST, name, name]


@pytest.fixture
def drawn(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(6):
        image, left = picture(rng, 0, 96), 16 * (number % 3)
        image[16:64, left : left + 48] = picture(rng, 2, 48)
        save(tmp_path / f"slides/s{number}.png", image)
        qupath(tmp_path / f"drawn/s{number}.geojson", ("Tumor", [[square(left, 16, 48)]]))
    return tiny(tmp_path / "slides", tmp_path / "run", tiles=True, annotations=tmp_path / "drawn")


def test_tiles_learn_their_regions_and_slides_stay_together(drawn, tmp_path):
    run = engine.train(drawn.replace(report=True))
    examples = run.examples()
    assert examples["label"].value_counts().to_dict() == {"normal": 27 * 6, "Tumor": 9 * 6}
    assert (examples.groupby("group")["split"].nunique() == 1).all()
    scores = engine.evaluate(run.path, report=False)
    assert (scores["auc"], scores["trained_on"]) == (1, 0)
    seen = engine.load(run.path).predict(tmp_path / "slides/s1.png")
    assert (seen["prediction"][0], seen["largest_region"][0]) == ("", 9)


def test_a_slide_without_a_file_is_normal_only_if_its_label_says_so(drawn, tmp_path):
    (tmp_path / "drawn/s5.geojson").unlink()
    with pytest.raises(UserError, match=r"no annotation file for s5\.png"):
        assembly.find(drawn)
    (tmp_path / "slides/labels.csv").write_text("file,label\ns5,normal\ns4,tumour\n")
    found = assembly.find(drawn)[0]
    assert set(found["label"][found["group"] == "s5.png"]) == {"normal"}
    qupath(tmp_path / "drawn/s4.geojson")
    with pytest.raises(UserError, match="labelled tumour, but no region"):
        assembly.find(drawn)


def test_among_several_classes_unannotated_tissue_is_left_out(drawn, tmp_path):
    qupath(tmp_path / "drawn/s0.geojson", ("Stroma", [[square(0, 0, 32)]]))
    assert assembly.find(drawn)[0]["label"].value_counts().to_dict() == {
        "": 167,
        "Tumor": 45,
        "Stroma": 4,
    }
    qupath(tmp_path / "drawn/s0.geojson", ("Stroma", [[square(900, 0, 32)]]))
    with pytest.raises(UserError, match=r"outside s0\.png"):
        assembly.find(drawn)


def test_a_cap_keeps_a_slides_rarer_class(drawn):
    found = assembly.find(drawn.replace(tiles_per_image=10))[0]
    assert set(found[found["label"] != ""].value_counts(["group", "label"])) == {5}
