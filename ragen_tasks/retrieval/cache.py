"""Until the client imports it from its own module."""

from ragen_tasks.retrieval.base import QueryCache as QueryCache
