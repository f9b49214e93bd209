"""Spares Triton's interpreter work that changes no result. It takes a large part of the tests' time."""

import dataclasses
import types

from triton.runtime import interpreter


def speed_up():
    patch_the_language_once()
    remember_numpy_types()
    # Each 32-bit sum and product is otherwise done again in 64 bits, for an assertion that only `debug` would make.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def patch_the_language_once():
    """The interpreter redirects all of `triton.language` at each launch and call of a helper, and then undoes that.

    Only compiling needs it undone, which the tests do in a process of its own.
    """
    patch, modules = interpreter._patch_lang, set()
    lasting = types.SimpleNamespace(restore=lambda: None)

    def patch_once(function):
        if function.__module__ not in modules:
            modules.add(function.__module__)
            patch(function)
        return lasting

    interpreter._patch_lang = patch_once


def remember_numpy_types():
    """The interpreter builds its table of types again for each look-up."""
    look_up, known = interpreter._get_np_dtype, {}

    def look_up_once(dtype):
        if dtype.name not in known:
            known[dtype.name] = look_up(dtype)
        return known[dtype.name]

    interpreter._get_np_dtype = look_up_once
