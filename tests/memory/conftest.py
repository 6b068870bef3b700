from support.search import scratch_cache  # noqa: F401
