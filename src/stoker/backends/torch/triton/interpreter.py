"""Mends Triton's interpreter, which runs the kernels on a CPU if TRITON_INTERPRET=1.

The faults are mended here, so that a GPU runs the very source that was tested.
"""

from __future__ import annotations

import dataclasses
import itertools
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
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
        if x.dtype.scalar == tl.float8e4nv:
            values = torch.from_numpy(x.data.copy()).view(torch.float8_e4m3fn).float().numpy()
            return interpreter.TensorHandle(values, tl.float32)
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

    def assembly(text: str, constraints: str, operands: Any, types: Any, *options: Any) -> Any:
        """One instruction of `ptx.py`. It has none of its own."""
        name, *places = text.rstrip(";").replace(",", "").split()
        assert places[0] == "$0" and constraints == "=r" + ",r" * len(operands)
        given = [operands[int(x[1:]) - 1] if x[0] == "$" else int(x, 0) for x in places[1:]]
        dtype = types[0].scalar
        if name == {tl.bfloat16: "fma.rn.bf16x2", tl.float16: "fma.rn.f16x2"}.get(dtype):
            a, b, c = (widened(x).data.astype(np.float64) for x in given)
            result = rounded(interpreter.TensorHandle(_to_odd(a * b + c), tl.float32), dtype)
        else:
            words = (x if isinstance(x, int) else x.data.astype(np.uint32) for x in given)
            result = interpreter.TensorHandle(ON_WORDS[name](*words), dtype)
        return SimpleNamespace(get_result=lambda _: result)

    builder.create_inline_asm = assembly
    builder.cast_impl, builder.binary_op, builder.create_dot = rounded, arithmetic, dot
    # The compiler prints such a constant with six decimal places and reads it back.
    builder.get_bf16 = lambda value: rounded(builder.get_fp32(round(value, 6)), tl.bfloat16)


def _to_odd(exact: Any) -> Any:
    """In float32, so that rounding it again gives what rounding only once would."""
    near = exact.astype(np.float32)
    bits = near.view(np.uint32) - (np.abs(near) > np.abs(exact))
    return (bits | (near != exact)).view(np.float32)


def _lop3(a: Any, b: Any, c: Any, truths: int) -> Any:
    cases = itertools.product((~a, a), (~b, b), (~c, c))
    return sum(x & y & z for n, (x, y, z) in enumerate(cases) if truths >> n & 1)


def _prmt(a: Any, b: Any, selectors: Any) -> Any:
    result = np.zeros_like(a)
    for place in range(4):
        nibble = selectors >> 4 * place
        byte = np.where(nibble & 4, b, a) >> 8 * (nibble & 3) & 0xFF
        result |= np.where(nibble & 8, (byte >> 7) * 0xFF, byte) << 8 * place
    return result


ON_WORDS: dict[str, Any] = {"lop3.b32": _lop3, "prmt.b32": _prmt}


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
