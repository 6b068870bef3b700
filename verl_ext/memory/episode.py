"""One question, answered through the stack."""

from collections.abc import Sequence

from ragen_tasks.episode import Episode, Instance, Message, StopReason, Transcript, Turn
from ragen_tasks.episode.replies import parse_reply
from ragen_tasks.episode.text import as_text
from verl_ext.memory import prompts
from verl_ext.memory.stack import POPS, Action, PopRule, entries_popped
from verl_ext.retrieval import Passage, Retriever
from verl_ext.rewards.outcome import exact_match

_ACTION_OF_TAG = {action.value: action for action in Action} | {"answer": Action.CONCLUSION}


class RagEpisode(Episode):
    """One reply is one action and one stack entry. A search waits in `query` until its task brings the passages."""

    tags = tuple(tag for tag in _ACTION_OF_TAG if tag != "think")

    def __init__(
        self, task: str, instance: Instance, rollout: int, retriever: Retriever, max_turns: int, pop_rule: PopRule
    ) -> None:
        prompt = prompts.opening(instance["question"], max_turns, pop_rule)
        super().__init__(Transcript(task=task, instance=instance["id"], rollout=rollout, prompt=prompt), max_turns)
        self.retriever = retriever
        self.query: str | None = None
        self._answers, self._pop_rule = instance["answers"], pop_rule

    def messages(self) -> list[Message]:
        if self.query is not None:
            raise RuntimeError("A search is still open. Advance episodes through their task's `step`.")
        return super().messages()

    def receive(self, passages: Sequence[Passage], max_chars: int) -> None:
        """Complete the open search."""
        self.transcript.turns[-1].observation = prompts.results(passages, max_chars)
        self.query = None

    def counts(self) -> dict[str, float]:
        actions = [_action(turn) for turn in self.transcript.turns]
        return super().counts() | {
            "searches": actions.count(Action.SEARCH),
            "backtracks": actions.count(Action.BACKTRACK),
            "summaries": actions.count(Action.SUMMARY),
        }

    def _play(self, reply: str) -> StopReason | None:
        parsed = parse_reply(reply, self.tags)
        block = parsed.block or parsed.thought
        if block is None or not (block.body or block.tag in ("think", "backtrack")):
            kept = as_text(reply[: block.end] if block else reply, keep=_ACTION_OF_TAG)
            self.transcript.turns.append(Turn(reply=reply, kept=kept, well_formed=False, observation=prompts.RETRY))
            return None

        action = _ACTION_OF_TAG[block.tag]
        turn = Turn(
            reply=reply,
            kept=as_text(reply[block.start if action in POPS else 0 : block.end], keep=_ACTION_OF_TAG),
            well_formed=True,
            actions=[action.value],
            popped=entries_popped([_action(entry) for entry in self.transcript.stack()], action, self._pop_rule),
        )
        self.transcript.turns.append(turn)
        if action is Action.CONCLUSION:
            self.transcript.success = exact_match(block.body, self._answers)
            turn.reward = float(self.transcript.success)
            return StopReason.FINISHED
        if action is Action.SEARCH:
            self.query = block.body
        else:
            turn.observation = prompts.GO_AHEAD
        return None


def _action(turn: Turn) -> Action | None:
    return Action(turn.actions[0]) if turn.actions else None
