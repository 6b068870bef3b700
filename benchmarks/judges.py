"""How well each local judge tells supporting passages from distractors.

    python benchmarks/judges.py hotpotqa_dev.jsonl 2wiki_dev.jsonl --limit 200

The files carry their own labelled passages. AUC is the chance that a supporting passage is rated above a distractor
of the same question, ties counting half, averaged over questions. "First" rates passages as a first search's. "Later"
rates each supporting passage, and the distractors, after the question's other supporting passages have been seen.
"""

import argparse
import time
from itertools import islice
from pathlib import Path

import numpy as np

from ragen_tasks.data.findings import Findings
from ragen_tasks.data.questions.evidence import own_passages, supporting_passages
from ragen_tasks.data.questions.reading import USUAL_COLUMNS, question_rows, read_questions
from verl_ext.algorithms.rewards.cases import SearchCase
from verl_ext.algorithms.rewards.cross_encoder import CrossEncoderJudge
from verl_ext.algorithms.rewards.local import LexicalJudge
from verl_ext.algorithms.rewards.settings import RewardSettings


def labelled(path, limit):
    rows = question_rows(path, USUAL_COLUMNS, Findings())
    for question, (place, row) in islice(zip(read_questions(path), rows, strict=True), limit):
        supporting = supporting_passages(row, place)
        if supporting and (distractors := [p for p in own_passages(row, place) if p not in supporting]):
            yield question["question"], supporting, distractors


def auc(judge, question, seen, supporting, distractors):
    ratings = np.array(judge.rate([SearchCase(question, (), tuple(seen), "", (p,)) for p in supporting + distractors]))
    return (np.sign(ratings[: len(supporting), None] - ratings[len(supporting) :]).mean() + 1) / 2


def interval(values):
    return f"{np.mean(values):.2f} ± {1.96 * np.std(values, ddof=1) / len(values) ** 0.5:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--limit", type=int, help="the first questions of each file")
    args = parser.parse_args()

    print("| File | Questions | Judge | AUC, first | AUC, later | Passages a CPU second |\n|---|---|---|---|---|---|")
    for name, judge in {
        "lexical": LexicalJudge(),
        "cross_encoder": CrossEncoderJudge(RewardSettings().reranker),
    }.items():
        for path in args.files:
            questions, started = list(labelled(path, args.limit)), time.process_time()
            first = [auc(judge, question, (), good, bad) for question, good, bad in questions]
            rate = sum(len(good + bad) for _, good, bad in questions) / (time.process_time() - started)
            later = [
                np.mean([auc(judge, question, [p for p in good if p != own], [own], bad) for own in good])
                for question, good, bad in questions
            ]
            print(
                f"| {path.name} | {len(questions)} | {name} | {interval(first)} | {interval(later)} | {rate:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
