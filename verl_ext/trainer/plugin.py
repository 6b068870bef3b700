"""Registers our parts with verl. Every Ray worker of a `+ext=` run imports this, through VERL_USE_EXTERNAL_MODULES."""

import os

if os.environ.get("VERL_PLATFORM") == "cpu":
    import verl_ext.trainer.cpu.platform  # verl asks for the platform as its other modules are imported

import verl_ext.trainer.agent_loop
import verl_ext.trainer.cpu.rollout
import verl_ext.trainer.engine
import verl_ext.trainer.trainer  # noqa: F401
