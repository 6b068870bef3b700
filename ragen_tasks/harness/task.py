"""A multi-turn task as lm-eval sees it: one document an instance, one request a rollout."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import datasets
from lm_eval.api.task import ConfigurableTask

from ragen_tasks.episode import Transcript
from ragen_tasks.errors import InputError
from ragen_tasks.harness.discovery import indexed_names
from ragen_tasks.harness.driver import REQUEST_TYPE, EpisodeRequest, Run
from ragen_tasks.harness.sampling import generation_kwargs, sampling_overrides
from ragen_tasks.metrics import success_rate
from ragen_tasks.spec import build_spec


class MultiTurnTask(ConfigurableTask):
    """The `class:` of every task YAML."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        metadata = config.get("metadata") or {}
        source = metadata.get("config_source", "inline")
        overrides = _overrides(metadata.get("ragen", {}), config["task"])
        self.spec = build_spec(config, None if source == "inline" else Path(source), *overrides)
        self._run_seed: int | None = None
        super().__init__(
            config={
                "task": config["task"],
                "task_alias": config.get("task_alias"),
                "test_split": "validation",
                "num_fewshot": 0,
                "output_type": "generate_until",  # --gen_kwargs reaches only tasks of this type
                "generation_kwargs": generation_kwargs(self.spec),
                "process_results": self.process_results.__qualname__,  # so that no metric is looked up by name
                "metric_list": [{"metric": "success_rate", "aggregation": "mean", "higher_is_better": True}],
                # Not `metadata` itself: lm-eval merges model_args into it, API keys included.
                "metadata": {"version": self.spec.version},
            }
        )
        self.OUTPUT_TYPE = REQUEST_TYPE  # data-parallel padding looks requests up by this

    def download(self, *args: Any, **kwargs: Any) -> None:
        self.playable = self.spec.open()
        # lm-eval's task hash covers the documents, so the digest makes it cover the settings.
        digest = self.spec.digest()
        rows = [
            {"id": instance["id"], "instance": json.dumps(instance), "settings": digest}
            for instance in self.playable.instances("validation")
        ]
        self.dataset = {"validation": datasets.Dataset.from_list(rows)}

    def set_config(self, key: str, value: Any, update: bool = False) -> None:
        if key == "generation_kwargs":
            self.spec = self.spec.parse({**dict(self.spec), **sampling_overrides(value)}, "--gen_kwargs")
            value = {**value, **generation_kwargs(self.spec)}
            self.download()
        super().set_config(key, value, update)

    def set_fewshot_seed(self, seed: int | None = None) -> None:
        """Keep the one part of --seed that lm-eval tells a task."""
        super().set_fewshot_seed(seed)
        self._run_seed = seed

    def doc_to_text(self, doc: dict[str, Any], doc_to_text: Any = None) -> str:
        return self.playable.start(json.loads(doc["instance"]), rollout=0).transcript.prompt

    def doc_to_target(self, doc: dict[str, Any], doc_to_target: Any = None) -> str:
        return ""

    def fewshot_context(self, doc: dict[str, Any], *args: Any, **kwargs: Any) -> str:
        return self.doc_to_text(doc)

    def build_all_requests(self, **options: Any) -> None:
        if samples := options.get("samples"):
            samples[:] = sorted(set(samples))  # lm-eval plays them in order, and labels them by this list
        self.config.metadata["ragen"] = record = {"settings": self.spec.model_dump(mode="json")}
        self._run = Run(
            self.spec,
            self.playable,
            self.config.generation_kwargs,
            options.get("system_instruction"),
            self._run_seed,
            record,
        )
        # Cached requests would replay an earlier run's settings.
        super().build_all_requests(**{**options, "cache_requests": False})

    def construct_requests(self, doc: dict[str, Any], ctx: str, **kwargs: Any) -> list[EpisodeRequest]:
        return [
            EpisodeRequest(self._run, doc, ctx, rollout, kwargs["metadata"]) for rollout in range(self.spec.rollouts)
        ]

    def process_results(self, doc: dict[str, Any], results: list[str]) -> dict[str, Any]:
        if "bypass" in self.aggregation():  # --predict_only
            return {"bypass": None}
        return {"success_rate": success_rate([Transcript.model_validate_json(result) for result in results])}


def _overrides(settings: Any, task: str) -> list[Mapping[str, Any]]:
    """The settings under `--metadata '{"ragen": ...}'` for all tasks, then those for this one."""
    if not isinstance(settings, Mapping):
        raise InputError(f'--metadata: "ragen" must hold keys and values, such as {{"rollouts": 1}}, not {settings!r}.')
    by_task = {
        key: value
        for key, value in settings.items()
        if (key == task or key in indexed_names) and key != "env" and isinstance(value, Mapping)
    }
    return [{key: value for key, value in settings.items() if key not in by_task}, by_task.get(task, {})]
