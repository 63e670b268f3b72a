"""Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10)
_ROWS = (1, 2, 4, 8, 16, 32, 64, 256, 1024, 4096)


class Metrics:
    """The server's Prometheus metrics."""

    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "veilmul_requests", "Requests, by outcome", ["method", "code"], registry=registry
        )
        self.received_bytes = Counter(
            "veilmul_received_bytes", "Bytes of uploads and inputs", registry=registry
        )
        self.sent_bytes = Counter("veilmul_sent_bytes", "Bytes of replies", registry=registry)
        self.streams = Gauge("veilmul_streams", "Open streams", registry=registry)
        self.queue_depth = Gauge(
            "veilmul_queue_depth", "Products waiting for the device", registry=registry
        )
        self.queue_seconds = Histogram(
            "veilmul_queue_seconds", "Time spent waiting", buckets=_SECONDS, registry=registry
        )
        self.compute_seconds = Histogram(
            "veilmul_compute_seconds", "Device time a batch", buckets=_SECONDS, registry=registry
        )
        self.batch_rows = Histogram(
            "veilmul_batch_rows", "Rows a batch", buckets=_ROWS, registry=registry
        )
        self.stored_bytes = Gauge(
            "veilmul_stored_bytes", "Matrices' bytes in each tier", ["tier"], registry=registry
        )
        self.budget_bytes = Gauge(
            "veilmul_budget_bytes", "Each tier's budget", ["tier"], registry=registry
        )
        self.tenants_current = Gauge(
            "veilmul_tenants_current", "0 while the tenants file is unusable", registry=registry
        )
        self.device_bytes = Gauge(
            "veilmul_device_memory_bytes", "The device's whole memory", registry=registry
        )
