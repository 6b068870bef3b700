"""Loaded into Ray's workers, this records in the folder PROBES what passes through the engines and to the update."""

import json
import os
from pathlib import Path

import torch
import transfer_queue as tq

from verl_ext.trainer.credit.selection import Selector
from verl_ext.trainer.engine.engines import PopMaskEngine
from verl_ext.trainer.monitoring.collapse import CollapseMeter
from verl_ext.trainer.trainer import ExtTrainer


def record(name, row):
    with (Path(os.environ["PROBES"]) / f"{name}.jsonl").open("a") as file:
        file.write(json.dumps(row) + "\n")


def before(owner, name):
    def install(probe):
        method = getattr(owner, name)

        def probed(*args, **kwargs):
            probe(*args, **kwargs)
            return method(*args, **kwargs)

        setattr(owner, name, probed)

    return install


@before(PopMaskEngine, "prepare_model_inputs")
def count_tokens(engine, micro_batch):
    if "responses" not in micro_batch:  # the collapse metric's
        return
    passes = (
        ("values", "critic update") if engine.model_config.model_type == "value_model" else ("old policy", "update")
    )
    name = "reference" if engine.engine_config.forward_only else passes[torch.is_grad_enabled()]
    record("passes", {"pass": name, "tokens": len(micro_batch["input_ids"].values())})


@before(Selector, "select")
def note_episodes(selector, episodes):
    def summary(episode):
        transcript = episode.transcript
        return {**episode.model_dump(mode="json"), "task": transcript.task, "outcome": transcript.score}

    record("episodes", {key: summary(episode) for key, episode in episodes.items()})


def note_cross_scores(meter, actor, prompts, continuations, score=CollapseMeter.cross_log_probs):
    log_probs = score(meter, actor, prompts, continuations)
    record("cross_scores", {"prompts": prompts, "continuations": continuations, "log_probs": log_probs.tolist()})
    return log_probs


CollapseMeter.cross_log_probs = note_cross_scores


@before(ExtTrainer, "_update_actor")
def note_update(trainer, batch, metrics):
    """The sampled tokens of each row, and how many rows the store holds."""
    fields = ["responses", "advantages", "returns", *(["values"] if trainer.use_critic else [])]
    data = tq.kv_batch_get(keys=batch.keys, partition_id=batch.partition_id, select_fields=[*fields, "response_mask"])
    rows = {
        key: {field: data[field][i][data["response_mask"][i].bool()].tolist() for field in fields}
        for i, key in enumerate(batch.keys)
    }
    record("updates", {"rows": rows, "stored": len(tq.kv_list(batch.partition_id)[batch.partition_id])})
