"""The engine: requests, their scheduling, and the KV cache. docs/architecture.md has the map."""
