"""The proxy that a job's downloads go through. Without one, the environment's settings apply."""

from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Proxy:
    url: str = field(repr=False)
    """May hold a password, so it is never logged or stored."""
    excluded: tuple[str, ...] = ()
    """URL prefixes that bypass the proxy."""

    def get_proxies(self, url: str) -> dict[str, str] | None:
        if url.startswith(self.excluded):
            return None
        return {"http": self.url, "https": self.url}


JOB_PROXY: ContextVar[Proxy | None] = ContextVar("proxy", default=None)
"""An `HttpClient` keeps the proxy of the job that creates it."""
