"""All that the results of earlier releases need.

The first two releases both call themselves 0.1.0 and write format 1, so a record is known by its fields and never by
its version. The first knew a model only by `sampled_digest`, which it stored as `model_digest`, and a policy only by
its name. An option that a release did not have needs nothing here, since `config.filled` gives it its default.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

# The keys of a config that the first release did not store: those whose value its runs had, and those that are unknown.
_KNOWN = {"quantize": None, "adapter_digest": None, "constraint": None, "grader": None, "grader_digest": None}
_UNKNOWN = ("model_digest", "tokenizer_digest", "policy_digest", "family")
# The first release named a sweep's folders after the dtype as it was written.
FOLDER_DTYPES = ("fp32", "bf16", "fp16")
# Where modules were in the second release. The digest of a user's code holds the names of our classes that it uses.
_MOVED = {
    "dlmfast.sampling.api": "dlmfast.backends.ops",
    "dlmfast.sampling.policies": "dlmfast.policies",
    "dlmfast.sampling.scores": "dlmfast.scoring.scores",
}


def upgrade(record: dict[str, Any], schema: str) -> None:
    """Gives a record of this schema the fields that its release did not store. None stands for unknown."""

    def add(table: dict[str, Any], fields: Mapping[str, Any]) -> None:
        table.update({name: value for name, value in fields.items() if name not in table})

    if schema == "Sample":
        record["metadata"]["config"].setdefault("grader_version", 1)
        if "cut_off" not in (results := record["metadata"]["results"]):
            # An answer that fills its whole budget had no end token.
            lengths = [trace["num_tokens"] for trace in record["all_traces"]]
            results["cut_off"] = sum(length * results["traces"] == results["budget"] for length in lengths)
    if schema in ("RunFile", "Summary"):
        if "sampled_digest" not in (config := record["config"]):
            config["sampled_digest"] = config.pop("model_digest")
        add(config, _KNOWN | dict.fromkeys(_UNKNOWN))
        add(config, {"stop_at_eos": config["protocol"] != "paper", "grader_version": 1})
    if schema == "Summary":
        add(record, {"cut_off": None, "batch_sizes": None})
        add(record["model"], {"adapter": None})


def lacks_digests(config: Mapping[str, Any]) -> bool:
    """Whether an upgraded config is the first release's."""
    return config["model_digest"] is None


def incomparable(config: Mapping[str, Any]) -> Sequence[str]:
    """The keys of an upgraded config that cannot tell whether a new run is the same."""
    return _UNKNOWN if lacks_digests(config) else ("sampled_digest",)


def model_contents(configs: Sequence[Mapping[str, Any]]) -> list[str]:
    """For each upgraded config, the digests of its model.

    A run of the first release takes those of the newer runs, if its sampled digest fits exactly one of their models.
    """
    keys = ("model_digest", "tokenizer_digest", "adapter_digest")
    pairs = [(config["sampled_digest"], " ".join(filter(None, map(config.get, keys)))) for config in configs]
    fitting: dict[str, set[str]] = {sampled: set() for sampled, _ in pairs}
    for sampled, content in pairs:
        fitting[sampled] |= {content} - {""}
    return [content or (min(fitting[sampled]) if len(fitting[sampled]) == 1 else sampled) for sampled, content in pairs]


def released_name(name: str) -> str:
    """The dotted name of a class, a function or a module, as it stands in stored digests."""
    for new, old in _MOVED.items():
        if f"{name}.".startswith(f"{new}."):
            return old + name.removeprefix(new)
    return name
