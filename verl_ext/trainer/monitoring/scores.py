"""The benchmark's metrics over a batch of transcripts, by the code that lm-eval's results come from."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from ragen_tasks.episode import StopReason, Transcript
from ragen_tasks.metrics import instance_scores, macro_average, macro_terms
from verl_ext.trainer.rollout.records import apart_from_the_score

Groups = Sequence[Sequence[Transcript]]  # each holds the rollouts of one instance


def mean_scores(groups: Iterable[Sequence[Transcript]]) -> dict[str, float]:
    """Each metric's mean over the instances that have it. `reward` is the score, with penalties."""
    columns, terms = defaultdict(list), defaultdict(list)
    for group in groups:
        own = apart_from_the_score(instance_scores(group))
        for name, score in own.items():
            columns[name].append(score)
        for name, term in macro_terms(own).items():
            terms[name].append(term)
        if rewards := [episode.score for episode in group if episode.stop_reason is not StopReason.FAILED]:
            columns["reward"].append(fmean(rewards))
    means = {name: fmean(scores) for name, scores in columns.items()}
    return means | {name: macro_average(own) for name, own in terms.items()}


def scores_by_task(groups: Groups) -> dict[str, float]:
    """`TASK/METRIC`."""
    return {
        f"{task}/{name}": score
        for task in sorted({group[0].task for group in groups})
        for name, score in mean_scores(group for group in groups if group[0].task == task).items()
    }


def dialogue(transcript: Transcript) -> str:
    """All that followed the prompt, in order. A decoded row would repeat what survives a pop."""
    turns = [
        f"[reply {number}{f', popping {turn.popped or 1}' if turn.is_pop else ''}]\n{turn.reply}\n\n{turn.observation}"
        for number, turn in enumerate(transcript.turns, 1)
    ]
    return "\n\n".join(turns).rstrip()
