"""Mends Triton's interpreter, which runs the kernels on a CPU if TRITON_INTERPRET=1.

The faults are mended here, so that a GPU runs the very source that was tested.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def mend() -> None:
    _mend_arithmetic(interpreter.interpreter_builder)
    _mend_launches()
    # Checking each sum of integers in 64 bits takes most of the time, and nothing reads the result.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _mend_arithmetic(builder: Any) -> None:
    """It holds bfloat16 as integers, which it multiplies as such and rounds towards zero."""
    cast, binary = builder.cast_impl, builder.binary_op

    def widened(x: Any) -> Any:
        if x.dtype.scalar != tl.bfloat16:
            return x
        values = (x.data.astype(np.uint32) << 16).view(np.float32)
        return interpreter.TensorHandle(values, tl.float32)

    def rounded(x: Any, dtype: Any) -> Any:
        if dtype.scalar != tl.bfloat16:
            return cast(widened(x), dtype)
        values = x.data.astype(np.float32)
        bits = values.view(np.uint32)
        nearest = np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
        return interpreter.TensorHandle(nearest.astype(np.uint16), tl.bfloat16)

    def arithmetic(a: Any, b: Any, operation: Any) -> Any:
        result = binary(widened(a), widened(b), operation)
        if result.data.dtype == np.bool_:
            # It gives a comparison the type of its operands. Spread over a block, a scalar one
            # would turn into numbers, which 3.9 does not take as a mask.
            return interpreter.TensorHandle(result.data, tl.int1)
        narrow = a.dtype.scalar == tl.bfloat16 and result.data.dtype == np.float32
        return rounded(result, tl.bfloat16) if narrow else result

    def dot(a: Any, b: Any, sums: Any, *options: Any) -> Any:
        """In float64, as BLAS orders a sum by the row's place in the tile, and a GPU does not."""
        product = np.matmul(widened(a).data, widened(b).data, dtype=np.float64) + sums.data
        return interpreter.TensorHandle(product.astype(sums.data.dtype), sums.dtype.scalar)

    builder.cast_impl, builder.binary_op, builder.create_dot = rounded, arithmetic, dot
    builder.get_bf16 = lambda value: rounded(builder.get_fp32(value), tl.bfloat16)


def _mend_launches() -> None:
    patch_tensor, launch = interpreter._patch_lang_tensor, interpreter.GridExecutor.__call__

    def patch_index(tensor: Any, scope: Any) -> None:
        """numpy 2.4 no longer takes an array of one element as the bound of a `range`."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def quiet_launch(*args: Any, **options: Any) -> None:
        """A GPU does not warn of infinities in lanes that are masked off."""
        with np.errstate(all="ignore"):
            launch(*args, **options)

    patch_language, call = interpreter._patch_lang, interpreter.InterpretedFunction.__call__
    patched: set[str] = set()

    def patch_anew(function: Any) -> Any:
        patched.clear()
        return patch_language(function)

    def quick_call(self: Any, *args: Any, **options: Any) -> Any:
        """It would patch the whole language again at each call of one function from another."""
        if self.fn.__module__.startswith("stoker.") or self.fn.__module__ in patched:
            return self.rewrite()(*args, **options)
        before = set(patched)
        result = call(self, *args, **options)
        patched.update(before, [self.fn.__module__])
        return result

    interpreter._patch_lang_tensor = patch_index
    interpreter._patch_lang = patch_anew
    interpreter.GridExecutor.__call__ = quiet_launch
    interpreter.InterpretedFunction.__call__ = quick_call
