"""The names of `ragen_tasks.retrieval`, under the path that release 0.1.0 gave them."""

from ragen_tasks.retrieval import *  # noqa: F403
from ragen_tasks.retrieval import __all__ as __all__
