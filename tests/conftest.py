import gc
import importlib.util
import os

import hypothesis
import pytest
import torch

# Triton reads this on import. With a GPU the same tests run the compiled kernels instead.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    if importlib.util.find_spec("triton"):
        import interpreter

        interpreter.speed_up()

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
hypothesis.settings.load_profile("seeded")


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
    # The longest test starts first, so that no worker is left to finish it alone.
    items.sort(key=lambda item: "rehearsed" not in item.name)
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
