"""The kernels. interface.py lists and defines the operations, and backends.py chooses whose implementation runs."""
