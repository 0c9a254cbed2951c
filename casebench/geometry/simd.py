"""SIMD vectors for numba kernels, where LLVM cannot vectorize a loop by itself.

Operators, `min` and `max` act on each lane. A scalar operand is cast to the vector's dtype and broadcast.
Unlike scalar code under fastmath, vector arithmetic rounds exactly as written. Indices into an array are flat
and unchecked. The functions are callable only from kernels.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function, voidptr_t
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANE_COUNT = 8

type Vector = Any  # for annotations

_INDEX_TYPE = ir.IntType(32)
_STRICT_FLAGS = ("afn",)  # no effect on these instructions; numba adds fastmath to those without flags
# The IRBuilder methods for integers and for floats; empty where the operator does not apply.
_INSTRUCTIONS: dict[Callable, tuple[str, str]] = {
    operator.add: ("add", "fadd"),
    operator.sub: ("sub", "fsub"),
    operator.mul: ("mul", "fmul"),
    operator.truediv: ("", "fdiv"),
    operator.and_: ("and_", ""),
    operator.or_: ("or_", ""),
    operator.lshift: ("shl", ""),
}
_RELATIONS: dict[Callable, str] = {operator.lt: "<", operator.gt: ">", operator.eq: "==", min: "<", max: ">"}


class _VectorType(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, LANE_COUNT))


def _find_common_type(*operand_types: Any) -> _VectorType | None:
    """Return the vector type among `operand_types`, or None unless all others are equal to it or scalars."""
    other_types = {operand for operand in operand_types if not isinstance(operand, types.Number)}
    common_type = other_types.pop() if len(other_types) == 1 else None
    return common_type if isinstance(common_type, _VectorType) else None


def _shuffle_lanes(builder: Any, left: Any, right: Any, lanes: Sequence[int]) -> Any:
    """Return the given `lanes` of the concatenation of `left` and `right`."""
    return builder.shuffle_vector(left, right, ir.VectorType(_INDEX_TYPE, len(lanes))(list(lanes)))


def _broadcast_value(builder: Any, scalar: Any) -> Any:
    undefined = ir.VectorType(scalar.type, LANE_COUNT)(ir.Undefined)
    first_lane = builder.insert_element(undefined, scalar, _INDEX_TYPE(0))
    return _shuffle_lanes(builder, first_lane, undefined, [0] * LANE_COUNT)


def _broadcast_operands(context: Any, builder: Any, operand_types: Any, operands: Any) -> list[Any]:
    """Return `operands` as vectors of their common type."""
    vector_type = _find_common_type(*operand_types)
    assert vector_type is not None
    return [
        operand
        if operand_type == vector_type
        else _broadcast_value(builder, context.cast(builder, operand, operand_type, vector_type.dtype))
        for operand_type, operand in zip(operand_types, operands, strict=True)
    ]


def _apply_operator(builder: Any, function: Callable, dtype: Any, left: Any, right: Any) -> Any:
    is_float = isinstance(dtype, types.Float)
    if function in _INSTRUCTIONS:
        integer_name, float_name = _INSTRUCTIONS[function]
        if is_float:
            return getattr(builder, float_name)(left, right, flags=_STRICT_FLAGS)
        return getattr(builder, integer_name)(left, right)
    if function is operator.rshift:
        return (builder.ashr if dtype.signed else builder.lshr)(left, right)
    relation = _RELATIONS[function]
    if is_float:
        mask = builder.fcmp_ordered(relation, left, right, flags=_STRICT_FLAGS)
    else:
        mask = (builder.icmp_signed if dtype.signed else builder.icmp_unsigned)(relation, left, right)
    return builder.select(mask, left, right) if function in (min, max) else mask


def _register_operator(function: Callable) -> None:
    @type_callable(function)
    def infer_type(_context: Any) -> Callable:
        def infer_result_type(left: Any, right: Any) -> _VectorType | None:
            vector_type = _find_common_type(left, right)
            if vector_type and function in (operator.lt, operator.gt, operator.eq):
                return _VectorType(types.boolean)
            return vector_type

        return infer_result_type

    @lower_builtin(function, _VectorType, _VectorType)
    @lower_builtin(function, _VectorType, types.Number)
    @lower_builtin(function, types.Number, _VectorType)
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        dtype = _find_common_type(*signature.args).dtype  # type: ignore[union-attr]
        operands = _broadcast_operands(context, builder, signature.args, arguments)
        return _apply_operator(builder, function, dtype, *operands)


for _function in (*_INSTRUCTIONS, *_RELATIONS, operator.rshift):
    _register_operator(_function)


@intrinsic
def broadcast_scalar(_typing_context: Any, scalar: Any) -> Any:
    """Return a vector with `scalar` in every lane."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return _broadcast_value(builder, arguments[0])

    return _VectorType(scalar)(scalar), generate_code


def _call_float_intrinsic(builder: Any, name: str, operands: Sequence[Any]) -> Any:
    vector_type = operands[0].type
    function_type = ir.FunctionType(vector_type, [vector_type] * len(operands))
    full_name = f"llvm.{name}.v{LANE_COUNT}{vector_type.element.intrinsic_name}"
    return builder.call(get_or_insert_function(builder.module, function_type, full_name), operands)


@intrinsic
def compute_square_root(_typing_context: Any, vector: Any) -> Any:
    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return _call_float_intrinsic(builder, "sqrt", arguments)

    return vector(vector), generate_code


@intrinsic
def multiply_add(_typing_context: Any, left: Any, right: Any, addend: Any) -> Any:
    """Return `left * right + addend`, rounded once if the CPU can. Also takes three float32 scalars."""
    vector_type = _find_common_type(left, right, addend)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if vector_type is None:
            return builder.fadd(builder.fmul(*arguments[:2]), arguments[2])  # fastmath fuses these
        operands = _broadcast_operands(context, builder, signature.args, arguments)
        return _call_float_intrinsic(builder, "fmuladd", operands)

    return (vector_type or addend)(left, right, addend), generate_code


@intrinsic
def select_lanes(_typing_context: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in the lanes where `mask`, a comparison's result, is set, and `if_false` elsewhere."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = _broadcast_operands(context, builder, signature.args[1:], arguments[1:])
        return builder.select(arguments[0], *operands)

    return _find_common_type(if_true, if_false)(mask, if_true, if_false), generate_code  # type: ignore[misc]


@intrinsic
def has_any_lane(_typing_context: Any, mask: Any) -> Any:
    """Return whether `mask`, a comparison's result, is set in any lane."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(arguments[0], ir.IntType(LANE_COUNT))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(mask), generate_code


@intrinsic
def convert_dtype(_typing_context: Any, value: Any, scalar_class: Any) -> Any:
    """Cast a vector or a scalar to `scalar_class`, such as np.int32. Integer vectors cannot be narrowed."""
    dtype = scalar_class.instance_type
    is_vector = isinstance(value, _VectorType)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if not is_vector:
            return context.cast(builder, arguments[0], value, dtype)
        source = value.dtype
        match isinstance(source, types.Float), isinstance(dtype, types.Float):
            case True, True:
                cast = builder.fpext if dtype.bitwidth > source.bitwidth else builder.fptrunc
            case True, False:
                cast = builder.fptosi if dtype.signed else builder.fptoui
            case False, True:
                cast = builder.sitofp if source.signed else builder.uitofp
            case _:
                cast = builder.sext if source in types.signed_domain else builder.zext
        return cast(arguments[0], context.get_value_type(signature.return_type))

    result_type = _VectorType(dtype) if is_vector else dtype
    return result_type(value, scalar_class), generate_code


def _get_pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    assert array_type.layout == "C"
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index])


def _get_lane_pointers(context: Any, builder: Any, array_type: Any, array: Any, indices: Any) -> list[Any]:
    lanes = (builder.extract_element(indices, _INDEX_TYPE(lane)) for lane in range(LANE_COUNT))
    return [
        _get_pointer(context, builder, array_type, array, builder.zext(lane, ir.IntType(64)))
        for lane in lanes
    ]


def _load_lanes(builder: Any, pointer: Any, element_type: Any, lane_count: int) -> Any:
    vector_pointer = builder.bitcast(pointer, ir.VectorType(element_type, lane_count).as_pointer())
    return builder.load(vector_pointer, align=1)


@intrinsic
def load_vector(_typing_context: Any, array: Any, start: Any) -> Any:
    """Return `array.flat[start : start + LANE_COUNT]`."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        pointer = _get_pointer(context, builder, array, *arguments)
        return _load_lanes(builder, pointer, context.get_data_type(array.dtype), LANE_COUNT)

    return _VectorType(array.dtype)(array, types.intp), generate_code


@intrinsic
def store_vector(_typing_context: Any, array: Any, start: Any, vector: Any) -> Any:
    """Write `vector`, which has the dtype of `array`, to `array.flat[start:]`."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        pointer = _get_pointer(context, builder, array, *arguments[:2])
        builder.store(arguments[2], builder.bitcast(pointer, arguments[2].type.as_pointer()), align=1)

    return types.void(array, types.intp, _VectorType(array.dtype)), generate_code


@intrinsic
def enumerate_lanes(_typing_context: Any) -> Any:
    """Return the int32 vector (0, 1, ..., LANE_COUNT - 1)."""

    def generate_code(*_: Any) -> Any:
        return ir.VectorType(_INDEX_TYPE, LANE_COUNT)(list(range(LANE_COUNT)))

    return _VectorType(types.int32)(), generate_code


def _transpose_rows(builder: Any, rows: list[Any]) -> list[Any]:
    """Return four vectors with one lane for each of eight `rows`, which have at most four elements."""
    width = rows[0].type.count
    padded = [_shuffle_lanes(builder, row, row, [*range(width), *[0] * (4 - width)]) for row in rows]
    # These shuffles stay within 128-bit halves, so each is one instruction.
    a, b, c, d = (_shuffle_lanes(builder, padded[row], padded[row + 4], range(8)) for row in range(4))
    columns = []
    for interleaving in ((0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)):
        pair = _shuffle_lanes(builder, a, b, interleaving), _shuffle_lanes(builder, c, d, interleaving)
        for lanes in ((0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15)):
            columns.append(_shuffle_lanes(builder, *pair, lanes))
    return columns[:width]


@intrinsic(prefer_literal=True)
def gather_vectors(_typing_context: Any, array: Any, starts: Any, count: Any) -> Any:
    """Return the tuple of `array.flat[starts + offset]` for each offset below `count`, a constant."""
    column_count = count.literal_value

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        element_type = context.get_data_type(array.dtype)
        pointers = _get_lane_pointers(context, builder, array, *arguments[:2])
        columns: list[Any] = []
        while (offset := len(columns)) < column_count:
            width = max(size for size in (1, 2, 4) if offset + size <= column_count)  # one load instruction
            row_pointers = [builder.gep(pointer, [_INDEX_TYPE(offset)]) for pointer in pointers]
            rows = [_load_lanes(builder, pointer, element_type, width) for pointer in row_pointers]
            columns += _transpose_rows(builder, rows)
        return context.make_tuple(builder, signature.return_type, columns)

    result_type = types.UniTuple(_VectorType(array.dtype), column_count)
    return result_type(array, starts, count), generate_code


@intrinsic
def prefetch_elements(_typing_context: Any, array: Any, indices: Any) -> Any:
    """Start to load `array.flat[indices]` into the cache. An index that is out of bounds is harmless."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        function_type = ir.FunctionType(ir.VoidType(), [voidptr_t, *[_INDEX_TYPE] * 3])
        prefetch = get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        options = list(map(_INDEX_TYPE, (0, 3, 1)))  # for a read, into all cache levels, as data
        for pointer in _get_lane_pointers(context, builder, array, *arguments):
            builder.call(prefetch, [builder.bitcast(pointer, voidptr_t), *options])

    return types.void(array, indices), generate_code
