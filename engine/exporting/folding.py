"""Merging BatchNorm and biases into the convolutions before them."""

import collections

import numpy as np

from engine.exporting.graph import Graph, Node


def folded(graph: Graph, output: str) -> list[Node]:
    """The nodes that compute `output`, without the normalisations that another node can absorb."""
    nodes = graph.needed(output)
    uses = collections.Counter([output, *(name for node in nodes for name in node.inputs)])
    makers: dict[str, Node] = {}
    kept = []
    for node in nodes:
        before = makers.get(node.inputs[0]) if uses[node.inputs[0]] == 1 else None
        if before and node.op == "BatchNormalization":
            gain, offset = (graph.constants[name] for name in node.inputs[1:3])
            # A rising function of each value leaves the winners of a pooling the same.
            rising = before.op == "MaxPool" and uses[before.inputs[0]] == 1 and (gain > 0).all()
            taker = makers.get(before.inputs[0]) if rising else before
            if taker and _absorbed(graph, taker, gain, offset):
                before.outputs, makers[node.outputs[0]] = node.outputs, before
                continue
        makers[node.outputs[0]] = node
        kept.append(node)
    return kept


def _absorbed(graph: Graph, node: Node, gain: np.ndarray, offset: np.ndarray) -> bool:
    """Both operators have their weights and then their offsets, with channels first."""
    if node.op not in ("Conv", "BatchNormalization") or node.inputs[1] not in graph.constants:
        return False
    weights, *own = (graph.constants[name] for name in node.inputs[1:3])
    scaled = (weights.T * gain).T, sum(own) * gain + offset
    node.inputs[1:3] = map(graph.constant, scaled)
    return True
