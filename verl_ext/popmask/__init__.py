"""Exact training on edited contexts, in one row an episode.

Importing this package registers `attn_implementation="pop_mask"` with transformers.
"""

from verl_ext.popmask.attention import ATTENTION
from verl_ext.popmask.guards import guard
from verl_ext.popmask.packing import Row, pack

__all__ = ["ATTENTION", "Row", "guard", "pack"]
