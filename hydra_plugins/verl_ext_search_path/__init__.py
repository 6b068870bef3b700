"""Lets `+ext=` resolve in verl's command line. Hydra imports this for every application, so it stays light."""

from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin

from verl_ext.config import resolvers


class VerlExtSearchPath(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append(provider="ragen-agent-eval", path="pkg://verl_ext.config")
        resolvers.register_resolvers()
