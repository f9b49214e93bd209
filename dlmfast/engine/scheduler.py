"""Decides which requests take part in the next forward pass."""

from __future__ import annotations

import heapq

from .request import Request


class Scheduler:
    """Up to `batch_size` requests run, each until it finishes. The others start by priority, then by arrival."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self.running: list[Request] = []
        self.waiting: set[Request] = set()
        # A heap. An aborted request's entry stays until it is reached, or until such entries are the majority.
        self._queue: list[tuple[float, int, Request]] = []

    def add(self, request: Request, priority: float) -> None:
        self.waiting.add(request)
        heapq.heappush(self._queue, (priority, request.id, request))

    def schedule(self) -> list[Request]:
        while self.waiting and len(self.running) < self.batch_size:
            request = heapq.heappop(self._queue)[-1]
            if request in self.waiting:
                self.waiting.remove(request)
                self.running.append(request)
        return list(self.running)

    def remove(self, request: Request) -> None:
        if request in self.waiting:
            self.waiting.remove(request)
            if len(self._queue) > 2 * len(self.waiting):
                self._queue = sorted(entry for entry in self._queue if entry[-1] in self.waiting)
        elif request in self.running:
            self.running.remove(request)
        else:
            raise ValueError(f"request {request.id} belongs to another engine")
