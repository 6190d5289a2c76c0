"""One pass over what matters on a GPU node, with no network, TensorFlow or real data."""

from engine.benchmark import inference
from engine.benchmark.bench import Bench
from engine.benchmark.job import RATE, Job, Result
from engine.benchmark.training import CNN7_BN
from engine.errors import PatchjetError, UserError

_GFLOP_PER_IMAGE = 0.7  # cnn7_bn, forward and backward
_MB_PER_IMAGE = 4.0  # its estimated memory traffic in bfloat16
_MOST_BF16_DIFFERENCE = 0.02


def suite(bench: Bench) -> None:
    # JAX is asked, since it falls back to the CPU on a node whose GPUs it cannot use.
    gpus = bench.job(Job("gpus"))["gpus"]
    if not gpus and not bench.examples:
        raise UserError(
            "JAX finds no GPU. Install 'jax[cuda13]' on a node that has one, or rehearse this "
            "suite on the CPU with --examples=1000."
        )
    bench.caveat = "" if gpus else "CPU rehearsal: "
    check = bench.job(Job("precision"))
    bench.row("first loss, bfloat16 against float32", "relative_difference", {"patchjet": check})
    if check["relative_difference"] > _MOST_BF16_DIFFERENCE:
        raise PatchjetError("bfloat16 disagrees with float32 here. Train with --precision=float32.")
    count = bench.examples or 220_025
    _default_recipe(bench, gpus, count)
    _reference(bench, gpus, count)


def _scaling(bench: Bench, name: str, each: Job, gpus: int) -> tuple[Result, Result]:
    """The step on one device, and on all with as many images each."""
    alone = bench.job(each._replace(task="step_on_one_device"))
    if gpus == 1:
        return alone, alone
    together = bench.job(each._replace(batch_size=each.batch_size * max(gpus, 1)))
    bench.row(f"{name}, scaling", RATE, {"all devices": together, "one device": alone})
    return alone, together


def _pytorch(bench: Bench, job: Job, gpus: int) -> Result:
    result = bench.job(job, "pytorch")
    return result if result.get("on_gpu") == bool(gpus) else {"missing": "on another device"}


def _default_recipe(bench: Bench, gpus: int, count: int) -> None:
    each = Job("step", model="jet", recipe="pcam", width=48, batch_size=512 if gpus else 32)
    alone, together = _scaling(bench, "pcam", each, gpus)
    results = {"patchjet": alone, "pytorch": _pytorch(bench, each, gpus)}
    bench.row(f"pcam's step on one device, batch {each.batch_size}", RATE, results)
    flags = "--config=pcam", "--width=48", f"--batch_size={each.batch_size * max(gpus, 1)}"
    trained = bench.train(bench.workloads.folder(count).path, *flags, "--epochs=2")
    bench.row("pcam, a whole epoch", RATE, {"epoch": trained, "step alone": together})


def _reference(bench: Bench, gpus: int, count: int) -> None:
    size = 1024 if gpus else 32
    each = Job("step", batch_size=size, norm_group=size)
    alone, together = _scaling(bench, "cnn7_bn", each, gpus)
    small = bench.workloads.folder(min(count // 4, 32_768))
    results = {"patchjet": alone if gpus else together}
    peers = {
        "pytorch": each,
        "pytorch DataLoader": each._replace(task="ordinary", manifest=small.manifest),
    }
    results |= {name: _pytorch(bench, job, gpus) for name, job in peers.items()}
    bench.row("cnn7_bn on one GPU" if gpus else "cnn7_bn", RATE, results)

    floors = bench.job(Job("floors", small.path))
    by_memory = 1000 * floors["memory_gb_per_second"] / _MB_PER_IMAGE
    roof = min(floors["gflops"] / _GFLOP_PER_IMAGE, by_memory)
    bench.row("share of the roofline", RATE, {"patchjet": together, "roofline": {RATE: roof}})
    bench.row("host batches to the devices", "transferred_per_second", {"patchjet": floors})

    data, run = bench.workloads.folder(count), bench.fresh()
    sizes = f"--batch_size={size * max(gpus, 1)}", f"--norm_group={size}"
    trained = bench.train(data.path, *CNN7_BN, "--epochs=2", *sizes, run=run, cold=True)
    bench.row("cnn7_bn, a whole epoch", RATE, {"epoch": trained, "step alone": together})
    idle = max(0.0, 1 - trained[RATE] / together[RATE])
    bench.row("time that the devices wait", "share", {"patchjet": {"share": idle}})
    _, predicted = inference.submission(bench, run, count, cold=True)
    total = {"seconds": trained["seconds"] + predicted["seconds"], "peak_gb": trained["peak_gb"]}
    title = f"cold, from {count:,} TIFFs through two epochs to a submission"
    bench.row(title, "seconds", {"patchjet": total})
