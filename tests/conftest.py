import gc
import importlib.util
import os

import hypothesis
import pytest
import torch


def patch_the_language_once_a_launch():
    """The interpreter redirects all of `triton.language` again at each call of a helper, which is half its time."""
    from triton.runtime import interpreter

    patch, launch, modules = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in modules:
            return None
        modules.add(function.__module__)
        return patch(function)

    def launch_afresh(*arguments, **keywords):
        modules.clear()
        return launch(*arguments, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


# Triton reads this on import. With a GPU the same tests run the compiled kernels instead.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    if importlib.util.find_spec("triton"):
        patch_the_language_once_a_launch()

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
hypothesis.settings.load_profile("seeded")


# The longest tests start first, so that no worker is left to finish them alone.
LONGEST = ("test_packaging.py", "test_triton_compile.py")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make many lasting objects, which the garbage collector would walk again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in LONGEST)
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
