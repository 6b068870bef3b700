"""The tables of the learning experiments, from the kept results. Nothing is trained.

    python benchmarks/learning/summary.py [RESULTS]

Scores are in percent. An interval is 95%, and paired over instances; an instance's score is its mean over the seeds.
"""

import sys
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import fmean

import bandit
import gem_game
import joined
import memory
import protocols
import xquad
from stages import HERE, Runner, Score, Train, Warmup

from ragen_tasks.results.stats import paired_difference

Values = Sequence[float]  # one for each instance


def values(runner: Runner, stage: Score) -> list[Values]:
    """Those of each of a stage's tasks, by the tasks' names. Nothing, if it has no result."""
    result = runner.result(stage)
    return [result["tasks"][task]["instances"] for task in sorted(result["tasks"])] if result else []


def of_seeds(runner: Runner, stages: Iterable[Score]) -> list[Values]:
    """Those of each stage that has a result."""
    return [own for stage in stages for own in values(runner, stage)]


def pooled(seeds: Sequence[Values]) -> Values:
    return [fmean(scores) for scores in zip(*seeds, strict=True)]


def percent(scores: Values) -> str:
    return f"{100 * fmean(scores):.1f}" if scores else "not run"


def lead(first: Values, second: Values) -> str:
    """First minus second, with its interval."""
    gap = paired_difference(*({str(at): score for at, score in enumerate(own)} for own in (first, second)))
    return f"{100 * gap.mean:+.1f} ({100 * gap.low:+.1f} to {100 * gap.high:+.1f})" if gap else ""


def show(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(*(f"| {' | '.join(cells)} |" for cells in [heads, ["---"] * len(heads), *rows]), "", sep="\n")


def memory_rules(runner: Runner) -> None:
    sizes = len(memory.SIZES)  # the instances take the sizes in turn
    runs = {rule: of_seeds(runner, (memory.tested(rule, seed) for seed in memory.SEEDS)) for rule in memory.RULES}
    rows = []
    for rule, seeds in runs.items():
        by_size = [percent(pooled(seeds)[place::sizes]) for place in range(sizes)]
        largest = [own[sizes - 1 :: sizes] for own in seeds]
        gap = "" if rule == "stack" else lead(pooled(runs["stack"])[sizes - 1 :: sizes], pooled(largest))
        rows.append([f"`{rule}`", *by_size, ", ".join(map(percent, largest)), gap])
    show(["Rule", *(f"N = {size}" for size in memory.SIZES), "Each seed, at the largest N", "The stack's lead"], rows)


def ablations(runner: Runner) -> None:
    tight = {own: [memory.tested_tight(own, seed) for seed in memory.SEEDS] for own in (None, *memory.VARIANTS)}
    real = {own: [xquad.ablated(own, seed) for seed in xquad.SEEDS] for own in xquad.VARIANTS}
    for task, variants in ("memory_tight", tight), ("xquad_agent", real):
        runs, rows = {variant: of_seeds(runner, stages) for variant, stages in variants.items()}, []
        for variant, seeds in runs.items():
            gap = "" if variant == "default" else lead(pooled(seeds), pooled(runs["default"][: len(seeds)]))
            rows.append([variant or "before RL", percent(pooled(seeds)), ", ".join(map(percent, seeds)), gap])
        show([task, "Score", "Each seed", "Against the default"], rows)


def bandit_names(runner: Runner) -> None:
    rows = []
    for model in (bandit.SFT, bandit.RL):
        scores = values(runner, bandit.scored(model)) or [[]] * len(bandit.TASKS)
        rows.append([model.name, *map(percent, scores)])
    show(["Success", *sorted(bandit.TASKS)], rows)


def adapter_game(runner: Runner) -> None:
    before, after = (pooled(values(runner, stage)) for stage in (gem_game.BEFORE, gem_game.AFTER))
    rows = [[gem_game.TASK, percent(before), percent(after), lead(after, before)]]
    show(["Task", "Success before", "After", "Gain"], rows)


def real_questions(runner: Runner) -> None:
    """Questions on one article are not independent, so the gain is also given with articles as the units."""
    for tests in xquad.TESTS, xquad.AGENT_TESTS:
        results = {name: result for name, stage in tests.items() if (result := runner.result(stage))}
        if not (last := results.get("rl")):
            continue
        ends = list(accumulate((runner.result(xquad.SPLITS) or {})["test_articles"], initial=0))
        rows, task = [], tests["rl"].tasks
        for name, result in results.items():
            f1 = [own["tasks"][task]["instances"] for own in (last, result)]
            by_article = ([fmean(own[start:end]) for start, end in pairwise(ends)] for own in f1)
            gains = [lead(*f1), lead(*by_article), lead(last["contains"], result["contains"])]
            scores = f1[1], [result["tasks"][task]["means"]["em"]], result["contains"], [result["in_view"]]
            rows.append([name, *map(percent, scores), *([""] * 3 if name == "rl" else gains)])
        show([task, "F1", "Exact match", "Contains", "In view", "RL's lead in F1", "By article", "In contains"], rows)


def joined_questions(runner: Runner) -> None:
    def f1(model: Warmup | Train) -> Values:
        return pooled(values(runner, joined.scored(model, "test")))

    rows, full = [], f1(joined.trained("full"))
    for rule in joined.RULES:
        before, after = f1(joined.taught(rule)), f1(joined.trained(rule))
        gap = "" if rule == "full" else lead(after, full)
        rows.append([f"`{rule}`", percent(before), percent(after), lead(after, before), gap])
    show(["Rule", "F1 after SFT", "After RL", "RL's gain", "Lead over `full`, after RL"], rows)


def presets(runner: Runner) -> None:
    rows = []
    for run in protocols.RUNS:
        if result := runner.result(run):
            before, after = (pooled(values(runner, stage)) for stage in protocols.scored(run))
            counts = [f"{fmean(result['curves'][f'ext/{name}_per_episode']):.2f}" for name in ("searches", "pops")]
            gap = f"{result['largest_gap']:.1e}"
            rows.append([run.tasks, percent(before), percent(after), lead(after, before), *counts, gap])
    show(["Task", "EM before", "After", "Gain", "Searches an episode", "Pops", "Largest gap"], rows)


if __name__ == "__main__":
    kept = Runner(Path(sys.argv[1]) if sys.argv[1:] else HERE / "results")
    for table in (memory_rules, ablations, bandit_names, adapter_game, real_questions, joined_questions, presets):
        table(kept)
