"""What /metrics reports. The names follow vLLM's."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ..engine.engine import Engine

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(name, meaning, namespace="dlmfast", registry=self.registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, namespace="dlmfast", registry=self.registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(name, meaning, namespace="dlmfast", registry=self.registry, buckets=SECONDS)

        gauge("num_requests_running", "Answers in the batch").set_function(lambda: engine.num_running)
        gauge("num_requests_waiting", "Answers that wait for a place, or for room in the KV cache").set_function(
            lambda: engine.num_waiting
        )
        pool = engine.kv_pool
        capacity = 0 if pool is None else pool.limit
        gauge("kv_cache_tokens", "Tokens that the KV cache can hold").set(capacity)
        usage = gauge("kv_cache_usage_perc", "The part of the KV cache that running answers hold, from 0 to 1")
        usage.set_function(lambda: 0 if pool is None else pool.in_use / capacity)
        kept = gauge("prefix_cache_tokens", "Tokens of known prefixes that no running answer holds")
        kept.set_function(lambda: 0 if pool is None else pool.tree.unused_slots)
        self.responses = counter("http_responses", "Responses of the completion endpoints", "status")
        self.answers = counter("answers", "Answers that have ended", "finish_reason")
        self.forwards = counter("forward_passes", "Forward passes")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of finished answers")
        self.cached_tokens = counter("prompt_tokens_cached", "Those of them that were read from the KV cache")
        self.generation_tokens = counter("generation_tokens", "Tokens of finished answers")
        self.first_text = histogram("time_to_first_token_seconds", "From a streamed request to its first text")
        self.queue_time = histogram("request_queue_time_seconds", "How long each finished answer waited to start")
        self.latency = histogram("e2e_request_latency_seconds", "From a request to its last answer")
