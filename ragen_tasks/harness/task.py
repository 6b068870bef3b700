"""A multi-turn task as lm-eval sees it: one document an instance, one request a rollout."""

import json
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import datasets
from lm_eval.api.metrics import mean
from lm_eval.api.task import ConfigurableTask

import ragen_tasks.harness.driver  # noqa: F401 (it teaches every model to answer our requests)
from ragen_tasks.episode import Transcript
from ragen_tasks.episode.rollout import preview
from ragen_tasks.harness.run import REQUEST_TYPE, EpisodeRequest, Run
from ragen_tasks.harness.settings import changed_settings, generation_kwargs, run_digest, sampling_overrides, specs_of
from ragen_tasks.metrics import macro_average
from ragen_tasks.spec import TaskSpec

_LOWER_IS_BETTER = (
    *("malformed_rate", "invalid_action_rate", "cut_rate", "overflow_rate", "failure_rate"),
    *("code_error_rate", "tool_error_rate", "tool_timeout_rate"),
)


class MultiTurnTask(ConfigurableTask):
    """The `class:` of every task YAML."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._declared, self.spec = specs_of(config)
        self._run_seed: int | None = None
        super().__init__(
            config={
                "task": config["task"],
                "task_alias": config.get("task_alias"),
                "test_split": "validation",
                "num_fewshot": self.spec.num_fewshot or None,  # with 0, lm-eval would ignore --num_fewshot
                "output_type": "generate_until",  # --gen_kwargs reaches only tasks of this type
                "generation_kwargs": generation_kwargs(self.spec),
                "process_results": self.process_results.__qualname__,  # so that no metric is looked up by name
                "metric_list": [{"metric": "success_rate", "aggregation": "mean", "higher_is_better": True}],
                # Not the config's own `metadata`: lm-eval merges model_args into it, API keys included.
                "metadata": {"version": self.spec.version},
            }
        )
        self.OUTPUT_TYPE = REQUEST_TYPE  # data-parallel padding looks requests up by this

    def download(self, *args: Any, **kwargs: Any) -> None:
        self.playable = self.spec.open()
        _ = self.playable.examples  # before the validation set is read, since `resources` describes the latest
        self._prompts: dict[str, str] = {}
        # lm-eval's task hash covers the documents, so the digest makes it cover the settings.
        digest = self._digest = run_digest(self.spec)
        rows = [
            {"id": instance["id"], "instance": json.dumps(instance), "settings": digest}
            for instance in self.playable.instances("validation")
        ]
        self.dataset = {"validation": datasets.Dataset.from_list(rows)}

    def set_config(self, key: str, value: Any, update: bool = False) -> None:
        if key == "generation_kwargs":
            spec = self.spec.parse({**dict(self.spec), **sampling_overrides(value)}, "--gen_kwargs")
            value = {**value, **generation_kwargs(spec)}
            self._change_to(spec)
        elif key == "num_fewshot":
            self._change_to(self.spec.parse({**dict(self.spec), key: value}, "--num_fewshot"))
        super().set_config(key, value, update)

    def _change_to(self, spec: TaskSpec) -> None:
        if spec != self.spec:
            self.spec = spec
            self.download()
            self.doc_to_text(self.eval_docs[0])

    def set_fewshot_seed(self, seed: int | None = None) -> None:
        """Keep the one part of --seed that lm-eval tells a task."""
        super().set_fewshot_seed(seed)
        self._run_seed = seed

    def doc_to_text(self, doc: dict[str, Any], doc_to_text: Any = None) -> str:
        if doc["id"] not in self._prompts:
            self._prompts[doc["id"]] = preview(self.playable.episode(json.loads(doc["instance"]))).prompt
        return self._prompts[doc["id"]]

    def doc_to_target(self, doc: dict[str, Any], doc_to_target: Any = None) -> str:
        return ""

    def fewshot_context(self, doc: dict[str, Any], *args: Any, **kwargs: Any) -> str:
        """A request gets its prompt when it is played. The first is known by now, and --write_out shows that."""
        return self._prompts.get(doc["id"], "")

    def build_all_requests(self, **options: Any) -> None:
        if samples := options.get("samples"):
            samples[:] = sorted(set(samples))  # lm-eval plays them in order, and labels them by this list
        self._run = self._new_run(options.get("system_instruction"), len(samples or ()) or options.get("limit"))
        self.config.metadata["ragen"] = self._run.record
        # Cached requests would replay an earlier run's settings.
        super().build_all_requests(**{**options, "cache_requests": False})

    def _new_run(self, system: str | None, limit: int | None) -> Run:
        gen_kwargs, size = self.config.generation_kwargs, len(self.eval_docs)
        record = {
            "format_version": 1,
            "settings": self.spec.model_dump(mode="json"),
            "digest": self._digest,
            "resources": self.playable.resources(),
            "departures": {},
        }
        run = Run(self.spec, self.playable, gen_kwargs, system, self._run_seed, record, not self._predicts_only)
        for setting, protocol, used in changed_settings(self._declared, self.spec, gen_kwargs):
            run.depart(setting, protocol, used)
        run.depart("limit", None, limit if limit and limit < size else None)
        run.depart("system_instruction", None, system)
        return run

    def construct_requests(self, doc: dict[str, Any], ctx: str, **kwargs: Any) -> list[EpisodeRequest]:
        return [
            EpisodeRequest(self._run, doc, ctx, rollout, kwargs["metadata"]) for rollout in range(self.spec.rollouts)
        ]

    @property
    def _predicts_only(self) -> bool:
        return "bypass" in self.aggregation()

    def process_results(self, doc: dict[str, Any], results: list[str]) -> dict[str, Any]:
        if self._predicts_only:
            return {"bypass": None}
        scores = self._run.scores([Transcript.model_validate_json(result) for result in results])
        for name in scores:
            # Only lm-eval's own `mean` gets a standard error, and one figure for the whole task has none.
            self.aggregation()[name] = fmean if name in self._run.of_the_task else mean
            if name in _LOWER_IS_BETTER or name.startswith(("success_rate", "pass@")):
                self.higher_is_better()[name] = name not in _LOWER_IS_BETTER
        self.aggregation().update({name: macro_average for name, score in scores.items() if isinstance(score, tuple)})
        return scores
