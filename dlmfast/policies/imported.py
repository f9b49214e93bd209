"""Names a user's own policy in text, as "module.Class:key=value", for the command line and for sweep files.

`decode` itself never imports by name, so a policy string from a stranger cannot run code there.
"""

from __future__ import annotations

import importlib
import inspect
import os
import sys

from . import resolve, split
from .base import Policy


def read_policy(text: str) -> str | Policy:
    """What to pass to `decode`: the text itself for a built-in policy, once it is checked, else the user's object."""
    name, parameters = split(text)
    module_name, _, class_name = name.rpartition(".")
    if not module_name.replace(".", "_").isidentifier():
        resolve(text)
        return text
    # The `dlmfast` script does not search the working folder, as `python` would.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        kind = getattr(importlib.import_module(module_name), class_name, None)
    except (ImportError, SyntaxError) as error:
        raise ValueError(f"policy {text!r}: could not import {module_name}: {error}") from None
    if not isinstance(kind, type) or not hasattr(kind, "select"):
        raise ValueError(f"policy {text!r}: {module_name} has no class {class_name} with a select method")
    try:
        inspect.signature(kind).bind(**parameters)
    except TypeError as error:
        raise ValueError(f"policy {text!r}: {error}") from None
    return kind(**parameters)
