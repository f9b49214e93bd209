"""The kernel benchmarks, which an installed copy can run too. benchmarks/ adds whole decodes and the dashboard."""
