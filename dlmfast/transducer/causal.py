"""A transformers causal LM's next-token logits, in batches, with one KV cache for a whole tree of contexts."""

from __future__ import annotations

import bisect
import inspect
import warnings
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from ..models.info import ModelInfo, unwrap

# Bounds the keys and values that are gathered for one forward pass.
_TOKENS_PER_PASS = 1 << 14
# Slots for contexts that no pass needs now. A search often returns to one.
_SPARE_SLOTS = 1024
# The cached pass is compared with a whole one at the start, and again whenever a context is this long, or twice as long
# as at the last such check.
_FIRST_CHECK = 64
_DIFFERS = "the model's pass with a KV cache differs from a whole pass"


class TreeCache:
    """Keeps each token's keys and values in one slot, which all contexts that begin alike share."""

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []  # the keys and the values of each layer in turn: [slots, heads, size]
        self._slots: dict[tuple[int, int], int] = {}  # by the previous token's slot, or -1, and the token
        self._last_used = np.zeros(0, int)
        self._free: list[int] = []
        self._clock = 0

    def find(self, ids: list[int]) -> list[int]:
        """The slots of the longest beginning of `ids` that is cached."""
        slots, slot = [], -1
        for token in ids:
            if (slot := self._slots.get((slot, token), -1)) < 0:
                break
            slots.append(slot)
        return slots

    def reserve(self, in_use: list[list[int]], count: int) -> None:
        """Makes room for `count` more tokens, and keeps the slots `in_use`."""
        self._clock += 1
        for slots in in_use:
            self._last_used[slots] = self._clock
        if len(self._free) >= count:
            return
        # A token is used whenever a later one of its context is, so no slot outlives the one before it.
        recent = np.sort(self._last_used[self._last_used < self._clock])[-_SPARE_SLOTS // 2 :]
        oldest_kept = recent[0] + 1 if len(recent) else 0
        self._slots = {key: slot for key, slot in self._slots.items() if self._last_used[slot] >= oldest_kept}
        size = max(len(self._last_used), len(self._slots) + count + _SPARE_SLOTS // 2)
        self._last_used = np.pad(self._last_used, (0, size - len(self._last_used)))
        self._free = sorted(set(range(size)) - set(self._slots.values()))

    def gather(self, slots: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each layer's keys and values for the slots [rows, length], as [rows, heads, length, size]."""
        gathered = [tensor[slots.to(tensor.device)].transpose(1, 2) for tensor in self.tensors]
        return list(zip(gathered[::2], gathered[1::2], strict=True))

    def store(self, pasts: list[list[int]], fresh: list[list[int]], computed: list[torch.Tensor]) -> None:
        """`computed` holds each of `tensors` for the fresh tokens of all rows, end to end."""
        added: dict[tuple[int, int], int] = {}
        places = []
        for row, (past, tokens) in enumerate(zip(pasts, fresh, strict=True)):
            slot = past[-1] if past else -1
            for offset, token in enumerate(tokens):
                key = slot, token
                if key not in self._slots and key not in added:
                    added[key] = self._free.pop()
                    places.append(row * len(tokens) + offset)
                slot = added[key] if key in added else self._slots[key]
                self._last_used[slot] = self._clock
        self.tensors = self.tensors or [values[:0] for values in computed]
        for index, values in enumerate(computed):
            if missing := len(self._last_used) - len(self.tensors[index]):
                self.tensors[index] = torch.cat([self.tensors[index], values.new_zeros(missing, *values.shape[1:])])
            self.tensors[index][list(added.values())] = values[places]
        # Last, so that an interrupt cannot leave a slot that was never written.
        self._slots.update(added)


class CausalModel:
    def __init__(self, model: Any, info: ModelInfo, start_id: int) -> None:
        self.model, self.info, self.start_id = model, info, start_id
        inner = unwrap(model)
        inner = inner.get_base_model() if hasattr(inner, "get_base_model") else inner  # inside a PEFT model
        self.random = any(isinstance(each, torch.nn.Dropout) and each.training and each.p for each in inner.modules())
        if self.random:
            warnings.warn("the model's dropout is on, so its probabilities are random; call model.eval()", stacklevel=4)
        self.parameters = inspect.signature(inner.forward).parameters
        self.cache_name = "cache" if "cache" in self.parameters else "past_key_values"  # renamed in transformers 5
        # In transformers 4, older models such as GPT-2 take their cache as tuples.
        self.takes_tuples = not getattr(inner, "_supports_cache_class", True)
        # Past its original length, LongRoPE turns every position by other angles, so those contexts share no keys
        # with shorter ones, and no pass.
        self.switches = sorted(_original_lengths(inner.config.to_dict()))
        self.caches = [TreeCache() for _ in range(len(self.switches) + 1)] if self._caches_by_token() else []
        self._next_check = _FIRST_CHECK
        if not self.caches:
            warnings.warn("the model has no plain KV cache, so every context is computed whole", stacklevel=4)
        elif not self._cache_works():
            self.caches = []
            warnings.warn(f"{_DIFFERS}, so every context is computed whole", stacklevel=4)

    # A cache made under a caller's inference mode could not be written to after it.
    @torch.inference_mode(False)
    @torch.no_grad()
    def __call__(self, contexts: list[list[int]]) -> torch.Tensor:
        rows = [[self.start_id, *context] for context in contexts]
        longest = max(map(len, rows))
        if self.info.max_length is not None and longest > self.info.max_length:
            raise ValueError(f"the text needs {longest} positions, but the model has only {self.info.max_length}")
        size = max(1, _TOKENS_PER_PASS // longest)
        batches = [rows[first : first + size] for first in range(0, len(rows), size)]
        logits = torch.cat([self._logits(batch, self.caches) for batch in batches])
        if self.caches and longest >= self._next_check:
            self._next_check, last = 2 * longest, list(map(len, rows)).index(longest)
            if not self._agrees(logits[last : last + 1], [rows[last]], self.caches):
                self.caches = []
                warnings.warn(
                    f"{_DIFFERS} at {longest} tokens. Every context is computed whole from here on, but results for "
                    "shorter texts may be off",
                    stacklevel=2,
                )
                return self(contexts)
        return logits

    @torch.no_grad()
    def _cache_works(self) -> bool:
        """Tries rows of unequal length. A model may number positions its own way, count padding, or see ahead."""
        vocab = self.info.vocab or self.start_id + 1
        tokens = [self.start_id, *((vocab // 2 + offset) % vocab for offset in range(5))][: self.info.max_length]
        rows, caches = [tokens, tokens[:2]], [TreeCache() for _ in self.caches]
        self._logits([row[:-1] for row in rows], caches)
        return self._agrees(self._logits(rows, caches), rows, caches)

    def _agrees(self, logits: torch.Tensor, rows: list[list[int]], caches: list[TreeCache]) -> bool:
        """Whether whole passes over `rows` give these logits, but for rounding."""
        whole = self._logits(rows, []).float()
        rounding = max(torch.finfo(tensor.dtype).eps for cache in caches for tensor in cache.tensors)
        tolerance = 1e-3 + 16 * rounding * float(whole.nan_to_num(0, 0, 0).abs().max())
        return self.random or torch.allclose(logits.float(), whole, 0, tolerance, equal_nan=True)

    @torch.no_grad()
    def _caches_by_token(self) -> bool:
        """The state of a recurrent or convolutional layer does not split into tokens. One pass shows what it keeps."""
        output = self.model(input_ids=torch.tensor([[self.start_id]], device=self.info.device), use_cache=True)
        past: Any = getattr(output, self.cache_name, None)
        kinds = {type(layer).__name__ for layer in getattr(past, "layers", ())}
        if type(past) not in (tuple, DynamicCache) or not kinds <= {"DynamicLayer", "DynamicSlidingWindowLayer"}:
            return False
        return all(each is not None and each.ndim == 4 and each.shape[2] == 1 for layer in past for each in layer[:2])

    def _logits(self, rows: list[list[int]], caches: list[TreeCache]) -> torch.Tensor:
        """Without `caches`, each row is computed whole."""
        ranges = [bisect.bisect_left(self.switches, len(row)) for row in rows]
        pasts: list[list[int]] = [[] for _ in rows]
        for which in set(ranges) if caches else ():
            members = [index for index, each in enumerate(ranges) if each == which]
            for index in members:
                pasts[index] = caches[which].find(rows[index][:-1])
            fresh = sum(len(rows[index]) - len(pasts[index]) for index in members)
            caches[which].reserve([pasts[index] for index in members], fresh)
        # Rows share a pass if they have equally many fresh tokens, which is one unless the cache has lost some.
        # A model that takes no positions might count the padding, so its rows must also be equally long.
        groups = defaultdict(list)
        for index, (row, past, which) in enumerate(zip(rows, pasts, ranges, strict=True)):
            groups[which, len(row) - len(past), 0 if "position_ids" in self.parameters else len(row)].append(index)
        logits: dict[int, torch.Tensor] = {}
        for (which, count, _), members in groups.items():
            known, tokens = [pasts[index] for index in members], [rows[index][-count:] for index in members]
            logits.update(zip(members, self._forward(known, tokens, caches[which] if caches else None), strict=True))
        return torch.stack([logits[index] for index in range(len(rows))])

    def _forward(self, pasts: list[list[int]], fresh: list[list[int]], cache: TreeCache | None) -> torch.Tensor:
        ids = torch.tensor(fresh, device=self.info.device)
        options: dict[str, Any] = {
            name: 1 for name in ("logits_to_keep", "num_logits_to_keep") if name in self.parameters
        }
        if cache is None:
            return self.model(input_ids=ids, use_cache=False, **options).logits[:, -1]

        # Padded on the left, as `generate` pads, so that a sliding window covers the right tokens.
        longest, count = max(map(len, pasts)), ids.shape[1]
        slots = ids.new_tensor([[-1] * (longest - len(past)) + past for past in pasts])
        mask = torch.cat([slots >= 0, torch.ones_like(ids, dtype=torch.bool)], 1).long()
        if "position_ids" in self.parameters:
            options["position_ids"] = mask.cumsum(1)[:, -count:] - 1
        layers = cache.gather(slots) if longest else []
        if self.takes_tuples:
            past = tuple(layers) or None
        else:
            past = DynamicCache()
            for index in range(len(layers)):
                past.update(*layers.pop(0), index)  # popped, since `update` may copy
        output = self.model(input_ids=ids, attention_mask=mask, use_cache=True, **{self.cache_name: past}, **options)
        tensors = [tensor for layer in getattr(output, self.cache_name) for tensor in layer[:2]]
        cache.store(pasts, fresh, [tensor[:, :, -count:].transpose(1, 2).flatten(0, 1) for tensor in tensors])
        return output.logits[:, -1]


def _original_lengths(settings: dict[Any, Any]) -> set[int]:
    """Every `original_max_position_embeddings` of a config. It stands at the top, or among the rotary settings."""
    nested = (_original_lengths(value) for value in settings.values() if isinstance(value, dict))
    length = settings.get("original_max_position_embeddings")
    return ({length} if isinstance(length, int) else set()).union(*nested)
