"""The Prometheus metrics. Label values are route and model names of the server, never text from a request."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from cgan_serve.http.admission import AdmissionController

_LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self, admission: AdmissionController) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "cgan_requests",
            "Requests answered; status 499 means that the client disconnected.",
            ["route", "status"],
            registry=registry,
        )
        self.request_seconds = Histogram(
            "cgan_request_seconds",
            "Time to answer with status 200.",
            ["route"],
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )
        self.images = Counter("cgan_images", "Images generated.", ["model"], registry=registry)
        self.batches = Counter("cgan_batches", "Runs of a model.", ["model"], registry=registry)
        self.model_info = Gauge("cgan_model_info", "The models being served.", ["model", "sha256"], registry=registry)
        self.reloads = Counter("cgan_model_reloads", "Replaced model files.", ["model", "result"], registry=registry)
        self.stale = Gauge("cgan_model_stale", "1 while the file on disk is rejected.", ["model"], registry=registry)
        queued_requests = Gauge("cgan_queue_requests", "Sampling requests in progress.", registry=registry)
        queued_requests.set_function(lambda: admission.request_count)
        reserved_bytes = Gauge("cgan_queue_bytes", "Memory reserved for requests in progress.", registry=registry)
        reserved_bytes.set_function(lambda: admission.reserved_bytes)
