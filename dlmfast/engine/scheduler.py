"""Decides which requests take part in the next forward pass."""

from __future__ import annotations

import heapq

from .request import Request


class Scheduler:
    """Up to `batch_size` requests run, each until it finishes. The others start by priority, then by arrival."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self.running: list[Request] = []
        self.waiting: list[tuple[float, int, Request]] = []  # a heap

    def add(self, request: Request, priority: float) -> None:
        heapq.heappush(self.waiting, (priority, request.id, request))

    def schedule(self) -> list[Request]:
        while self.waiting and len(self.running) < self.batch_size:
            self.running.append(heapq.heappop(self.waiting)[-1])
        return list(self.running)

    def remove(self, request: Request) -> None:
        if request in self.running:
            self.running.remove(request)
            return
        others = [entry for entry in self.waiting if entry[-1] is not request]
        if len(others) == len(self.waiting):
            raise ValueError(f"request {request.id} belongs to another engine")
        self.waiting = others
        heapq.heapify(others)

    def clear(self) -> list[Request]:
        requests = self.running + [entry[-1] for entry in self.waiting]
        self.running, self.waiting = [], []
        return requests
