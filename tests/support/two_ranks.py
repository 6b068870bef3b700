"""Run as `python -m support.two_ranks MODEL FOLDER RANK`: one of two data-parallel ranks. Rank 0 writes scores.json.

lm-eval splits the work only among GPUs, so its `hf` model is told by hand that it is one of two.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from lm_eval.models.huggingface import HFLM

from support.evaluation import Recorder, evaluate_all

SETTINGS = {"rollouts": 2, "max_turns": 3, "max_tokens": 12, "temperature": 1, "grad_norm": True}


def scores_that_differ():
    """The tiny model earns nothing, and so would have no gradient."""
    return patch("ragen_tasks.episode.Transcript.score", property(lambda transcript: transcript.rollout**2))


def gather(tensor):
    parts = [torch.zeros_like(tensor) for _ in range(2)]
    torch.distributed.all_gather(parts, tensor)
    return torch.stack(parts).flatten()


def join(model, rank):
    model._rank, model._world_size, model._device = rank, 2, torch.device("cpu")
    model.accelerator = SimpleNamespace(
        gather=gather, wait_for_everyone=torch.distributed.barrier, unwrap_model=lambda m: m
    )
    return model


class SharedWeights(Recorder):
    """A backend whose ranks wait for each other at every request."""

    all_gather, gather_object, barrier = HFLM.all_gather, HFLM.gather_object, HFLM.barrier

    def generate_until(self, requests):
        assert len(set(gather(torch.tensor(len(requests))).tolist())) == 1
        return super().generate_until(requests)


if __name__ == "__main__":
    folder, rank = Path(sys.argv[2]), int(sys.argv[3])
    model = HFLM(sys.argv[1], device="cpu", batch_size="auto", max_batch_size=1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    with scores_that_differ():
        direct = evaluate_all(join(model, rank), ["agentic_rag_mini"], SETTINGS, limit=3)
    backend = SharedWeights("<answer>Up</answer>" if rank else "No.")
    lock_step = evaluate_all(join(backend, rank), ["ragen_sokoban"], {"rollouts": 2}, limit=3)
    if rank == 0:
        scores = [direct["results"]["agentic_rag_mini"], lock_step["results"]["ragen_sokoban"]]
        (folder / "scores.json").write_text(json.dumps(scores))
    torch.distributed.destroy_process_group()
