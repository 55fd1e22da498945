"""The server's limits. They are in this package so that `cgan --help` can show the defaults without loading numpy."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Limits:
    images: int = 10_000
    queue: int = 512
    memory_mib: int = 1024
    client_seconds: int = 65
    """Longer than the minute for which load balancers commonly reuse an idle connection."""
    shutdown_seconds: int = 25
    """Shorter than the 30 s that Kubernetes allows by default."""

    @property
    def memory_bytes(self) -> int:
        return self.memory_mib * 2**20

    @property
    def response_bytes(self) -> int:
        return self.memory_bytes // 4

    @property
    def body_bytes(self) -> int:
        return self.memory_bytes // 32
