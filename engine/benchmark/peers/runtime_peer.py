"""ONNX Runtime and OpenVINO in float32, with the file, threads and batch that suit each best.

The ONNX files, ours and PyTorch's, are in the folder `job.exports`.
"""

import json
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from engine import host
from engine.benchmark.job import RATE, Job, Result, serve, step_rate

Score = Callable[[np.ndarray], np.ndarray]  # uint8 [batch, H, W, C] to probabilities
_BATCHES = (1, 4, 16, 64)
_TRIAL_SECONDS = 0.25


class Setting(NamedTuple):
    export: str
    streams: int  # calls at once: one on all cores for latency, or one on each for throughput
    batch: int


def onnxruntime(job: Job, setting: Setting) -> Score:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = host.cores() // setting.streams
    options.add_free_dimension_override_by_name("N", setting.batch)
    path = Path(job.exports, setting.export)
    session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda images: session.run(None, {"images": images})[0]


def openvino(job: Job, setting: Setting) -> Score:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # it would report its use
    import openvino as ov

    core, own = ov.Core(), threading.local()
    model = core.read_model(Path(job.exports, setting.export))
    model.reshape([setting.batch, *job.shape])
    options = {
        "INFERENCE_PRECISION_HINT": "f32",  # it takes bfloat16 where the CPU has that
        "PERFORMANCE_HINT": "THROUGHPUT" if setting.streams > 1 else "LATENCY",
        "NUM_STREAMS": str(setting.streams),
    }
    compiled = core.compile_model(model, "CPU", options)

    def score(images: np.ndarray) -> np.ndarray:
        if not hasattr(own, "request"):
            own.request = compiled.create_infer_request()
        own.request.start_async(images, share_inputs=True)
        own.request.wait()
        return own.request.get_output_tensor().data.copy()

    return score


RUNTIMES = {"onnxruntime": onnxruntime, "openvino": openvino}


def _steps(job: Job, setting: Setting) -> Callable[[int], object]:
    """run(n) scores n batches in each stream."""
    score, pool = RUNTIMES[job.runtime](job, setting), ThreadPoolExecutor(setting.streams)
    images = np.random.default_rng(0).integers(256, size=(setting.batch, *job.shape), dtype="u1")

    def stream(count: int) -> None:
        for _ in range(count):
            score(images)

    return lambda count: list(pool.map(stream, [count] * setting.streams))


def _trial(job: Job, setting: Setting) -> float:
    """Images a second in the best of several short bursts, which noise can only make slower."""
    run, rates, steps = _steps(job, setting), list[float](), 1
    for _ in range(4):
        start = time.perf_counter()
        run(steps)
        rates.append(steps / (time.perf_counter() - start))
        steps = max(1, round(max(rates) * _TRIAL_SECONDS / 2))
        if len(rates) > 1 and max(rates) < 1 / _TRIAL_SECONDS:
            break
    return max(rates) * setting.batch * setting.streams


def tune(job: Job) -> Result:
    """Chooses the file, then the streams and the batch together, and stores them for later jobs."""
    files = sorted(path.name for path in Path(job.exports).glob("*.onnx"))
    rates = {own: _trial(job, own) for own in (Setting(name, host.cores(), 1) for name in files)}
    rates |= {own: _trial(job, own) for own in [x._replace(batch=4) for x in rates]}
    export = max(rates, key=rates.__getitem__).export
    for streams in {1, host.cores()}:
        for batch in _BATCHES:
            own = Setting(export, streams, batch)
            # A call that takes this long gains nothing more from a larger batch.
            if own not in rates and batch * streams < max(
                2, 2 * _TRIAL_SECONDS * max(rates.values())
            ):
                rates[own] = _trial(job, own)
    best = max(rates, key=rates.__getitem__)
    _stored(job).write_text(json.dumps(best))
    return {"tried": [own._asdict() | {RATE: rate} for own, rate in rates.items()]}


def _stored(job: Job) -> Path:
    return Path(job.exports, f"{job.runtime}.json")


def arrays(job: Job) -> Result:
    setting = Setting(*json.loads(_stored(job).read_text()))
    return step_rate(_steps(job, setting), setting.batch * setting.streams) | setting._asdict()


def predict(job: Job) -> Result:
    """Files to a CSV. Threads decode ahead, and under several streams they also score."""
    from engine.benchmark.peers import reading

    setting, paths = Setting(*json.loads(_stored(job).read_text())), reading.listed(job)
    if len(paths) <= setting.batch:
        setting = setting._replace(streams=1, batch=len(paths))
    score = RUNTIMES[job.runtime](job, setting)

    def scored(images: np.ndarray) -> np.ndarray:
        return score(np.resize(images, (setting.batch, *job.shape)))[: len(images), -1]

    job = job._replace(batch_size=setting.batch)
    if setting.streams > 1:
        scores = list(reading.batches(job, paths, scored))
    else:
        scores = list(map(scored, reading.batches(job, paths)))
    reading.write_scores(job, paths, np.concatenate(scores))
    return {}


if __name__ == "__main__":
    serve(tune=tune, arrays=arrays, predict=predict)
