"""The cache of built automata."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from ..utils.limits import MAX_CONSTRAINT_CACHE


class Cache:
    """Forgets the least recently used values when their `nbytes` pass a budget. Threads may share it."""

    # Charged for each entry beside its arrays, so that the number of entries is bounded too.
    OVERHEAD = 1 << 20

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.entries: OrderedDict[Hashable, Any] = OrderedDict()
        self.lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        with self.lock:
            if key in self.entries:
                self.entries.move_to_end(key)
            return self.entries.get(key)

    def put(self, key: Hashable, value: Any) -> None:
        with self.lock:
            self.entries[key] = value
            while sum(each.nbytes + self.OVERHEAD for each in self.entries.values()) > self.budget:
                self.entries.popitem(last=False)


CACHE = Cache(MAX_CONSTRAINT_CACHE)
