from collections.abc import Sequence

import numpy as np

def simd_targets() -> list[str]: ...
def score(
    logits: np.ndarray,
    source: np.ndarray,
    mask_id: int,
    banned: Sequence[int],
    uniform: np.ndarray | None,
    inverse_temperature: float,
    given: np.ndarray | None,
    token: np.ndarray,
    values: np.ndarray,
    target: str,
    threads: int,
) -> None: ...
def select(name: str, limit: float, sure: float, token: np.ndarray, values: np.ndarray, picked: np.ndarray) -> None: ...

class Dico:
    def __init__(self, **parameters: float | str) -> None: ...
    def advance(
        self, token: np.ndarray, values: np.ndarray, gen_length: int, unmasked: int, steps: int
    ) -> tuple[list[int], int, str, list[tuple[int, int]]]: ...
