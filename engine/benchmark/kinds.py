"""Each kind of input at some size and at ten times that, beside a peer or a floor.

The work is timed inside its process, so that starting up does not hide how it grows.
"""

import functools
import math
from collections.abc import Callable

from engine.benchmark import inference
from engine.benchmark.bench import Bench, Jobs
from engine.benchmark.job import RATE, Job
from engine.benchmark.training import JET


def suite(bench: Bench) -> None:
    """`--examples` sets the small size of the rows of findings, and the others follow it."""
    run = functools.cache(lambda: str(inference.trained(bench, *JET)))
    data, share = bench.workloads, (bench.examples or 1000) / 1000

    def dicom(side: int, count: int) -> Jobs:
        job = Job("decode", str(data.dicom(count, side)))
        return {"patchjet": ("patchjet", job), "pydicom": ("pydicom", job)}

    def embed(count: int) -> Jobs:
        folder = data.folder(count, labelled=False)
        job = Job("embed", folder.manifest, "vit", 112, pretrained=str(data.transformer))
        return {
            "patchjet": ("patchjet", job._replace(manifest=folder.path)),
            "pytorch": ("pytorch", job),
        }

    def bags(count: int) -> Jobs:
        job = Job("bags", str(data.bags(count)), batch_size=8, width=256)
        return {"patchjet": ("patchjet", job), "pytorch": ("pytorch", job)}

    def findings(count: int) -> Jobs:
        folder = data.folder(count)
        job = Job("train_and_evaluate", folder.path, image_size=32)
        floor = "patchjet", job
        return {
            "patchjet": ("patchjet", job._replace(manifest=str(data.findings(folder)))),
            "floor: two classes": floor,
        }

    def maps(count: int) -> Jobs:
        side = round(32 * math.sqrt(count / 0.28))  # tiles step by 32, over a disc of tissue
        mapped = Job("map", str(data.slide(side)), pretrained=run())
        floor = Job("arrays", run(), batch_size=min(count, 2048))
        return {"patchjet": ("patchjet", mapped), "floor: arrays": ("patchjet", floor)}

    for title, count, jobs in (
        ("index, decode and cache {:,} DICOM files of 256x256", 250, functools.partial(dicom, 256)),
        ("index, decode and cache {:,} DICOM files of 512x512", 250, functools.partial(dicom, 512)),
        ("embed {:,} pictures with the transformer", 40, embed),
        ("two epochs on {:,} bags", 30, bags),
        ("train and evaluate 14 findings on {:,} images", 1000, findings),
        ("dense map of {:,} tiles", 1000, maps),
    ):
        _small_and_tenfold(bench, title, math.ceil(count * share), jobs)


def _small_and_tenfold(bench: Bench, title: str, count: int, jobs: Callable[[int], Jobs]) -> None:
    titles = {size: title.format(size) for size in (count, 10 * count)}
    wanted = {size: own for size, own in titles.items() if bench.wants(own)}
    rates = [bench.rates(own, jobs(size))["patchjet"][RATE] for size, own in wanted.items()]
    if len(rates) == 2:
        growth = {"patchjet": {"times_as_long": 10 * rates[0] / rates[1]}}
        bench.row(title.replace("{:,}", "ten times the"), "times_as_long", growth)
