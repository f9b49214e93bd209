"""The one decode loop, and what is passed to it. docs/architecture.md has the map."""
