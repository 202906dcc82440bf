"""Runs a Triton kernel on the CPU, in a process that may also compile kernels.

TRITON_INTERPRET is read as each function is decorated, Triton's own `sum` and `max` included. It does
nothing once anything has imported Triton, as PyTorch may, and cannot be undone. So it is not used.
"""

import dataclasses
import functools
import threading
from typing import Any

import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

_patching = threading.Lock()

# Overflow checks take a third of the time, and outside Triton's debug mode nothing reads their result.
_builder = interpreter.interpreter_builder
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)


@functools.cache
def _interpreted(function: Any) -> Any:
    return interpreter.InterpretedFunction(function)


def _call(helper: Any, *args: Any, **kwargs: Any) -> Any:
    return _interpreted(helper.fn).rewrite()(*args, **kwargs)


def interpret(kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
    with _patching:
        # A launch redirects the built-ins under `tl`; Triton's own helpers reach them under `tl.core`.
        patches = interpreter._patch_lang(tl.sum.fn)
        refuse, JITFunction.__call__ = JITFunction.__call__, _call
        try:
            _interpreted(kernel.fn)[grid](*args, **kwargs)
        finally:
            JITFunction.__call__ = refuse
            patches.restore()
