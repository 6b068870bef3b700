"""Rating a pop without a model, in a task without search."""

from collections.abc import Iterable

from ragen_tasks.episode.memory import BACKTRACK
from verl_ext.rewards.cases import Step, StepsPop
from verl_ext.rewards.words import stems, terms


def rate_steps(pop: StepsPop) -> float:
    """A backtrack earns the share of the erased calls that had no effect. A summary earns precision times recall.

    Precision is the share of its terms that stand in the prompt or the stack. Recall is the share of the effective
    steps that it says something of: an action, or a word that the step brought into view.
    """
    if pop.action == BACKTRACK:
        wasted = sum(step.wasted_calls for step in pop.popped)
        return wasted / (wasted + sum(len(step.calls) for step in pop.popped))

    stack = [*pop.context, *pop.popped]
    # Moves such as "Up" are stop words, so they are looked for among all stems.
    moves = _stems_of(call for step in stack for call in step.calls)
    said = set(terms(pop.text)) | (set(stems(pop.text)) & moves)
    effective = [step for step in pop.popped if step.calls]
    if not (said and effective):
        return 0.0
    known = set(stems(pop.prompt))
    seen = known | moves | _stems_of(step.observation for step in stack)
    precision = len(said & seen) / len(said)
    recall = sum(bool(said & _news(step, known)) for step in effective) / len(effective)
    return precision * recall


def _news(step: Step, known: set[str]) -> set[str]:
    """The stems that tell this step from any other."""
    moves = _stems_of(step.calls)
    feedback, _, state = step.observation.partition("\n\n")
    shown = {stem for stem in terms(state or feedback) if not stem.isdigit()}  # every state counts the turns
    return (moves - known or moves) | (shown - known)


def _stems_of(texts: Iterable[str]) -> set[str]:
    return {stem for text in texts for stem in stems(text)}
