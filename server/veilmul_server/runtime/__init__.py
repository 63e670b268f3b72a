"""The server as a process: its logs, its metrics and its heaps."""
