"""What a run's replies show of its backend, for the results and the user."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from lm_eval.api.model import LM

from ragen_tasks.episode import Reply, Transcript
from ragen_tasks.harness.ranks import from_all_ranks
from ragen_tasks.harness.run import Run
from ragen_tasks.results.marks import ADVICE, count_signs, marks


@dataclass
class Findings:
    """Of one task on one rank."""

    imposed: dict[str, str] = field(default_factory=dict)
    server_context: str | None = None  # the first sign that the server's context is the smaller one
    counts: Counter[str] = field(default_factory=Counter)

    def add(self, reply: Reply, is_cached: bool) -> None:
        """Take note of one call."""
        self.imposed |= reply.imposed or {}
        self.server_context = self.server_context or reply.server_context
        self.counts["cached"] += is_cached

    def record(self, run: Run, lm: LM, groups: Iterable[Sequence[Transcript]]) -> list[str]:
        """Write those of all ranks into the run's record, given each instance's rollouts. It returns the warnings."""
        spec, warnings = run.spec, []
        for rollouts in groups:
            self.counts += count_signs(rollouts, spec.max_tokens)
        ranks = from_all_ranks(lm, self)
        counts = sum((rank.counts for rank in ranks), Counter[str]())

        for name, change in sorted({pair for rank in ranks for pair in rank.imposed.items()}):
            run.depart(f"imposed.{name}", None, change)
            warnings.append(f"{name} was {change}, which the results record as imposed by the backend.")
        if evidence := next((rank.server_context for rank in ranks if rank.server_context), None):
            run.depart("server_context", spec.max_context_tokens, evidence)
        run.record["marks"] = marks(counts, spec.temperature, spec.max_tokens)
        warnings += [f"{words}. {ADVICE[name]}" for name, words in run.record["marks"].items()]
        run.record["cached_calls"] = counts["cached"]
        run.record["context_tokens"] = "estimated" if counts["estimated"] else "counted"
        return warnings
