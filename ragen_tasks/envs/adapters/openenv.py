"""Tasks of kind `openenv`: an environment behind an OpenEnv server. The client needs no package of OpenEnv's."""

import json
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, Literal

import httpx
from pydantic import PositiveInt, field_validator

from ragen_tasks.envs.adapters.native import AdapterEnvironment, AdapterSpec, AdapterTask, Intro, Move
from ragen_tasks.envs.adapters.observations import Describer
from ragen_tasks.envs.adapters.openenv_actions import ActionSchema
from ragen_tasks.envs.adapters.openenv_client import InvalidAction, Session, fetch_schema
from ragen_tasks.episode import Instance
from ragen_tasks.episode.rollout import preview
from ragen_tasks.errors import InputError
from ragen_tasks.settings.keys import Trait, key

SEEDS_TRIED = 3


class OpenEnvSpec(AdapterSpec):
    """`env_id` is the server's URL, and `env` holds arguments for its `reset`."""

    observation: str | None = key("A template or function that gives the state's text", Trait.CODE, default=None)
    max_open_envs: PositiveInt = 1  # as many sessions as a server allows by default

    kind: Literal["openenv"]
    success: str = "reward > 0"
    max_turns: PositiveInt = 20

    @field_validator("env_id")
    @classmethod
    def _be_a_url(cls, env_id: str) -> str:
        try:
            url = httpx.URL(env_id)
        except httpx.InvalidURL:
            url = httpx.URL()
        scheme = {"ws": "http", "wss": "https"}.get(url.scheme, url.scheme)
        if scheme not in ("http", "https") or not url.host or url.query or url.userinfo:
            raise ValueError("give the URL of a running server, with no query or password: http://127.0.0.1:8000")
        return str(url.copy_with(scheme=scheme)).rstrip("/").removesuffix("/ws")

    @field_validator("env")
    @classmethod
    def _leave_the_seed(cls, env: dict[str, Any]) -> dict[str, Any]:
        if "seed" in env:
            raise ValueError("each instance has its own seed. Set `validation_seeds` and `train_seeds`")
        return env

    def open(self) -> "OpenEnvTask":
        return OpenEnvTask(self)


class OpenEnvEnvironment(AdapterEnvironment):
    """The first observation may pose the task, so it stays in the prompt. Each later one is the state."""

    def __init__(self, spec: OpenEnvSpec, actions: ActionSchema, describe: Callable[[Any], str], seed: int) -> None:
        super().__init__(spec)
        self._actions, self._text, self._seed = actions, describe, seed
        self._session = Session(spec.env_id, spec.max_open_envs, spec.step_timeout)

    async def start(self) -> Intro:
        first = await self._session.reset({**self._spec.env, "seed": self._seed})
        rules = self._actions.explain()
        if self._actions.calls_tools:
            listed = await self._session.step({"type": "list_tools"})
            tools = [json.dumps(tool, ensure_ascii=False) for tool in listed["observation"]["tools"]]
            return Intro("\n".join([rules, "The tools:", *tools]), _fields_as_text(first["observation"]))
        return Intro(rules, self._text(first["observation"]))

    def has_state(self) -> bool:
        return not self._actions.calls_tools

    async def play(self, text: str) -> Move:
        try:
            action = self._actions.read(text)
            result = await self._session.step(action)
        except InvalidAction as error:
            return Move(text, False, f"That was no valid action: {error}", None, 0.0, False, {})
        observation = result["observation"]
        shown = self._text(observation)
        return Move(
            action=json.dumps(action, ensure_ascii=False, sort_keys=True),
            is_valid=True,
            feedback="" if self.has_state() else shown,
            state=shown if self.has_state() else None,
            reward=float(result["reward"] or 0),
            is_over=bool(result["done"]),
            info={**(observation.get("metadata") or {}), **observation},
        )

    async def close(self) -> None:
        await self._session.close()


def _fields_as_text(observation: Mapping[str, Any]) -> str:
    """A line for each field that has a value. `metadata` is not for the model, and may hold the solution."""
    fields = {name: value for name, value in observation.items() if name != "metadata"}
    texts = {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in fields.items()
        if value not in (None, "")
    }
    return "\n".join(text if len(fields) == 1 else f"{name}: {text}" for name, text in texts.items())


class OpenEnvTask(AdapterTask[OpenEnvSpec]):
    """Each episode is one session on the server's WebSocket."""

    def __init__(self, spec: OpenEnvSpec) -> None:
        super().__init__(spec)
        try:
            self._describe = Describer(spec.observation).text if spec.observation else _fields_as_text
            self._schema = fetch_schema(spec.env_id)
        except InputError as error:
            raise InputError(f"{spec.task}: {error}") from error
        self._actions = ActionSchema(self._schema["action"])

    def new_environment(self, instance: Instance, rollout: int) -> OpenEnvEnvironment:
        return OpenEnvEnvironment(self.spec, self._actions, self._describe, instance["seed"])

    def prepare(self, cache: MutableMapping[str, str] | None) -> None:
        instances = self.instances("validation")[:SEEDS_TRIED] if self.spec.check_server else []
        for instance in instances:
            if len({preview(self.episode(instance)).prompt for _ in range(2)} - {""}) > 1:
                raise InputError(
                    f"{self.spec.task}: the server began seed {instance['seed']} in two ways, so its rollouts "
                    "would be different problems. Have its `reset` use `seed`, or set `check_server: false`."
                )

    def resources(self) -> dict[str, Any]:
        return {"openenv": {part: self._schema.get(part, {}).get("title") for part in ("action", "observation")}}
