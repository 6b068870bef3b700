"""The key `observation`: from what an environment shows to text."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from ragen_tasks.errors import InputError
from ragen_tasks.settings.layers import file_of
from ragen_tasks.user_code.loading import load_object


class Describer:
    """A template over a tuple's places or a dict's keys, or the user's function as `file.py:name` or `module:name`."""

    def __init__(self, setting: str) -> None:
        self.setting = setting
        self._function: Callable[..., Any] | None = None
        if file_of(setting) or re.fullmatch(r"[\w.]+:\w+", setting):
            self._function = function = load_object(setting, "observation")
            if not callable(function):
                raise InputError(f"observation: {setting} is no function.")
            self._signature = inspect.signature(function)

    def text(self, observation: Any, **offered: Any) -> str:
        """The observation in words. A function also gets those of `offered` that it has a parameter for."""
        if self._function is None:
            return self._filled(observation)
        wanted = {name: value for name, value in offered.items() if name in self._signature.parameters}
        try:
            self._signature.bind(observation, **wanted)
        except TypeError as error:
            others = f", and may take {' and '.join(offered)} by those names" if offered else ""
            raise InputError(f"observation: {self.setting} must take the observation{others}: {error}.") from None
        text = self._function(observation, **wanted)
        if not isinstance(text, str):
            raise InputError(f"observation: {self.setting} gave a {type(text).__name__}. It must return text.")
        return text

    def _filled(self, observation: Any) -> str:
        parts = observation if isinstance(observation, tuple) else (observation,)
        try:
            return self.setting.format(*parts, **(observation if isinstance(observation, Mapping) else {}))
        except (LookupError, ValueError, AttributeError, TypeError) as error:
            raise InputError(f"observation: {self.setting!r} does not fit {observation!r} ({error!r}).") from None
