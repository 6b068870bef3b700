"""Lets `+ext=` resolve in verl's command line. Hydra imports this for every application, so it stays light."""

from pathlib import Path

from hydra._internal.core_plugins.importlib_resources_config_source import ImportlibResourcesConfigSource
from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.config_source import ConfigResult
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf

from verl_ext.config import resolvers

_PROVIDER = "ragen-agent-eval"


class VerlExtSearchPath(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if any(_holds_a_saved_run(Path(entry.path.removeprefix("file://"))) for entry in search_path.get_path()):
            search_path.prepend(_PROVIDER, f"file://{Path(resolvers.__file__).with_name('saved')}")
        search_path.append(_PROVIDER, f"{RecipeSource.scheme()}://verl_ext.config")
        resolvers.register_resolvers()


class RecipeSource(ImportlibResourcesConfigSource):
    """Hydra's own source for packages, which has no public name. The rest is set up once a recipe is read."""

    @staticmethod
    def scheme() -> str:
        return "verl-ext"

    def load_config(self, config_path: str) -> ConfigResult:
        loaded = super().load_config(config_path)
        if config_path.removesuffix(".yaml") == "ext/core":
            from verl_ext.config.precedence import put_recipes_under_users_files
            from verl_ext.config.recipes import declared_config

            put_recipes_under_users_files()
            loaded.config = OmegaConf.merge(declared_config(), loaded.config)
        return loaded


def _holds_a_saved_run(folder: Path) -> bool:
    saved = folder / "config.yaml"
    return folder.name == ".hydra" and saved.is_file() and b"trainer_mode: verl_ext" in saved.read_bytes()
