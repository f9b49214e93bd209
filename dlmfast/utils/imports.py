"""Imports a user's own class or function by its name."""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any


def import_attribute(what: str, name: str) -> Any:
    """The object named "module.attribute", or None if the module lacks it. `what` names its role in an error."""
    module_name, _, attribute = name.rpartition(".")
    # The `dlmfast` script does not search the working folder, as `python` would.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:  # the user's module may raise anything, or parse a script's flags
        raise ValueError(f"{what} {name!r}: could not import {module_name}: {type(error).__name__}: {error}") from None
    return getattr(module, attribute, None)
