"""What an optimised GPU program launches and moves, counted from its HLO text.

A launch moves its operands and results once each, as if no cache helped. Of an operand that it only
slices or gathers from, it moves the part that it takes.
"""

import functools
import math
import re
from typing import NamedTuple

from engine.errors import PatchjetError

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.+?) ([a-z][\w-]*)\((.*?)\)(,.*)?")
_ARRAY = re.compile(r"\b(pred|[a-z]+?(\d+)\w*)\[([\d,]*)\]")
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
_TAKING = {"slice", "dynamic-slice", "gather"}


class Counts(NamedTuple):
    launches: float = 0
    moved_bytes: float = 0
    all_reduces: float = 0
    reduced_bytes: float = 0

    def times(self, factor: float) -> "Counts":
        return Counts(*(factor * count for count in self))


class Instruction(NamedTuple):
    name: str
    sizes: list[int]  # in bytes, of each array in its result
    opcode: str
    operands: list[str]
    attributes: str

    def called(self) -> list[str]:
        named = r"(?:calls|to_apply|body|\w+_computations?)=(\{.*?\}|%[\w.-]+)"
        return re.findall(r"%([\w.-]+)", " ".join(re.findall(named, self.attributes)))


Computation = dict[str, Instruction]  # the root comes last


def count(hlo: str) -> Counts:
    """Of one run of the program, on one device."""
    program = Program(hlo)
    return program.total(program.entry)


class Program:
    def __init__(self, hlo: str) -> None:
        self.computations: dict[str, Computation] = {}
        for entry, name, body in re.findall(
            r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", hlo, re.M | re.S
        ):
            parsed = map(_parsed, body.splitlines())
            self.computations[name] = {instruction.name: instruction for instruction in parsed}
            if entry:
                self.entry = name

    def total(self, name: str) -> Counts:
        within = self.computations[name]
        each = [self.of(instruction, within) for instruction in within.values()]
        return Counts(*map(sum, zip(*each, strict=True)))

    def of(self, instruction: Instruction, within: Computation) -> Counts:
        opcode = instruction.opcode
        if opcode in _FREE or opcode.endswith("-done"):
            return Counts()
        if opcode == "while":
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', instruction.attributes)
            if not trips:
                raise PatchjetError(f"The loop {instruction.name} has no fixed number of trips.")
            return self.total(*instruction.called()).times(int(trips[1]))
        if opcode in ("call", "conditional", "async-start"):  # the dearest of any branches
            return max(map(self.total, instruction.called()))
        if opcode.startswith("all-reduce"):
            sent = sum(sum(within[name].sizes) for name in instruction.operands)
            return Counts(1, 2 * sent, 1, sent)
        return Counts(1, self._moved(instruction, within))

    def _moved(self, launch: Instruction, within: Computation) -> int:
        if launch.opcode == "fusion":
            inner = self.computations[launch.called()[0]]
        else:  # as a fusion of itself alone
            inner = {
                n: within[n]._replace(opcode="parameter", operands=[]) for n in launch.operands
            }
            inner[launch.name] = launch
        parameters = [name for name, given in inner.items() if given.opcode == "parameter"]
        read = sum(map(functools.partial(_read, inner), parameters))
        return read + _written(inner, list(inner)[-1])


def _parsed(line: str) -> Instruction:
    match = _INSTRUCTION.fullmatch(line)
    if not match:
        raise PatchjetError(f"This line of HLO cannot be counted: {line[:200]}")
    name, shape, opcode, operands, attributes = match.groups("")
    arrays = _ARRAY.findall(shape)
    if opcode == "custom-call" and len(arrays) > 1 and re.search(r"[su]8\[\d+\]\S*\)$", shape):
        arrays.pop()  # cuDNN's and cuBLAS's scratch space
    sizes = [
        math.prod(map(int, filter(None, sides.split(",")))) * int(bits or 8) // 8
        for _, bits, sides in arrays
    ]
    return Instruction(name, sizes, opcode, re.findall(r"%([\w.-]+)", operands), attributes)


def _read(fusion: Computation, name: str) -> int:
    whole, taken = sum(fusion[name].sizes), 0
    for user in (user for user in fusion.values() if name in user.operands):
        if user.opcode == "bitcast" and user.name != list(fusion)[-1]:
            taken += _read(fusion, user.name)
        elif name in user.operands[1:]:
            return whole
        elif user.opcode in _TAKING:
            taken += sum(user.sizes)
        elif not _in_place(fusion, user):
            return whole
    return min(whole, taken)


def _written(fusion: Computation, name: str) -> int:
    result = fusion[name]
    if result.opcode in ("tuple", "bitcast"):
        return sum(_written(fusion, part) for part in result.operands)
    return sum((fusion[result.operands[1]] if _in_place(fusion, result) else result).sizes)


def _in_place(fusion: Computation, instruction: Instruction) -> bool:
    """An update of a part of an operand, which is then the whole launch's result."""
    if instruction.opcode != "dynamic-update-slice":
        return False
    users = {user.opcode for user in fusion.values() if instruction.name in user.operands}
    return fusion[instruction.operands[0]].opcode == "parameter" and users <= {"tuple"}
