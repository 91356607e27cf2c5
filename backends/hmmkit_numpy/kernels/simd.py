"""A SIMD vector of doubles for Numba, so that a kernel steps all its lanes like one number.

Explicit vectors keep sums in registers and compile quickly; LLVM maps any width to the CPU's own.
Arrays of float32 are widened as they are read, and rounded as they are written.
Functions marked `@inlined` run while a kernel compiles, and write LLVM instructions into it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_builtin
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import intrinsic, models, register_model

DOUBLE, INT32, INT64 = ir.DoubleType(), ir.IntType(32), ir.IntType(64)


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, width: int, is_mask: bool = False) -> None:
        self.width, self.is_mask = width, is_mask
        super().__init__(f"{'mask' if is_mask else 'vector'}{width}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: VectorType) -> None:
        element = ir.IntType(1) if kind.is_mask else DOUBLE
        super().__init__(manager, kind, ir.VectorType(element, kind.width))


def _broadcast(builder: Any, scalar: Any, width: int) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, width), None)
    first = builder.insert_element(empty, scalar, INT32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(INT32, width), None))


def _arithmetic(instruction: str, reflected: bool = False) -> Callable[[Vector, Any], Vector]:
    def method(self: Vector, other: Any) -> Vector:
        operands = (self.value, self.lift(other))[:: -1 if reflected else 1]
        # "contract" allows fused multiply-adds and nothing else of fast-math.
        return self.emit(instruction, *operands, flags=("contract",))

    return method


def _comparison(symbol: str) -> Callable[[Vector, Any], Vector]:
    return lambda self, other: self.emit("fcmp_ordered", symbol, self.value, self.lift(other))


class Vector:
    """A vector, or a mask of one, as `@inlined` functions see it."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value, self.width = builder, value, value.type.count

    def emit(self, instruction: str, *operands: Any, **options: Any) -> Vector:
        return Vector(self.builder, getattr(self.builder, instruction)(*operands, **options))

    def lift(self, other: Any) -> Any:
        if isinstance(other, Vector):
            return other.value
        return _broadcast(self.builder, DOUBLE(float(other)), self.width)

    def with_bits(self, *steps: tuple[str, int]) -> Vector:
        """Apply integer instructions, each with a constant operand, to the bits of each double."""
        bits = self.builder.bitcast(self.value, ir.VectorType(INT64, self.width))
        for instruction, constant in steps:
            operand = _broadcast(self.builder, INT64(constant), self.width)
            bits = getattr(self.builder, instruction)(bits, operand)
        return self.emit("bitcast", bits, self.value.type)

    def shifted(self, by: int) -> Vector:
        """Each lane takes the one so many further on, or zero past the end."""
        picks = ir.Constant(ir.VectorType(INT32, self.width), [*range(by, by + self.width)])
        return self.emit("shuffle_vector", self.value, self.lift(0.0), picks)

    __add__, __radd__ = _arithmetic("fadd"), _arithmetic("fadd", True)
    __sub__, __rsub__ = _arithmetic("fsub"), _arithmetic("fsub", True)
    __mul__, __rmul__ = _arithmetic("fmul"), _arithmetic("fmul", True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv"), _arithmetic("fdiv", True)
    __lt__, __gt__ = _comparison("<"), _comparison(">")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]

    def __and__(self, other: Vector) -> Vector:
        return self.emit("and_", self.value, other.value)

    def __abs__(self) -> Vector:
        return self.with_bits(("and_", 2**63 - 1))


def _teach(
    function: Any, patterns: list[tuple[Any, ...]], result: Callable[[int], Any] = VectorType
) -> None:
    """Let kernels call `function` on vectors. Numbers among its arguments fill every lane."""

    def width_of(kinds: Any) -> int:
        return max((kind.width for kind in kinds if isinstance(kind, VectorType)), default=0)

    class Typing(AbstractTemplate):  # type: ignore[misc]
        key = function

        def generic(self, kinds: Any, keywords: Any) -> Any:
            if not width_of(kinds):
                return None
            plain = [kind if isinstance(kind, VectorType) else types.float64 for kind in kinds]
            return signature(result(width_of(kinds)), *plain)

    def lower(context: Any, builder: Any, sig: Any, values: Any) -> Any:
        width = width_of(sig.args)
        vectors = [_broadcast(builder, v, width) if v.type == DOUBLE else v for v in values]
        answer = function(*(Vector(builder, vector) for vector in vectors))
        return answer.value if isinstance(answer, Vector) else answer

    infer_global(function, types.Function(Typing))
    for pattern in patterns:
        lower_builtin(function, *pattern)(lower)


def inlined(
    function: Callable[..., Any], result: Callable[[int], Any] = VectorType
) -> Callable[..., Any]:
    _teach(function, [(types.VarArg(types.Any),)], result)
    return function


def instructions(function: Callable[..., Vector], n_vectors: int) -> str:
    """Those that it writes, which show every constant and helper that it depends on."""
    kind = ir.VectorType(DOUBLE, 2)
    scratch = ir.Function(ir.Module(), ir.FunctionType(kind, [kind] * n_vectors), "scratch")
    builder = ir.IRBuilder(scratch.append_basic_block())
    builder.ret(function(*(Vector(builder, argument) for argument in scratch.args)).value)
    return str(scratch)


def _mask(width: int) -> VectorType:
    return VectorType(width, is_mask=True)


_BINARY = [(VectorType, VectorType), (VectorType, types.Float), (types.Float, VectorType)]
for _name in ("add", "sub", "mul", "truediv", "iadd"):
    _teach(getattr(operator, _name), _BINARY)
for _name in ("lt", "gt", "eq", "ne", "and_"):
    _teach(getattr(operator, _name), _BINARY, _mask)


@inlined
def where(mask: Vector, chosen: Any, otherwise: Any) -> Vector:
    return mask.emit("select", mask.value, mask.lift(chosen), mask.lift(otherwise))


@inlined
def maximum(a: Vector, b: Any) -> Any:
    """Like the CPU's instruction, this gives `b` if either is NaN."""
    return where(a > b, a, b)


@inlined
def minimum(a: Vector, b: Any) -> Any:
    return where(a < b, a, b)


def _any_lane(mask: Vector) -> Any:
    packed = ir.IntType(mask.width)
    return mask.builder.icmp_unsigned("!=", mask.builder.bitcast(mask.value, packed), packed(0))


def _across_lanes(combine: Callable[[Vector, Vector], Vector]) -> Callable[..., Any]:
    def reduced(vector: Vector) -> Any:
        while vector.width > 1:
            kind, whole = ir.VectorType(INT32, vector.width // 2), vector.value
            picks = (ir.Constant(kind, [*range(k, vector.width, 2)]) for k in (0, 1))
            vector = combine(*(vector.emit("shuffle_vector", whole, whole, p) for p in picks))
        return vector.builder.extract_element(vector.value, INT32(0))

    return inlined(reduced, lambda width: types.float64)


any_lane = inlined(_any_lane, lambda width: types.boolean)
sum_lanes, max_lanes = _across_lanes(operator.add), _across_lanes(maximum)


def _builtin(definition: Callable[..., Any]) -> Callable[..., Any]:
    """An operation that needs types: it returns a signature and the code to emit."""
    made: Callable[..., Any] = intrinsic(prefer_literal=True)(definition)
    return made


def _address(context: Any, builder: Any, kind: Any, value: Any, row: Any, column: Any) -> Any:
    """Of `array[row, column]`, unchecked. The entries of a row must be adjacent."""
    array = context.make_array(kind)(context, builder, value)
    row_offset = builder.mul(row, builder.extract_value(array.strides, 0))
    start = builder.gep(builder.bitcast(array.data, cgutils.voidptr_t), [row_offset])
    element = context.get_data_type(kind.dtype)
    return builder.gep(builder.bitcast(start, element.as_pointer()), [column])


@_builtin
def splat(typing: Any, width: Any, number: Any) -> Any:
    def emit(context: Any, builder: Any, sig: Any, values: Any) -> Any:
        return _broadcast(builder, values[1], width.literal_value)

    return VectorType(width.literal_value)(width, types.float64), emit


def _read(builder: Any, address: Any, width: int | None = None) -> Any:
    """A vector of doubles, or with no `width` one double."""

    def shaped(element: Any) -> Any:
        return element if width is None else ir.VectorType(element, width)

    pointer = builder.bitcast(address, shaped(address.type.pointee).as_pointer())
    return builder.fpext(builder.load(pointer, align=4), shaped(DOUBLE))


def _write(builder: Any, address: Any, vector: Any) -> None:
    stored = ir.VectorType(address.type.pointee, vector.type.count)
    builder.store(builder.fptrunc(vector, stored), builder.bitcast(address, stored.as_pointer()), 4)


def _collect(builder: Any, addresses: list[Any]) -> Any:
    vector = ir.Constant(ir.VectorType(DOUBLE, len(addresses)), None)
    for lane, address in enumerate(addresses):
        vector = builder.insert_element(vector, _read(builder, address), INT32(lane))
    return vector


@_builtin
def load(typing: Any, width: Any, array: Any, row: Any, column: Any) -> Any:
    """`array[row, column : column + width]`. A one-dimensional array has only row 0."""

    def emit(context: Any, builder: Any, sig: Any, values: Any) -> Any:
        return _read(builder, _address(context, builder, array, *values[1:]), width.literal_value)

    return VectorType(width.literal_value)(width, array, types.intp, types.intp), emit


@_builtin
def load_each(typing: Any, width: Any, arrays: Any, row: Any, column: Any) -> Any:
    """A `load` from each of a tuple of arrays, which is a number if `width` is 1."""
    item = VectorType(width.literal_value) if width.literal_value > 1 else types.float64

    def emit(context: Any, builder: Any, sig: Any, values: Any) -> Any:
        addresses = [
            _address(context, builder, kind, array, *values[2:])
            for kind, array in zip(arrays, cgutils.unpack_tuple(builder, values[1]))
        ]
        items = [_read(builder, address, getattr(item, "width", None)) for address in addresses]
        return context.make_tuple(builder, sig.return_type, items)

    return types.UniTuple(item, len(arrays))(width, arrays, types.intp, types.intp), emit


@_builtin
def store(typing: Any, array: Any, row: Any, column: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, sig: Any, values: Any) -> Any:
        _write(builder, _address(context, builder, array, *values[:3]), values[3])

    return types.none(array, types.intp, types.intp, vector), emit


@_builtin
def load_column(typing: Any, width: Any, array: Any, row: Any, column: Any) -> Any:
    """`array[row : row + width, column]`."""

    def emit(context: Any, builder: Any, sig: Any, values: Any) -> Any:
        rows = [builder.add(values[2], INT64(k)) for k in range(width.literal_value)]
        return _collect(
            builder, [_address(context, builder, array, values[1], r, values[3]) for r in rows]
        )

    return VectorType(width.literal_value)(width, array, types.intp, types.intp), emit


@_builtin
def copy_transposed(
    typing: Any, source: Any, rows: Any, column: Any, target: Any, lines: Any, start: Any
) -> Any:
    """`target[lines[a], start + b] = source[rows[b], column + a]`, for a and b up to 4."""

    def emit(context: Any, builder: Any, sig: Any, values: Any) -> Any:
        def addresses(kind: Any, array: Any, four: Any, offset: Any) -> list[Any]:
            rows = cgutils.unpack_tuple(builder, four)
            return [_address(context, builder, kind, array, row, offset) for row in rows]

        def mixed(a: Any, b: Any, *picks: list[int]) -> list[Any]:
            masks = (ir.Constant(ir.VectorType(INT32, 4), pick) for pick in picks)
            return [builder.shuffle_vector(a, b, mask) for mask in masks]

        a, b, c, d = (_read(builder, at, 4) for at in addresses(source, *values[:3]))
        tops, bottoms = (mixed(*pair, [0, 4, 2, 6], [1, 5, 3, 7]) for pair in ((a, b), (c, d)))
        evens, odds = (mixed(*pair, [0, 1, 4, 5], [2, 3, 6, 7]) for pair in zip(tops, bottoms))
        lines = (evens[0], odds[0], evens[1], odds[1])
        for line, address in zip(lines, addresses(target, *values[3:])):
            _write(builder, address, line)

    four = types.UniTuple(types.intp, 4)
    return types.none(source, four, types.intp, target, four, types.intp), emit


@_builtin
def take(typing: Any, array: Any, row: Any, column: Any, offsets: Any, which: Any) -> Any:
    """`array[row, column + offsets[which]]`, for rows of four integers in `offsets`."""

    def emit(context: Any, builder: Any, sig: Any, values: Any) -> Any:
        start = _address(context, builder, array, *values[:3])
        four = (
            _address(context, builder, offsets, values[3], values[4], INT64(k)) for k in range(4)
        )
        return _collect(builder, [builder.gep(start, [builder.load(at)]) for at in four])

    return VectorType(4)(array, types.intp, types.intp, offsets, types.intp), emit


def _gather(context: Any, builder: Any, kind: Any, array: Any, row: Any, columns: Any) -> Any:
    start, width = _address(context, builder, kind, array, row, INT64(0)), columns.type.count
    indices = builder.fptosi(columns, ir.VectorType(INT32, width))
    offsets = [builder.extract_element(indices, INT32(k)) for k in range(width)]
    return _collect(builder, [builder.gep(start, [offset]) for offset in offsets])


@_builtin
def gather(typing: Any, array: Any, row: Any, columns: Any) -> Any:
    """`array[row, columns]`, for a vector of whole numbers."""

    def emit(context: Any, builder: Any, sig: Any, values: Any) -> Any:
        return _gather(context, builder, array, *values)

    return columns(array, types.intp, columns), emit


@_builtin
def gather_each(typing: Any, arrays: Any, row: Any, columns: Any) -> Any:
    def emit(context: Any, builder: Any, sig: Any, values: Any) -> Any:
        pairs = zip(arrays, cgutils.unpack_tuple(builder, values[0]))
        items = [_gather(context, builder, *pair, *values[1:]) for pair in pairs]
        return context.make_tuple(builder, sig.return_type, items)

    return types.UniTuple(columns, len(arrays))(arrays, types.intp, columns), emit


@_builtin
def registers(typing: Any, width: Any, count: Any) -> Any:
    """A few vectors, indexed like a list. Unrolled loops over them never touch memory."""
    vector = VectorType(width.literal_value)

    def emit(context: Any, builder: Any, sig: Any, values: Any) -> Any:
        element = context.get_value_type(vector)
        block = cgutils.alloca_once(builder, ir.ArrayType(element, count.literal_value))
        return builder.bitcast(block, element.as_pointer())

    return types.CPointer(vector)(width, count), emit
