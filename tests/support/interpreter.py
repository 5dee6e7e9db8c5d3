"""Spares Triton's interpreter chores that check nothing, and take most of its time."""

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
    _describe_each_type_once(triton.language, interpreter)


def _describe_each_type_once(tl, interpreter):
    """For every operation it would check the same few shapes again, and spell out their names."""
    new_block, new_tensor, blocks, tensors = tl.block_type.__init__, tl.tensor.__init__, {}, {}
    find_numpy_type, numpy_types = interpreter._get_np_dtype, {}

    def numpy_type(type):
        if type.name not in numpy_types:
            numpy_types[type.name] = find_numpy_type(type)
        return numpy_types[type.name]

    def block(self, element_ty, shape):
        key = element_ty.name, type(shape), *[getattr(size, "value", size) for size in shape]
        if key not in blocks:
            new_block(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            new_tensor(self, handle, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    tl.block_type.__init__, tl.tensor.__init__ = block, tensor
    interpreter._get_np_dtype = numpy_type
