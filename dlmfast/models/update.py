"""Writes a trainer's weights into a model's, by their official names."""

from __future__ import annotations

import difflib
import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from .adapter import Adapter, factors
from .experts import Writer
from .families import FAMILIES
from .layouts import LazyTensor, is_unused, unstack_experts
from .trained import Trained, read_owner, read_trained


def update_weights(model: Any, source: Any, peft_config: Any, merged: Any) -> None:
    """`model` is a Transformer. Every name, shape and value is checked before the first write."""
    # Tensors that were made in inference mode can be changed in that mode only.
    with torch.inference_mode(model.final_norm.is_inference()), torch.no_grad():
        update = _Update(model, read_trained(source, peft_config, merged))
        for name, write in _writers(model):
            if name in update.names:
                write(update.tensor(name))
    update.record()


class _Update:
    """The `names` of the weights that change, and their new values. An adapter is always added to base weights."""

    def __init__(self, model: Any, trained: Trained) -> None:
        self.arch, self.origin, self.device, self.dtype = model.arch, model.origin, model.device, model.dtype
        self.head, self.embedding = (f"{self.arch.name(role)}.weight" for role in ("head", "embedding"))
        self.shapes = self.arch.shapes()
        self.shapes.setdefault(self.head, self.shapes[self.embedding])
        self.given = self._checked(trained.tensors.whole)
        self.adapter: Adapter | None = None
        self.base_is_tied = self.arch.tied_head or self.origin.tied_head
        parts, has_copies = trained.tensors.parts, (trained.config or {}).get("modules_to_save")
        if self.base_is_tied and self.arch.name("head") in parts and self.embedding in self.given and not has_copies:
            self.given.setdefault(self.head, self.given[self.embedding])  # named_parameters() has a tied tensor once
        self.names = set(self.given)
        with_base = {module: each for module, each in parts.items() if f"{module}.weight" in self.given}
        # Then the whole tensors are the adapter's too, as those of modules_to_save are.
        self.is_adapter_alone = len(with_base) < len(parts)
        if parts:
            self.names |= self.origin.adapted  # what only the adapter before changed, changes back
        if with_base and (self._is_merged(with_base) if trained.merged is None else trained.merged):
            parts = {module: each for module, each in parts.items() if module not in with_base}
        if parts:
            self._add_adapter(trained, parts)
        if self.arch.tied_head and self.head in self.names:
            self._tie_head(from_peft=bool(trained.tensors.parts))
        # An adapted weight is merged once to be checked and once to be written, since keeping all would take memory.
        adapted: set[str] = self.adapter.merges_into() if self.adapter else set()
        for name in sorted(adapted | (self.names - self.given.keys())):
            _check_values(name, self.tensor(name), self.dtype)

    def tensor(self, name: str) -> torch.Tensor:
        base = self.given[name].read() if name in self.given else self._base(name)
        return self.adapter.merged(name, base) if self.adapter else base

    def record(self) -> None:
        self.origin.adapted -= self.names | ({self.head} if self.arch.tied_head else set())
        self.origin.adapted |= self.adapter.merges_into() if self.adapter else set()
        (self.origin.adapted if self.is_adapter_alone else self.origin.replaced).update(self.given)

    def _checked(self, tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
        unstack_experts(self.arch, tensors)
        tensors = {name: tensor for name, tensor in tensors.items() if not is_unused(name, tensor, self.shapes)}
        for name, tensor in tensors.items():
            if name not in self.shapes:
                (nearest,) = difflib.get_close_matches(name, self.shapes, n=1) or [self.embedding]
                raise ValueError(f"the model has no weight {name!r}; use the checkpoint's names, such as {nearest!r}")
            if tensor.shape != self.shapes[name]:
                raise ValueError(f"{name} must have shape {list(self.shapes[name])}, not {list(tensor.shape)}")
            _check_values(name, tensor.read(), self.dtype)
        return tensors

    def _add_adapter(self, trained: Trained, parts: dict[str, dict[str, LazyTensor]]) -> None:
        if trained.config is None and (owner := read_owner(trained.tensors)):
            trained.config, trained.scales = owner.config, owner.scales
        if trained.config is None:
            raise ValueError(
                "the tensors hold a LoRA adapter that is not merged, and only its config has its scale (lora_alpha, "
                "use_rslora); pass the PEFT model itself, or add peft_config=model.peft_config"
            )
        tensors = trained.tensors._replace(whole=self.given, parts=parts)
        self.adapter = Adapter("the adapter", trained.config, tensors, trained.scales, not self.is_adapter_alone)
        modules = self.arch.name("embedding"), self.arch.name("head")
        if self.base_is_tied and any(map(self.adapter.touches, modules)):
            self.names |= {self.embedding, self.head}
            if head := self.adapter.tie_head(*modules):
                self.given[self.head] = head
        # A tied model's class may have no head, which the config's target_modules would then seem to name.
        self.adapter.check(self.shapes if modules[1] in parts else self.arch.shapes(), modules[0])
        self.names |= self.adapter.merges_into()

    def _tie_head(self, from_peft: bool) -> None:
        self.names.remove(self.head)
        if self.embedding not in self.names:
            self.names.add(self.embedding)
            self.given[self.embedding] = self.given[self.head]
            return
        head = self.tensor(self.head)
        _check_values(self.head, head, self.dtype)
        embedding = self.tensor(self.embedding).to(head)
        # A LoRA that is tied too is multiplied out twice, and may round differently.
        if torch.allclose(embedding, head, atol=1e-6) if self.adapter else torch.equal(embedding, head):
            return
        if FAMILIES[self.arch.family].always_tied and not from_peft:  # as `load` reads such a checkpoint
            warnings.warn(f"{self.head} is not used, since the config ties it to the embedding", stacklevel=5)
        else:
            raise ValueError(
                f"{self.head} differs from {self.embedding}, but this model's head is tied to its embedding; "
                "save the trainer's model or adapter once and load that, which gives the head a place of its own"
            )

    @functools.cached_property
    def _checkpoint(self) -> Mapping[str, LazyTensor]:
        return self.origin.checkpoint()

    def _stored(self, name: str) -> torch.Tensor:
        stored = self._checkpoint[self.embedding if name == self.head and self.origin.tied_head else name]
        if stored.shape != self.shapes[name]:
            raise ValueError(f"its checkpoint has the shape {list(stored.shape)} there")
        return stored.read().to(self.device)

    def _base(self, name: str) -> torch.Tensor:
        try:
            if name in self.origin.replaced:
                raise ValueError("an earlier update replaced the checkpoint's")
            return self._stored(name)
        except ValueError as error:
            raise ValueError(
                f"the adapter needs the base weight {name}, but {error}; pass the PEFT model, or its whole state_dict()"
            ) from None

    def _is_merged(self, parts: dict[str, dict[str, LazyTensor]]) -> bool:
        """`merge_adapter()` changes no name, so one base weight is compared with the checkpoint's."""
        for module in sorted(parts, key=lambda module: torch.Size(self.shapes[f"{module}.weight"]).numel()):
            pair = factors({key: tensor.read() for key, tensor in parts[module].items()})
            if pair is None or not (pair[0].any() and pair[1].any()):
                continue
            try:
                return _holds_product(self.given[f"{module}.weight"].read(), self._stored(f"{module}.weight"), *pair)
            except ValueError as error:
                raise ValueError(
                    f"the tensors do not tell whether their adapter is merged into {module}, since {error}; "
                    "pass the PEFT model itself, or say it with merged=True, or with merged=False and peft_config"
                ) from None
        # A new LoRA adds nothing. DoRA's norms and trainable tokens come out the same if they are applied again.
        return all(len(each) == 2 and factors({key: each[key].read() for key in each}) for each in parts.values())


def _holds_product(weight: torch.Tensor, stored: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> bool:
    """False if `weight` is `stored`, and True if it is that plus a multiple of `left @ right`, but for rounding."""
    if (left.ndim, right.ndim) != (2, 2) or (*left.shape, weight.shape[-1]) != (len(weight), *right.shape):
        raise ValueError("the LoRA's shapes do not fit it")
    change = weight.float() - stored.to(weight).float()
    size, distance = weight.float().norm(), change.norm()
    if distance <= 1e-6 * size:  # what merging and unmerging leave in fp32
        return False
    direction = torch.zeros_like(change).addmm_(left.to(change), right.to(change))
    direction /= direction.norm()
    along = (change * direction).sum()
    rounding = torch.finfo(weight.dtype).eps * size + 0.01 * distance
    if along >= distance / 2 and (change - along * direction).norm() <= rounding:
        return True
    raise ValueError("its base weight is neither the checkpoint's, nor that plus the LoRA")


def _check_values(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> None:
    extremes = torch.stack(torch.aminmax(tensor))  # both are NaN if any value is
    if not extremes.isfinite().all():
        raise ValueError(f"{name} would hold {'NaN' if extremes.isnan().any() else 'infinity'}")
    if not extremes.to(dtype).isfinite().all():
        raise ValueError(f"{name} would hold {extremes.abs().max():g}, which is too large for {dtype}")


def _writers(model: Any) -> Iterator[tuple[str, Writer]]:
    """Each official tensor's name, with the function that puts such a tensor in its place."""
    arch, shapes = model.arch, model.arch.shapes()

    def joined(linear: Any, sources: Sequence[str]) -> Iterator[tuple[str, Writer]]:
        start = 0
        for source in sources:
            rows = shapes[f"{source}.weight"][0]
            yield f"{source}.weight", functools.partial(linear.write_rows, start)
            if linear.bias is not None:
                yield f"{source}.bias", linear.bias[start : start + rows].copy_
            start += rows

    yield f"{arch.name('embedding')}.weight", model.embedding.weight.copy_
    yield f"{arch.name('final_norm')}.weight", model.final_norm.copy_
    if model.head is not None:
        yield from joined(model.head, [arch.name("embedding" if arch.tied_head else "head")])
    for index, layer in enumerate(model.layers):
        norms = {"attention_norm": layer.attention_norm, "mlp_norm": layer.mlp_norm}
        if layer.qk_norms is not None:
            norms |= {"query_norm": layer.qk_norms[0], "key_norm": layer.qk_norms[1]}
        for role, norm in norms.items():
            yield f"{arch.name(role, index)}.weight", norm.copy_
        for attribute, sources in layer.sources.items():
            yield from joined(getattr(layer, attribute), sources)
        if layer.experts is not None:
            yield from layer.experts.writers(arch, index)
