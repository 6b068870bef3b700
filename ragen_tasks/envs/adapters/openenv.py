"""Tasks of kind `openenv`: an environment behind an OpenEnv server. The client needs no package of OpenEnv's."""

import json
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any, Literal

from pydantic import PositiveInt, field_validator
from yarl import URL

from ragen_tasks.envs.adapters.base import Describer
from ragen_tasks.envs.adapters.native import Intro, Move, NativeEnvironment, NativeSpec, NativeTask
from ragen_tasks.envs.adapters.openenv_client import InvalidAction, OpenEnvSession, fetch_schema
from ragen_tasks.episode import Instance
from ragen_tasks.episode.rollout import preview
from ragen_tasks.errors import InputError
from ragen_tasks.settings.keys import Trait, key

SEEDS_TRIED = 3


class OpenEnvSpec(NativeSpec):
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
            url = URL(env_id)
        except ValueError:
            url = URL()
        scheme = {"ws": "http", "wss": "https"}.get(url.scheme, url.scheme)
        if scheme not in ("http", "https") or not url.host or url.query_string or url.user or url.password:
            raise ValueError("give the URL of a running server, with no query or password: http://127.0.0.1:8000")
        return str(url.with_scheme(scheme)).rstrip("/").removesuffix("/ws")

    @field_validator("env")
    @classmethod
    def _leave_the_seed(cls, env: dict[str, Any]) -> dict[str, Any]:
        if "seed" in env:
            raise ValueError("each instance has its own seed. Set `validation_seeds` and `train_seeds`")
        return env

    def open(self) -> "OpenEnvTask":
        return OpenEnvTask(self)


class ActionSchema:
    """An action with a single field of text or a number is the reply itself. Any other is a JSON object."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._fields = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
        self._definitions = schema.get("$defs", {})
        self._required = schema.get("required", [])
        #: Whether the environment is a set of MCP tools.
        self.calls_tools = {"type", "tool_name", "arguments"} == set(self._fields)

    def explain(self) -> str:
        """What the prompt says of actions."""
        if self.calls_tools:
            return 'An action is one JSON object: {"tool_name": NAME, "arguments": {...}}.'
        if (name := self._only_field()) is None:
            schema = {"properties": self._fields, "required": self._required, "$defs": self._definitions}
            shown = json.dumps({key: part for key, part in schema.items() if part}, ensure_ascii=False)
            return f"An action is one JSON object with this schema: {shown}"
        field = self._resolved(name)
        choices = f" It is one of: {', '.join(map(str, field['enum']))}." if "enum" in field else ""
        about = f" {field['description']}" if "description" in field else ""
        return f"An action is the {name} ({field['type']}) and nothing else.{choices}{about}"

    def read(self, text: str) -> dict[str, Any]:
        """The action in a reply. The server checks it against the schema."""
        if not text:
            raise InvalidAction("the reply held none.")
        if name := self._only_field():
            return {name: text if self._resolved(name)["type"] == "string" else _parsed(text)}
        action = _parsed(text[text.find("{") : text.rfind("}") + 1])  # prose or a code fence may surround it
        return {**action, "type": "call_tool"} if self.calls_tools else action

    def _only_field(self) -> str | None:
        if len(self._fields) != 1:
            return None
        [name] = self._fields
        return name if self._resolved(name).get("type") in ("string", "integer", "number", "boolean") else None

    def _resolved(self, name: str) -> dict[str, Any]:
        """A field's schema, with that of its enum where it names one."""
        field = self._fields[name]
        return {**self._definitions.get(field.get("$ref", "").rpartition("/")[2], {}), **field}


def _parsed(text: str) -> Any:
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()  # the server cannot echo NaN or a surrogate
    except (ValueError, RecursionError):
        raise InvalidAction("it must be valid JSON of the form that the rules give.") from None
    return value


class OpenEnvGame:
    """The first observation may pose the task, so it stays in the prompt. Each later one is the state."""

    def __init__(self, spec: OpenEnvSpec, actions: ActionSchema, describe: Callable[[Any], str]) -> None:
        self._spec, self._actions, self._text = spec, actions, describe
        self._session = OpenEnvSession(spec.env_id, spec.max_open_envs, spec.step_timeout)

    async def reset(self, seed: int) -> Intro:
        first = await self._session.reset({**self._spec.env, "seed": seed})
        rules = self._actions.explain()
        if self._actions.calls_tools:
            listed = await self._session.step({"type": "list_tools"})
            tools = [json.dumps(tool, ensure_ascii=False) for tool in listed["observation"]["tools"]]
            return Intro("\n".join([rules, "The tools:", *tools]), _fields_as_text(first["observation"]))
        return Intro(rules, self._text(first["observation"]), state="")

    async def step(self, text: str) -> Move:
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
            feedback=shown if self._actions.calls_tools else "",
            state=None if self._actions.calls_tools else shown,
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


class OpenEnvTask(NativeTask[OpenEnvSpec]):
    """Each episode is one session on the server's WebSocket."""

    def __init__(self, spec: OpenEnvSpec) -> None:
        super().__init__(spec)
        with self._naming_the_task():
            self._describe = Describer(spec.observation).text if spec.observation else _fields_as_text
            self._schema = fetch_schema(spec.env_id)
        self._actions = ActionSchema(self._schema["action"])

    def new_environment(self, instance: Instance, rollout: int) -> NativeEnvironment:
        make_game = partial(OpenEnvGame, self.spec, self._actions, self._describe)
        return NativeEnvironment(self.spec, make_game, instance, rollout)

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
