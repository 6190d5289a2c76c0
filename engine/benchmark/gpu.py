"""One pass over what matters on a GPU node, with no network, TensorFlow or real data."""

import dataclasses

from engine.benchmark import processes
from engine.benchmark.bench import Bench
from engine.benchmark.job import Job
from engine.benchmark.training import CNN7_BN
from engine.errors import PatchjetError, UserError

_RATE = "images_per_second"
_GFLOP_PER_IMAGE = 0.7  # cnn7_bn, forward and backward
_MB_PER_IMAGE = 4.0  # its estimated memory traffic in bfloat16
_MOST_BF16_DIFFERENCE = 0.02


def suite(bench: Bench) -> None:
    gpus = len(processes.machine()["hardware"]["gpus"])
    if not gpus and not bench.examples:
        raise UserError("No GPU was found. To rehearse this suite on a CPU, add --examples=1000.")
    count = bench.examples or 220_025
    step = Job("step", batch_size=1024 * gpus or 32)
    check = bench.job("patchjet", Job("precision"))
    bench.row("first loss, bfloat16 against float32", "relative_difference", {"patchjet": check})
    if check["relative_difference"] > _MOST_BF16_DIFFERENCE:
        raise PatchjetError("bfloat16 disagrees with float32 here. Train with --precision=float32.")

    one_device = dataclasses.replace(step, batch_size=step.batch_size // max(gpus, 1))
    alone = bench.job("patchjet", dataclasses.replace(one_device, task="step_on_one_device"))
    together = bench.job("patchjet", step)
    small = bench.material.folder(min(count // 4, 32_768))
    peers = {
        "pytorch": bench.job("pytorch", one_device),
        "pytorch DataLoader": bench.job(
            "pytorch", dataclasses.replace(one_device, task="ordinary", manifest=small.manifest)
        ),
    }
    bench.row(
        "cnn7_bn on one GPU" if gpus else "cnn7_bn",
        _RATE,
        {"patchjet": alone if gpus else together} | peers,
    )
    bench.row("scaling", _RATE, {"all devices": together, "one device": alone})

    floors = bench.job("patchjet", Job("floors", small.path))
    roof = min(
        floors["gflops"] / _GFLOP_PER_IMAGE, 1000 * floors["memory_gb_per_second"] / _MB_PER_IMAGE
    )
    bench.row("share of the roofline", _RATE, {"patchjet": together, "roofline": {_RATE: roof}})
    bench.row("host batches to the devices", "transferred_per_second", {"patchjet": floors})

    data, unlabelled = (
        bench.material.folder(count),
        bench.material.folder(count * 57_458 // 220_025, labelled=False),
    )
    run = bench.fresh()
    trained = bench.train(
        data, *CNN7_BN, "--epochs=2", f"--batch_size={step.batch_size}", run=run, cold=True
    )
    bench.row("a whole epoch", _RATE, {"epoch": trained, "step alone": together})
    idle = max(0.0, 1 - trained[_RATE] / together[_RATE])
    bench.row("time that the devices wait", "share", {"patchjet": {"share": idle}})
    flags = (f"--workdir={run}", f"--data={unlabelled.path}", f"--output={run}/submission.csv")
    predicted = bench.command("predict", *flags, "--format=kaggle", cold=True)
    total = {"seconds": trained["seconds"] + predicted["seconds"], "peak_gb": trained["peak_gb"]}
    bench.row(
        f"cold, from {count:,} TIFFs through two epochs to a submission",
        "seconds",
        {"patchjet": total},
    )
