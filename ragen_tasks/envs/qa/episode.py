"""One question, answered through the stack."""

from collections.abc import Sequence

from ragen_tasks.envs.qa import prompts
from ragen_tasks.envs.qa.evidence import support_recall
from ragen_tasks.envs.qa.outcome import exact_match, token_f1
from ragen_tasks.envs.qa.settings import RagEnv
from ragen_tasks.envs.qa.stack import POPS, Action, entries_popped
from ragen_tasks.episode import Episode, Instance, Message, StopReason, Transcript, Turn
from ragen_tasks.episode.replies import parse_reply
from ragen_tasks.episode.text import as_text
from ragen_tasks.retrieval import Passage, Retriever
from ragen_tasks.retrieval.base import MAX_QUERY_CHARS

_ACTION_OF_TAG = {action.value: action for action in Action} | {"answer": Action.CONCLUSION}


class RagEpisode(Episode):
    """One reply is one action and one stack entry. A search waits in `query` until its task brings the passages.

    `given` is what the one search of plain RAG found, before the first turn.
    """

    def __init__(
        self,
        task: str,
        instance: Instance,
        rollout: int,
        max_turns: int,
        env: RagEnv,
        retriever: Retriever | None,
        given: Sequence[Passage] | None = None,
        short_prompt: bool = False,
    ) -> None:
        passages = None if given is None else prompts.results(given, env.max_result_chars)
        if short_prompt:
            prompt = prompts.short_opening(instance["question"], passages)
        elif env.mode == "agent":
            prompt = prompts.opening(instance["question"], max_turns, env.pop_rule, env.actions)
        else:
            prompt = prompts.baseline_opening(instance["question"], passages)
        super().__init__(Transcript(task=task, instance=instance["id"], rollout=rollout, prompt=prompt), max_turns)
        self._known_tags = [tag for tag, action in _ACTION_OF_TAG.items() if action in env.actions]
        self.tags = tuple(tag for tag in self._known_tags if tag != "think")
        self.instance, self.retriever = instance, retriever
        self.query: str | None = None
        #: For the index of each turn that searched, the passages that came back, uncut. A search in the last turn
        #: is not run, since no reply could use it, and has none.
        self.shown: dict[int, list[Passage]] = {}
        self.conclusion: str | None = None
        self._env, self._given, self._waited = env, given, 0.0

    def messages(self) -> list[Message]:
        if self.query is not None:
            raise RuntimeError("A search is still open. Advance episodes through their task's `step`.")
        return super().messages()

    def receive(self, passages: Sequence[Passage], waited: float) -> None:
        """Complete the open search, which took `waited` seconds."""
        self.shown[len(self.transcript.turns) - 1] = list(passages)
        self.transcript.turns[-1].observation = prompts.results(passages, self._env.max_result_chars)
        self.query = None
        self._waited += waited

    def stop(self, reason: StopReason) -> None:
        super().stop(reason)
        self.query = None
        answers, counts = self.instance["answers"], self.counts()
        metrics = self.transcript.metrics = {
            "em": float(self.transcript.success),
            "f1": 0.0 if self.conclusion is None else token_f1(self.conclusion, answers),
            "searches": float(counts.get("searches", 0)),
            "pops": float(counts["pops"]),
        }
        if supporting := self.instance.get("supporting"):
            found = [passage for passages in (self._given or (), *self.shown.values()) for passage in passages]
            metrics["support_recall"] = support_recall([Passage(*pair) for pair in supporting], found)
        if reason is StopReason.FINISHED:
            self.transcript.turns[-1].reward = metrics[self._env.outcome]

    def counts(self) -> dict[str, float]:
        actions = [_action(turn) for turn in self.transcript.turns]
        searches = actions.count(Action.SEARCH) + (self._given is not None)
        return super().counts() | {
            **({"searches": searches} if self.retriever else {}),
            "backtracks": actions.count(Action.BACKTRACK),
            "summaries": actions.count(Action.SUMMARY),
            "retrieval_seconds": self._waited,
        }

    def _play(self, reply: str) -> StopReason | None:
        turns, parsed = self.transcript.turns, parse_reply(reply, self.tags)
        block = parsed.block or parsed.thought
        if block is None or not (block.body or block.tag in ("think", "backtrack")):
            kept = as_text(reply[: block.end] if block else reply, keep=self._known_tags)
            retry = prompts.RETRY if self._env.mode == "agent" else prompts.RETRY_CONCLUSION
            turns.append(Turn(reply=reply, kept=kept, well_formed=False, observation=retry))
            return None

        action = _ACTION_OF_TAG[block.tag]
        turn = Turn(
            reply=reply,
            kept=as_text(reply[block.start if action in POPS else 0 : block.end], keep=self._known_tags),
            well_formed=True,
            actions=[action.value],
            popped=entries_popped([_action(entry) for entry in self.transcript.stack()], action, self._env.pop_rule),
        )
        turns.append(turn)
        if action is Action.CONCLUSION:
            self.conclusion = block.body
            self.transcript.success = exact_match(block.body, self.instance["answers"])
            return StopReason.FINISHED
        if action is Action.SEARCH:
            self.query = block.body[:MAX_QUERY_CHARS]
            self.shown[len(turns) - 1] = []
        else:
            turn.observation = prompts.GO_AHEAD
        return None


def _action(turn: Turn) -> Action | None:
    return Action(turn.actions[0]) if turn.actions else None
