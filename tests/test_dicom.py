"""DICOM, against pydicom's own pipeline. Only the files that pydicom installs are used."""

import shutil
from pathlib import Path

import imagecodecs
import numpy as np
import pandas as pd
import pydicom
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate
from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_voi_lut, pixel_array
from samples import SIDE, contents, save, tiny

import engine
from engine import assembly
from engine.data import files, stores
from engine.data.pixels import decode
from engine.evaluation import predictions
from engine.progress import quiet

pytestmark = pytest.mark.filterwarnings("ignore:::pydicom")
INSTALLED = Path(pydicom.__file__).parent / "data" / "test_files"
RAMP = np.arange(64 * 64, dtype=np.uint16).reshape(64, 64)
SECRET = "Zebedee"


def item(**fields):
    made = pydicom.Dataset()
    made.update(fields)
    return made


def lookup_table(entries, first, bits, as_bytes=False):
    table = item(LUTDescriptor=[len(entries), first, bits])
    values = entries.astype("<u2").tobytes() if as_bytes else entries.tolist()
    table.add_new("LUTData", "OW" if as_bytes else "US", values)
    return [table]


def write(path, pixels=RAMP, bits=12, syntax=None, frame=None, **fields):
    header = item(SOPClassUID=uid.CTImageStorage, SOPInstanceUID="1.2.3", PatientName=SECRET)
    header.file_meta = pydicom.FileMetaDataset()
    if pixels is None:
        header.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    else:
        colours = "RGB" if pixels.shape[-1] == 3 else "MONOCHROME2"
        header.set_pixel_data(pixels, colours, bits, generate_instance_uid=False)
    if syntax:
        header.file_meta.TransferSyntaxUID, header.PixelData = syntax, encapsulate([frame])
        header["PixelData"].VR = "OB"
    header.update(fields)
    path.parent.mkdir(parents=True, exist_ok=True)
    header.save_as(path, enforce_file_format=True)
    return path


def read(path, window=""):
    return decode.read(files.of_file(path, path.name), window).pixels.squeeze().astype(int)


def by_pydicom(path):
    header = pydicom.dcmread(path)
    plugin = "pillow" if "JPEG" in header.file_meta.TransferSyntaxUID.name else "pydicom"
    stored = pixel_array(header, decoding_plugin=plugin)
    if header.PhotometricInterpretation == "PALETTE COLOR":
        return apply_color_lut(stored, header) / 257
    if header.SamplesPerPixel == 3:
        return stored / (2**header.BitsStored - 1) * 255
    values = apply_modality_lut(stored, header)
    values = apply_voi_lut(values.astype(int) if "VOILUTSequence" in header else values, header)
    black, white = (0, 255) if header.BitsStored == 8 else (float(values.min()), values.max())
    if "VOILUTSequence" in header:
        black, white = 0, 2 ** header.VOILUTSequence[0].LUTDescriptor[2] - 1
    elif "WindowWidth" in header:
        black, white = sorted(apply_voi_lut(np.array([-1e9, 1e9]), header))
    shown = (values.astype(float) - black) / (white - black) * 255
    return 255 - shown if header.PhotometricInterpretation == "MONOCHROME1" else shown


def test_every_installed_picture_is_as_pydicom_shows_it_or_is_refused():
    compared = 0
    for path in sorted(INSTALLED.glob("*.dcm")):
        try:
            wanted = by_pydicom(path).squeeze()
        except Exception:  # no picture, or no decoder for it
            continue
        if pydicom.dcmread(path).get("NumberOfFrames", 1) > 1:
            with pytest.raises(decode.Unreadable, match=r"volume or film of \d+ frames"):
                read(path)
        else:
            limit = 2 if "JPEG Baseline" in str(pydicom.dcmread(path).file_meta) else 0.501
            np.testing.assert_allclose(read(path), wanted, atol=limit, err_msg=path.name)
            compared += 1
    assert compared >= 35


WINDOW = {"WindowCenter": [1000, 5], "WindowWidth": [1500, 9]}
CURVE = np.sqrt(np.linspace(0, 1, 3000))


@pytest.mark.parametrize(
    "fields",
    [
        {},
        WINDOW | {"PhotometricInterpretation": "MONOCHROME1", "PresentationLUTShape": "INVERSE"},
        WINDOW | {"RescaleSlope": 2, "RescaleIntercept": -1024},
        WINDOW | {"VOILUTFunction": "SIGMOID"},
        {"WindowCenter": 7, "WindowWidth": 4, "VOILUTFunction": "LINEAR_EXACT"},
        {"WindowCenter": 7, "WindowWidth": 4},
        {"WindowCenter": 7, "WindowWidth": 1},
        {"RescaleSlope": -1, "RescaleIntercept": 0},
        {"pixels": RAMP.astype(np.int16) - 2048, "WindowCenter": -600, "WindowWidth": 1500},
        {"pixels": RAMP | 0x8000, "bits": 16, "BitsStored": 12, "HighBit": 11},
        {"pixels": (RAMP // 40).astype(np.uint8), "bits": 8},
        WINDOW | {"VOILUTSequence": lookup_table((CURVE * 4095).astype(int), 500, 12, True)},
        WINDOW | {"ModalityLUTSequence": lookup_table((CURVE * 2000).astype(int), 9, 16)},
    ],
)
def test_grey_follows_the_standard(tmp_path, fields):
    path = write(tmp_path / "a", **fields)
    np.testing.assert_allclose(read(path), by_pydicom(path), atol=0.501)


def test_a_long_table_of_8_bits_does_not_wrap(tmp_path):
    path = write(tmp_path / "a", VOILUTSequence=lookup_table(RAMP.ravel() // 16, 0, 8))
    np.testing.assert_array_equal(read(path), RAMP // 16)


def test_one_picture_in_either_polarity_or_an_enhanced_format_is_the_same(tmp_path):
    wanted = read(write(tmp_path / "a", WindowCenter=2048, WindowWidth=3000))
    turned = {"PhotometricInterpretation": "MONOCHROME1", "WindowCenter": 2048, "WindowWidth": 3000}
    np.testing.assert_array_equal(read(write(tmp_path / "b", 4095 - RAMP, **turned)), wanted)
    shared = item(
        FrameVOILUTSequence=[item(WindowCenter=1048, WindowWidth=3000)],
        PixelValueTransformationSequence=[item(RescaleSlope=1, RescaleIntercept=-1000)],
    )
    enhanced = write(tmp_path / "c", SharedFunctionalGroupsSequence=[shared])
    np.testing.assert_array_equal(read(enhanced), wanted)


def test_a_given_window_replaces_the_files_own(tmp_path):
    units = {"RescaleSlope": 1, "RescaleIntercept": -1024}
    own = write(tmp_path / "a", **units, WindowCenter=-600, WindowWidth=1500)
    other = write(tmp_path / "b", **units, **WINDOW, VOILUTSequence=lookup_table(RAMP[0], 0, 8))
    np.testing.assert_allclose(read(other, "-600,1500"), by_pydicom(own), atol=0.501)


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.JPEGLosslessSV1, lambda x: imagecodecs.ljpeg_encode(x, bitspersample=12)),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (uid.JPEG2000Lossless, lambda x: imagecodecs.jpeg2k_encode(x, 0, codecformat="j2k")),
    ],
)
def test_lossless_compression_changes_nothing(tmp_path, syntax, encode, signed):
    pixels = RAMP.astype(np.int16) - 2048 if signed else RAMP
    bits = pixels.view(np.uint16) & (0xFFF if syntax == uid.JPEGLosslessSV1 else 0xFFFF)
    packed = write(tmp_path / "a", pixels, syntax=syntax, frame=encode(bits))
    np.testing.assert_array_equal(read(packed), read(write(tmp_path / "b", pixels)))


@pytest.mark.parametrize(
    ("name", "twin"),
    [("SC_rgb_jpeg_gdcm", "SC_rgb_rle"), ("SC_rgb_jls_lossy_line", "SC_rgb_jls_lossy_sample")],
)
def test_colour_that_pillow_cannot_decode(name, twin):
    np.testing.assert_allclose(*(read(INSTALLED / f"{n}.dcm") for n in (name, twin)), atol=4)


def test_an_old_file_needs_no_preamble(tmp_path):
    header = pydicom.dcmread(path := write(tmp_path / "a"))
    pydicom.Dataset(header).save_as(tmp_path / "b", implicit_vr=True)
    assert b"DICM" not in (tmp_path / "b").read_bytes()
    np.testing.assert_array_equal(read(tmp_path / "b"), read(path))


def test_a_file_cut_anywhere_is_refused(tmp_path):
    for name in ("MR_small", "MR_small_RLE", "SC_rgb_jpeg_dcmtk"):
        whole = (INSTALLED / f"{name}.dcm").read_bytes()
        for length in range(132, len(whole) - 200, 97):
            (tmp_path / "a").write_bytes(whole[:length])
            with pytest.raises(decode.Unreadable):
                read(tmp_path / "a")


def hospital(root, patient=lambda n: f"{SECRET}{n}", seed=0, own_splits=False, depths=(8, 12, 16)):
    """Twelve patients of four pictures, at 8, 12 and 16 bits, named by UIDs."""
    rng, rows = np.random.default_rng(seed), []
    for number in range(48):
        name, ill, bits = f"1.2.840.7.{number}", number // 4 % 2, depths[number % 3]
        shares = rng.uniform(0.1, 0.5, (SIDE, SIDE)) + 0.4 * ill
        pixels = (shares * 2**bits).astype(np.uint8 if bits == 8 else np.uint16)
        window = {"WindowCenter": 2 ** (bits - 1), "WindowWidth": 2**bits}
        path = root / "images" / (name + ".dcm" * (number % 2))
        write(path, pixels, bits, PatientID=patient(number // 4), **window)
        rows.append({"SOPInstanceUID": name, "label": ill})
        if own_splits:
            rows[-1]["split"] = "train" if number < 38 else "valid"
    pd.DataFrame(rows).to_csv(root / "labels.csv", index=False)
    return root


def loaded(data, progress=quiet, **changes):
    config = tiny(data, "", **changes)
    return assembly.load(config, assembly.find(config)[0], True, progress)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = hospital(tmp_path_factory.mktemp("hospital"))
    write(root / "images" / "volume", np.stack([RAMP] * 2))
    write(root / "images" / "bad", NumberOfFrames=1)
    bad = (root / "images" / "bad").read_bytes().replace(b"IS\2\x001 ", b"IS\x08\0Zebedee ")
    (root / "images" / "bad").write_bytes(bad)
    for number in range(11):
        write(root / "images" / f"report{number}", None, SOPClassUID=uid.BasicTextSRStorage)
    with (root / "labels.csv").open("a") as table:
        table.writelines(f"{n},1\n" for n in ["volume", "bad", *(f"report{n}" for n in range(11))])
    return root, engine.train(tiny(root, tmp_path_factory.mktemp("run"), report=True))


def test_patients_stay_on_one_side_and_only_pictures_are_used(trained):
    root, run = trained
    examples = run.examples()
    patient = [pydicom.dcmread(root / name).PatientID for name in examples["id"]]
    assert len(examples) == 48 and set(examples["group"]) == {f"patient#{n + 1}" for n in range(12)}
    assert (examples.groupby(patient)[["group", "split"]].nunique() == 1).all(axis=None)
    assert run.metrics["auc"] == 1 and run.metrics["in_trained_groups"] == 0
    skipped = pd.read_csv(run.path / "skipped.csv").set_index("id")["problem"]
    assert len(skipped) == 13 and "of 2 frames" in skipped["images/volume"]
    assert "without pixels" in skipped["images/report0"] and "damaged" in skipped["images/bad"]
    assert engine.train(tiny(root, run.path)).metrics == run.metrics


def test_no_header_text_reaches_a_run_a_page_or_a_message(trained, tmp_path, cli):
    root, run = trained
    zipped = shutil.make_archive(tmp_path / "data", "zip", root)
    model, one = f"--workdir={run.path}", root / "images" / "1.2.840.7.0"
    said = [
        *cli("evaluate", model),
        *cli("predict", model, f"--data={zipped}", f"--gallery={tmp_path}/out/gallery.html"),
        *cli("explain", model, f"--data={one}", f"--output={tmp_path}/out/explain.html"),
        *cli("inspect", "--config=images", f"--data={root}", f"--output={tmp_path}/out/a.html"),
    ]
    assert said[2].startswith("id,prediction,p_0,p_1,unfamiliar,problem\n")
    written = [*contents(run.path).values(), *contents(tmp_path / "out").values()]
    assert SECRET.encode() not in b"".join(written) + "".join(said).encode()
    (evaluated,) = run.path.glob("evaluations/valid/predictions.csv")
    assert pd.read_csv(evaluated)["group"].tolist() == run.predictions()["group"].tolist()


def test_numbers_are_not_mistaken_for_the_same_patients_elsewhere(trained, tmp_path):
    root, run = trained
    other = hospital(tmp_path / "other", seed=1)
    scores = engine.evaluate(run.path, data=other, output=tmp_path / "a", report=False)
    assert scores["in_trained_groups"] == 0
    assert pd.read_csv(tmp_path / "a" / "predictions.csv")["group"].nunique() == 12
    known = run.examples().query("split == 'train'")["id"].iloc[0]
    shutil.copy(
        root / known, other / known
    )  # which shows that its patient's other three are not new
    scores = engine.evaluate(run.path, data=other, output=tmp_path / "b", report=False)
    assert (scores["trained_on"], scores["in_trained_groups"]) == (1, 4)


def test_a_patient_on_both_sides_of_the_datas_own_split_is_counted(tmp_path):
    run = engine.train(tiny(hospital(tmp_path / "data", own_splits=True), tmp_path / "run"))
    assert run.metrics["in_trained_groups"] == 2
    assert engine.evaluate(run.path, report=False)["in_trained_groups"] == 2


@pytest.mark.parametrize(
    ("patient", "groups", "note"),
    [
        (lambda n: "ANON", 0, "is the same"),
        (lambda n: "", 0, "is blank in the"),
        (lambda n: str(n or ""), 11, "is blank in 4"),
    ],
)
def test_a_blank_or_constant_id_is_no_group(tmp_path, patient, groups, note):
    said = []
    data, _ = loaded(hospital(tmp_path, patient), said.append)
    assert len(set(data.index["group"]) - {""}) == groups and note in str(said)


def test_a_table_or_a_flag_outranks_the_header(tmp_path):
    assert set(loaded(hospital(tmp_path), group_column="none")[0].index["group"]) == {""}
    table = pd.read_csv(tmp_path / "labels.csv").assign(patient=np.arange(48) % 6)
    table.to_csv(tmp_path / "labels.csv", index=False)
    assert set(loaded(tmp_path)[0].index["group"]) == set("012345")


def test_folders_of_studies_yield_to_their_patients(tmp_path):
    for patient, study in np.ndindex(10, 2):
        folder = tmp_path / ("normal", "tumour")[patient % 2] / f"1.2.840.{patient}.{study}"
        for name in ("IM1", "IM2"):
            write(folder / name, PatientID=f"X{patient}")
    assert loaded(tmp_path)[0].index["group"].nunique() == 10
    said = []
    assert loaded(tmp_path, said.append, group_folder=2)[0].index["group"].nunique() == 20
    assert "one PatientID are in different groups" in str(said)


def test_depths_do_not_flatten_each_other(tmp_path):
    data, config = loaded(hospital(tmp_path), bit_depth=16)
    means = stores.read(data.store, data.index["first"].to_numpy()).mean((1, 2, 3))
    np.testing.assert_allclose(means, 255 * (0.3 + 0.4 * data.index["label"].astype(int)), atol=7)
    assert config.bit_depth == 16 and loaded(tmp_path)[1].bit_depth == 0


def test_the_window_stays_with_the_model(tmp_path, images):
    root = hospital(tmp_path / "data", depths=[12] * 3)
    run = engine.train(tiny(root, tmp_path / "run", window=(2000.0, 3000)))
    path, model = root / "images" / "1.2.840.7.1.dcm", engine.load(run.path)
    shown = [save(tmp_path / f"{w}.png", read(path, w).astype(np.uint8)) for w in ("2000,3000", "")]
    scores = model.predict([path, *shown])["p_1"]
    assert run.config.window == "2000,3000" and scores[0] == scores[1] != scores[2]
    assert engine.configure("images", pretrained=run.path).window == "2000,3000"
    for window in ("40", "40,0", "a,b", 40):
        with pytest.raises(engine.UserError, match="CENTRE,WIDTH"):
            engine.configure("images", window=window)
    with pytest.raises(engine.UserError, match="applies to DICOM"):
        loaded(images, window="40,400")


def test_processes_and_tiles_find_the_same_patients(tmp_path, monkeypatch):
    wanted = loaded(hospital(tmp_path / "data"))[0].index
    assert loaded(tmp_path / "data", tiles=True)[0].index["group"].equals(wanted["group"])
    monkeypatch.setattr(decode, "_MANY_DICOM", 1)
    assert decode.needs_processes(files.locations(wanted))
    assert loaded(tmp_path / "data", cache_dir=tmp_path / "cache")[0].index.equals(wanted)


def test_a_kaggle_file_keeps_whole_uids(trained):
    run = trained[1]
    table = pd.DataFrame({"id": ["a/1.2.3", "1.2.4.dcm", "b.jp2"], "prediction": "normal"})
    assert predictions.kaggle(table, run.decision, True)["id"].tolist() == ["1.2.3", "1.2.4", "b"]
