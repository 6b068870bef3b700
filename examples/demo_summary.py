"""The end of demo.sh: one instance and the scores, before and after RL, read from lm-eval's results in this folder."""

from pathlib import Path

from ragen_tasks.results.lm_eval_output import Results, results_files
from ragen_tasks.results.spool import Spool

success = {}
for stage in ("before", "after"):
    [path] = results_files(Path("scores", stage))
    results = Results(path)
    [task] = results.records
    scores, episode = results.scores(task), results.played(task, Spool()).transcripts[0]
    success[stage] = scores["success_rate"]

    print(f"\n{stage.title()} RL: {scores['overflow_rate']:.0%} of the episodes overflow, ", end="")
    print(f"and they have {scores['pops']:.1f} pops on average. The first, with its context's tokens at each turn:")
    print(episode.prompt)
    for turn in episode.turns:
        print(f"{turn.prompt_tokens:5} {turn.reply.strip()}")
    print(f"      {'Correct' if episode.success else 'Unsuccessful'} ({episode.stop_reason.value}).")

print(f"\nEvery episode is in {Path('report.html').absolute()}")
print(f"success_rate before {success['before']:.3f} after {success['after']:.3f}")
