"""Floating-point operations, from a model's config and from what its passes computed. A multiply-add is two."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..models.architecture import Mixture, read_architecture
from ..models.families import families_of

if TYPE_CHECKING:
    from ..engine.work import Work

_LLAMA = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "vocab_size")


@dataclass(frozen=True)
class Shape:
    """A transformer with grouped-query attention and gated MLPs, which may be a mixture of experts."""

    width: int
    layers: int
    heads: int
    mlp_width: int
    vocab: int
    kv_heads: int
    head_dim: int
    tied_head: bool
    mixture: Mixture | None = None
    joined_qkv: bool = False  # the last layer then computes the queries of all tokens, with their keys and values

    @property
    def parameters(self) -> int:
        """The matrices that a token meets: of experts, only its own. Norms and biases are under 0.01% of a 7B model."""
        layers = sum(self._keys_values + self._rest(layer) for layer in range(self.layers))
        return layers + self.width * self.vocab * (1 if self.tied_head else 2)

    def rule_of_thumb(self, work: Work) -> int:
        """2N for each token of each pass."""
        return 2 * self.parameters * work.tokens

    def by_layer(self, work: Work) -> int:
        """The matrix products, attention's two included. The last layer and the head run on fewer tokens."""
        early = self.layers - 1
        last_queries = self.width * self.heads * self.head_dim if self.joined_qkv else 0
        for_all = self._keys_values * self.layers + sum(map(self._rest, range(early))) + last_queries
        products = for_all * work.tokens + (self._rest(early) - last_queries) * work.last_tokens
        attention = 2 * self.heads * self.head_dim * (early * work.pairs + work.last_pairs)
        return 2 * (products + attention + self.width * self.vocab * work.head_tokens)

    @property
    def _keys_values(self) -> int:
        return 2 * self.width * self.kv_heads * self.head_dim

    def _rest(self, layer: int) -> int:
        """Queries, attention's output, and the MLP's three matrices, or the router and the chosen experts."""
        mlp, mixture = 3 * self.mlp_width, self.mixture
        if mixture and layer >= mixture.dense_layers:
            mlp = mixture.experts + 3 * mixture.expert_size * (mixture.experts_per_token + mixture.shared_experts)
        return self.width * (2 * self.heads * self.head_dim + mlp)


def read_shape(config: Mapping[str, Any]) -> Shape | None:
    """None for a model that is not built like Llama, such as BERT: the formula would be wrong for it."""
    if families_of(config.get("model_type")):
        try:
            a = read_architecture(config)
        except ValueError:  # an official object whose config we do not implement
            return None
        sizes = a.hidden_size, a.layers, a.heads, a.intermediate_size, a.vocab, a.kv_heads, a.head_dim
        return Shape(*sizes, a.tied_head, a.mixture, a.has("qkv"))
    if "layer_norm_eps" in config or not all(isinstance(config.get(name), int) for name in _LLAMA):
        return None
    if any(value for name, value in config.items() if name.endswith("_experts")):
        return None
    width, layers, heads, mlp_width, vocab = (config[name] for name in _LLAMA)
    kv_heads, head_dim = config.get("num_key_value_heads") or heads, config.get("head_dim") or width // heads
    return Shape(width, layers, heads, mlp_width, vocab, kv_heads, head_dim, bool(config.get("tie_word_embeddings")))
