"""Spares Triton's interpreter two chores that check nothing, and take a third of its time."""

from dataclasses import replace
from importlib.util import find_spec


def speed_up():
    if not find_spec("triton"):
        return
    import triton
    from triton.runtime import interpreter

    if not triton.__version__.startswith("3.6."):
        return
    # It tests each integer sum for overflow, and then drops the assertion, as it is not debugging.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    # It patches the language at every call of a device function. Once in a launch is enough.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function not in patched:
            patched[function] = patch(function)
        return patched[function]

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
