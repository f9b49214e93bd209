# The bindings in csrc/ check their own arguments, and ops/cpu.py gives each its typed form.
from typing import Any

def __getattr__(name: str) -> Any: ...
