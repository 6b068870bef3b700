"""Exact training on edited contexts, in one row an episode.

Importing this package registers `attn_implementation="pop_mask"` with transformers.
"""

from verl_ext.popmask.guards import guard  # imports `attention`, which registers itself
from verl_ext.popmask.packing import Forest, Row, pack, pack_forest

__all__ = ["Forest", "Row", "guard", "pack", "pack_forest"]
