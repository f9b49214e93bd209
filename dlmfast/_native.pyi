from collections.abc import Sequence

import numpy as np

def simd_targets() -> list[str]: ...
def score(
    logits: np.ndarray,
    source: np.ndarray,
    mask_id: int,
    banned: Sequence[int],
    uniform: np.ndarray | None,
    scales: np.ndarray | None,
    given: np.ndarray | None,
    token: np.ndarray,
    values: np.ndarray,
    target: str,
    threads: int,
) -> None: ...
def truncate(logits: np.ndarray, filters: np.ndarray, target: str, threads: int) -> None: ...
def kl(p: np.ndarray, q: np.ndarray, out: np.ndarray, target: str, threads: int) -> None: ...
def select(name: str, limit: float, sure: float, token: np.ndarray, values: np.ndarray, picked: np.ndarray) -> None: ...
def quantize(x: np.ndarray, out: np.ndarray, scales: np.ndarray | None, target: str, threads: int) -> None: ...
def add_norm(
    residual: np.ndarray,
    update: np.ndarray | None,
    weight: np.ndarray,
    eps: float,
    out: np.ndarray,
    scales: np.ndarray | None,
    target: str,
    threads: int,
) -> None: ...
def swiglu(packed: np.ndarray, out: np.ndarray, scales: np.ndarray | None, target: str, threads: int) -> None: ...
def rope(
    packed: np.ndarray,
    cos: np.ndarray,
    sin: np.ndarray,
    norms: np.ndarray | None,
    eps: float,
    queries: np.ndarray,
    cache: np.ndarray | None,
    slot_mapping: np.ndarray | None,
    target: str,
    threads: int,
) -> None: ...
def attention(
    queries: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    spans: np.ndarray,
    slot_table: np.ndarray,
    key_counts: np.ndarray,
    out: np.ndarray,
    target: str,
    threads: int,
) -> None: ...
def matmul(
    x: np.ndarray,
    x_scales: np.ndarray | None,
    weight: np.ndarray,
    weight_scales: np.ndarray | None,
    bias: np.ndarray | None,
    out: np.ndarray,
    target: str,
    threads: int,
) -> None: ...
def score_classes(
    logits: np.ndarray,
    rows: np.ndarray,
    members: np.ndarray,
    first_member: np.ndarray,
    dominant: int,
    extent: int,
    skipped: np.ndarray,
    scale: float,
    target: str,
    threads: int,
) -> np.ndarray: ...
def walk(graph: Sequence[np.ndarray], classes: np.ndarray) -> int: ...
def best_path(
    graph: Sequence[np.ndarray], start: int, finishing: np.ndarray, weights: np.ndarray
) -> np.ndarray | None: ...
def draw_path(
    graph: Sequence[np.ndarray], start: int, finishing: np.ndarray, weights: np.ndarray, uniform: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None: ...
def class_odds(
    graph: Sequence[np.ndarray], start: int, finishing: np.ndarray, weights: np.ndarray, path: np.ndarray
) -> np.ndarray: ...

class Dico:
    def __init__(self, **parameters: float | str) -> None: ...
    def advance(
        self, token: np.ndarray, values: np.ndarray, gen_length: int, unmasked: int, steps: int
    ) -> tuple[np.ndarray, int, str, list[tuple[int, int]]]: ...
