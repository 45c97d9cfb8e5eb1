"""Reads SASS for registers that ptxas reuses while `wgmma` still needs them as its left operand."""

import collections
import re
from typing import NamedTuple

_LINE = re.compile(r"^(\S+):$|/\*\w{4,}\*/\s+(@\S+ )?([\w.]+) ?([^;]*);", re.MULTILINE)
#: All that may bring an operand from shared memory to its registers, or set them to a constant.
_MOVES = ("LDSM", "LDL", "MOV", "CS2R", "IMAD.MOV", "PRMT")


class Instruction(NamedTuple):
    is_conditional: bool
    name: str
    operands: list[str]

    @property
    def written(self):
        if self.name.startswith("HGMMA"):
            count = int(self.name.split("x")[1]) // 2
        elif self.name.startswith("LDSM"):
            count = int(self.name[-1]) if self.name[-2] == "." else 1
        else:
            count = (
                4 if ".128" in self.name else 2 if re.search(r"\.64|WIDE|CS2R", self.name) else 1
            )
        return _registers(self.operands[self.name.startswith(("SHFL", "ATOM"))], count)

    @property
    def left(self):
        return _registers(self.operands[1], 4) if self.name.startswith("HGMMA") else set()


def _registers(operand, count):
    first = re.fullmatch(r"R(\d+)(\.reuse)?", operand)
    return set(range(int(first[1]), int(first[1]) + count)) if first else set()


def _graph(sass):
    """The instructions, and the places that may follow each."""
    code, labels, targets, kernel = [], {}, [], 0
    for label, condition, name, operands in _LINE.findall(sass):
        kernel += label.startswith(".text.")
        if label:
            labels[kernel, label] = len(code)
            continue
        code.append(Instruction(bool(condition), name, operands.strip().split(", ")))
        targets.append(
            [(kernel, x) for x in re.findall(r"`\((\S+)\)", operands) if name[:3] == "BRA"]
        )
    following = [[labels[x] for x in each] for each in targets]
    for i, x in enumerate(code[:-1]):
        if x.is_conditional or len(x.operands) > 1 or not x.name.startswith(("BRA", "EXIT", "RET")):
            following[i].append(i + 1)
    return code, following


def _reached(start, step):
    seen, waiting = set(), list(start)
    while waiting:
        if (state := waiting.pop()) not in seen:
            seen.add(state)
            waiting += step(state)
    return seen


def overwritten_operands(sass):
    """Instructions whose results reach the product for the scores, where held rows should."""
    code, following = _graph(sass)
    before = collections.defaultdict(list)
    for i, places in enumerate(following):
        for j in places:
            before[j].append(i)
    written, found = [x.written for x in code], []
    for i, product in enumerate(code):
        is_gauge = "64x8x" in product.name  # Like the values, it takes weights.
        if product.left and "tnspB" not in product.operands[2] and not is_gauge:
            for r in product.left:
                paths = _reached(before[i], lambda j, r=r: [] if r in written[j] else before[j])
                found += [code[j] for j in paths if r in written[j]]
    return [x for x in found if not x.name.startswith(_MOVES)]


def writes_in_flight(sass):
    """Instructions that write to a product's operand before any wait for that product."""
    code, following = _graph(sass)

    def step(state):
        i, commits = state
        if code[i].name.startswith("WARPGROUP.DEPBAR") and int(code[i].operands[1], 16) < commits:
            return []
        commits += code[i].name.startswith("HGMMA") and code[i].operands[-1] == "gsb0"
        return [(j, min(commits, 8)) for j in following[i]]

    products = [(i, x.left) for i, x in enumerate(code) if x.left]
    return [
        code[j]
        for i, left in products
        for j, _ in _reached([(i, 0)], step)
        if code[j].written & left
    ]
