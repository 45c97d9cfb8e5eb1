"""Turns the part of a `score_mod` that runs on each score into a kernel's compile-time constant.

Triton's operations differ from JAX's in corners, such as a division by zero. Those are spelled out
here, so that `elementwise` has to know only a few simple instructions.
"""

import collections
import functools
from typing import Any, NamedTuple

import numpy as np

from jflash._backends.gpu.score_mod import COPIES, KEY, QUERY, Split, is_one
from jflash._functions.closures import variables
from jflash._functions.interpreter import is_float
from jflash._jax.internals import JaxprEqn, Literal, Var
from jflash._jax.numbers import INT32_MIN
from jflash._jax.opaque import ORDERING

#: The place of the score among a program's values.
SCORE_PLACE = 0


class Instruction(NamedTuple):
    """It makes one more value from earlier ones, which it names by their places.

    Attributes:
      name: As a rule that of JAX's primitive.
      first, second, third: Its operands. Those that it does not take are the score.
      dtype: The name of the dtype that a constant, a table, a distance or a conversion gives.
      detail: The bits of a constant, as an int32, the name of a table, or what a distance adds
        to the difference of a query's row and a key's.
    """

    name: str
    first: int = SCORE_PLACE
    second: int = SCORE_PLACE
    third: int = SCORE_PLACE
    dtype: str = ""
    detail: int | str = 0


class ScoreProgram(NamedTuple):
    """A `score_mod` as a flat list, since Triton's time to hash a constant doubles with each level.

    Attributes:
      instructions: Instruction i makes the value in place i + 1.
      logit: The place of the result.
      by_score: That of its derivative by the score, or None if that is 1.
      learned: The names of the tables of floats.
      by_tables: The same for the derivatives by those.
    """

    instructions: tuple[Instruction, ...]
    logit: int
    by_score: int | None
    learned: tuple[str, ...]
    by_tables: tuple[int | None, ...]


def program_of(parts: Split, offset: int | None) -> ScoreProgram:
    """Floats of 16 bits are held as float32, and rounded at each step.

    Args:
      parts: The `score_mod`.
      offset: If not None, i - j is this plus a query's row minus a key's, and exact as a float32.
        It then needs no table, and no conversion for each score.
    """
    writer = _Writer(parts, offset)
    for equation in parts.per_score.eqns:
        writer.write(equation)
    result, *derivatives = parts.per_score.outvars
    logit = writer.place_of(result)
    by_score, *by_tables = (None if is_one(x) else writer.place_of(x) for x in derivatives)
    learned = tuple(x.name for x in parts.tables if is_float(x))
    return ScoreProgram(tuple(writer.instructions), logit, by_score, learned, tuple(by_tables))


class _Writer:
    """Appends instructions, and remembers the place of each of the jaxpr's variables."""

    def __init__(self, parts: Split, offset: int | None) -> None:
        jaxpr = parts.per_score
        score, *tables = jaxpr.invars
        self.instructions: list[Instruction] = []
        self.places: dict[Var, int] = {score: SCORE_PLACE}
        self.positions: dict[Var, str] = {}
        for variable, table in zip(tables, parts.tables, strict=True):
            if table.is_position:
                self.positions[variable] = table.kind
            self.places[variable] = self.add("table", dtype=table.dtype.name, detail=table.name)
        self.offset = offset
        self.makers = {each.outvars[0]: each for each in jaxpr.eqns}
        read = [*jaxpr.outvars, *(x for each in jaxpr.eqns for x in each.invars)]
        self.uses = collections.Counter(variables(read))
        # The fault of ptxas that `_jax.opaque` describes needs two operations that order integers.
        self.is_at_risk = sum(x.primitive.name in {*ORDERING, "abs"} for x in jaxpr.eqns) > 1

    def add(self, name: str, *operands: int, dtype: str = "", detail: int | str = 0) -> int:
        first, second, third = (*operands, *[SCORE_PLACE] * 3)[:3]
        self.instructions.append(Instruction(name, first, second, third, dtype, detail))
        return len(self.instructions)

    def constant(self, value: Any, dtype: np.dtype) -> int:
        """As bits, because Triton's cache takes 0.0 for -0.0, and no NaN for itself."""
        held = _held(dtype)
        word = np.asarray(value).astype(dtype).astype(np.int32 if held == "bool" else held)
        return self.add("constant", dtype=held, detail=int(word.view(np.int32)))

    def place_of(self, atom: Var | Literal) -> int:
        if isinstance(atom, Literal):
            return self.constant(atom.val, _dtype(atom))
        return self.places[atom]

    def write(self, equation: JaxprEqn) -> None:
        (result,) = equation.outvars
        place = self._without_positions(equation) or self._fused(equation) or self._plain(equation)
        if is_float(result.aval) and _dtype(result).itemsize < 4:
            place = self.add("round", place, dtype=_dtype(result).name)
        self.places[result] = place

    def _without_positions(self, equation: JaxprEqn) -> int | None:
        """A distance of the two positions, as an integer or converted. None for anything else."""
        (result,) = equation.outvars
        if equation.primitive.name == "sub":
            return self._distance(result, np.dtype(np.int32))
        if equation.primitive.name == "convert_element_type" and is_float(result.aval):
            return self._distance(equation.invars[0], np.dtype(np.float32))
        return None

    def _distance(self, atom: Var | Literal, dtype: np.dtype) -> int | None:
        equation = self.makers.get(atom) if isinstance(atom, Var) else None
        if equation is None or self.offset is None:
            return None
        if equation.primitive.name == "abs":
            signed = self._distance(equation.invars[0], dtype)
            return signed and self.add("abs", signed)
        kinds = [self.positions.get(x) for x in variables(equation.invars)]
        if equation.primitive.name != "sub" or set(kinds) != {QUERY, KEY}:
            return None
        name = "i - j" if kinds[0] == QUERY else "j - i"
        return self.add(name, dtype=dtype.name, detail=self.offset)

    def _fused(self, equation: JaxprEqn) -> int | None:
        """Two operations in the time of one, or None. No compiler is free to fuse any others."""
        name = equation.primitive.name
        if _dtype(equation.outvars[0]) != np.float32:
            return None
        for side, atom in enumerate(equation.invars):
            inner = self.makers.get(atom) if isinstance(atom, Var) else None
            if inner is None:
                continue
            is_sum = name in ("add", "add_any", "sub")
            if is_sum and inner.primitive.name == "mul" and self.uses[atom] == 1:
                x = list(map(self.place_of, (*inner.invars, equation.invars[1 - side])))
                if name == "sub":
                    negated = 0 if side else 2
                    x[negated] = self._negated(x[negated], np.dtype(np.float32))
                return self.add("fma", *x)
        return None

    def _plain(self, equation: JaxprEqn) -> int:
        name = equation.primitive.name
        dtype = _dtype(equation.invars[-1])
        result = _dtype(equation.outvars[0])
        x = [self._operand(equation, atom) for atom in equation.invars]
        constant = functools.partial(self.constant, dtype=dtype)
        has_floats = _held(dtype) == "float32"
        match name:
            case _ if name in COPIES or (name == "abs" and dtype == np.uint32):
                return x[0]
            case "convert_element_type":
                return self._converted(x[0], dtype, result)
            case "add_any":
                return self.add("add", *x)
            case "neg":
                return self._negated(x[0], dtype)
            case "not":
                return self.add("xor", x[0], constant(-1))
            case "select_n":
                return self.add("where", x[0], x[-1], x[1])
            case "clamp":
                return self.add("min", self.add("max", x[1], x[0]), x[2])
            case "sign":
                rest = self.add("where", self.add("lt", x[0], constant(0)), constant(-1), x[0])
                return self.add("where", self.add("gt", x[0], constant(0)), constant(1), rest)
            case "square":
                return self.add("mul", x[0], x[0])
            case "one_minus_square":
                factors = (self.add(each, constant(1), x[0]) for each in ("add", "sub"))
                return self.add("mul", *factors)
            case "logistic":
                odds = self.add("exp", self._negated(x[0], dtype))
                return self.add("div", constant(1), self.add("add", constant(1), odds))
            case "integer_pow":
                y = equation.params["y"]
                power = self._power(x[0], abs(y)) if y else constant(1)
                return self.add("div", constant(1), power) if y < 0 else power
            case "div" | "rem" if not has_floats:
                return self._divided(name, x, equation.invars[1])
            case "pow":
                return self.add("pow", x[0], self._converted(x[1], dtype, result))
        return self.add(name, *x)

    def _operand(self, equation: JaxprEqn, atom: Var | Literal) -> int:
        """As `safe_operands` gives it."""
        name = equation.primitive.name
        becomes_float = name == "convert_element_type" and is_float(equation.outvars[0].aval)
        is_ordered = isinstance(atom, Var) and (name in ORDERING or becomes_float)
        place = self.place_of(atom)
        if self.is_at_risk and is_ordered and _dtype(atom).kind in "iu":
            return self.add("opaque", place)
        return place

    def _negated(self, x: int, dtype: np.dtype) -> int:
        """Triton subtracts from 0, which never gives -0."""
        return self.add("mul", x, self.constant(-1, dtype))

    def _converted(self, x: int, source: np.dtype, target: np.dtype) -> int:
        if _held(source) == _held(target):
            return x
        if target.kind == "b":
            return self.add("ne", x, self.constant(0, source))
        if source.kind == "b":
            return self.add("where", x, self.constant(1, target), self.constant(0, target))
        if _held(source) == "float32":
            return self.add(f"to {target.name}", x)
        return self.add("convert", x, dtype=_held(target))

    def _power(self, x: int, exponent: int) -> int:
        if exponent == 1:
            return x
        root = self._power(x, exponent // 2)
        square = self.add("mul", root, root)
        return self.add("mul", square, x) if exponent % 2 else square

    def _divided(self, name: str, x: list[int], divisor: Var | Literal) -> int:
        """Of integers. In JAX, a / 0 is -1, a % 0 is a, and the least int32 over -1 is itself."""
        dtype = _dtype(divisor)
        instruction = "quotient" if name == "div" else "remainder"
        if isinstance(divisor, Literal) and divisor.val > 0:
            return self.add(instruction, *x)
        a, b = x
        is_zero = self.add("eq", b, self.constant(0, dtype))
        is_undefined = is_zero
        if dtype == np.int32:
            is_least = self.add("eq", a, self.constant(INT32_MIN, dtype))
            overflows = self.add("and", is_least, self.add("eq", b, self.constant(-1, dtype)))
            is_undefined = self.add("or", is_zero, overflows)
        safe = self.add("where", is_undefined, self.constant(1, dtype), b)
        by_zero = self.constant(-1, dtype) if name == "div" else a
        return self.add("where", is_zero, by_zero, self.add(instruction, a, safe))


def _dtype(atom: Any) -> np.dtype:
    return np.dtype(atom.aval.dtype)


def _held(dtype: np.dtype) -> str:
    """The name of the dtype in which a kernel holds such a value."""
    return dtype.name if dtype.kind in "biu" else "float32"
