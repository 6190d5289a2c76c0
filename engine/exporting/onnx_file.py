"""Writing a program as ONNX, and running the file in ONNX Runtime."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx
from onnx import helper

from engine.exporting import folding, translation

OPSET = 18
_MOST_BYTES = 19 * 10**8  # a protobuf holds 2 GB
BESIDE = ".data"  # for the weights of a larger model


def write(path: Path, program: Any, name: str, given: jax.ShapeDtypeStruct, about: Any) -> None:
    graph, result = translation.translated(program, name, given)
    output = graph.add("Identity", result.name)
    nodes = folding.folded(graph, output)
    nodes[-1].outputs = ["probabilities"]
    used = dict.fromkeys(n for node in nodes for n in node.inputs if n in graph.constants)

    def port(name: str, own: Any) -> onnx.ValueInfoProto:
        lengths = [n if isinstance(n, int) else str(n) for n in own.shape]
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(own.dtype), lengths
        )

    steps = [
        helper.make_node(n.op, n.inputs, n.outputs, n.outputs[0], **n.attributes) for n in nodes
    ]
    body = helper.make_graph(steps, "model", [port(name, given)], [port("probabilities", result)])
    model = helper.make_model_gen_version(
        body, producer_name=program.__name__, opset_imports=[helper.make_opsetid("", OPSET)]
    )
    for constant in used:
        array = onnx.numpy_helper.from_array(graph.constants[constant], constant)
        model.graph.initializer.add().CopyFrom(array)
    helper.set_model_props(model, {key: json.dumps(value) for key, value in about.items()})
    if sum(graph.constants[constant].nbytes for constant in used) > _MOST_BYTES:
        onnx.external_data_helper.convert_model_to_external_data(model, location=path.name + BESIDE)
    onnx.save(model, path, "protobuf")


def runtime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or it would report to its maker
    import onnxruntime

    return onnxruntime


def read(path: Path) -> Callable[[np.ndarray], np.ndarray]:
    options = runtime().SessionOptions()
    options.log_severity_level = 3
    session = runtime().InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda x: session.run(None, {session.get_inputs()[0].name: x})[0]
