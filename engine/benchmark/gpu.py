"""One pass over what matters on a GPU node, with no network, TensorFlow or real data."""

from engine.benchmark import inference, processes
from engine.benchmark.bench import Bench
from engine.benchmark.job import RATE, Job
from engine.benchmark.training import CNN7_BN
from engine.errors import PatchjetError, UserError

_GFLOP_PER_IMAGE = 0.7  # cnn7_bn, forward and backward
_MB_PER_IMAGE = 4.0  # its estimated memory traffic in bfloat16
_MOST_BF16_DIFFERENCE = 0.02


def suite(bench: Bench) -> None:
    gpus = len(processes.machine()["hardware"]["gpus"])
    if not gpus and not bench.examples:
        raise UserError("No GPU was found. To rehearse this suite on a CPU, add --examples=1000.")
    count = bench.examples or 220_025
    step = Job("step", batch_size=1024 * gpus or 32)
    check = bench.job(Job("precision"))
    bench.row("first loss, bfloat16 against float32", "relative_difference", {"patchjet": check})
    if check["relative_difference"] > _MOST_BF16_DIFFERENCE:
        raise PatchjetError("bfloat16 disagrees with float32 here. Train with --precision=float32.")

    one_device = step._replace(batch_size=step.batch_size // max(gpus, 1))
    alone, together = bench.job(one_device._replace(task="step_on_one_device")), bench.job(step)
    small = bench.workloads.folder(min(count // 4, 32_768))
    ordinary = one_device._replace(task="ordinary", manifest=small.manifest)
    results = {
        "patchjet": alone if gpus else together,
        "pytorch": bench.job(one_device, "pytorch"),
        "pytorch DataLoader": bench.job(ordinary, "pytorch"),
    }
    bench.row("cnn7_bn on one GPU" if gpus else "cnn7_bn", RATE, results)
    bench.row("scaling", RATE, {"all devices": together, "one device": alone})

    floors = bench.job(Job("floors", small.path))
    by_memory = 1000 * floors["memory_gb_per_second"] / _MB_PER_IMAGE
    roof = min(floors["gflops"] / _GFLOP_PER_IMAGE, by_memory)
    bench.row("share of the roofline", RATE, {"patchjet": together, "roofline": {RATE: roof}})
    bench.row("host batches to the devices", "transferred_per_second", {"patchjet": floors})

    data, run = bench.workloads.folder(count), bench.fresh()
    settings = (*CNN7_BN, "--epochs=2", f"--batch_size={step.batch_size}")
    trained = bench.train(data.path, *settings, run=run, cold=True)
    bench.row("a whole epoch", RATE, {"epoch": trained, "step alone": together})
    idle = max(0.0, 1 - trained[RATE] / together[RATE])
    bench.row("time that the devices wait", "share", {"patchjet": {"share": idle}})
    _, predicted = inference.submission(bench, run, count, cold=True)
    total = {"seconds": trained["seconds"] + predicted["seconds"], "peak_gb": trained["peak_gb"]}
    title = f"cold, from {count:,} TIFFs through two epochs to a submission"
    bench.row(title, "seconds", {"patchjet": total})
