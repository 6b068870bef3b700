"""Trains on real questions through `main_ppo`, with faiss and the cross-encoder, and counts what rejection saves.

    PYTHONPATH=tests python benchmarks/rejection.py QUESTIONS CORPUS INDEX --out outputs/rejection

The policy is a tiny model cloned from a player that picks its replies at random, because small untrained models write
no well-formed action. It guesses, so only the questions whose answer is yes or no are played. This measures the
machinery, not learning. Tokens are counted as they enter verl's engines.
"""

import argparse
from pathlib import Path
from statistics import fmean

from ragen_tasks.data.questions.reading import read_questions
from ragen_tasks.spec import load_spec
from support import write_rows
from support.tiny_model import train_tiny_agent
from support.verl_runs import main_ppo

# Each reply, with its weights while there is no search on the stack and while there is one.
REPLIES = {
    "<plan>look both up</plan>": (1, 1),
    "<search>film directors born in the same country</search>": (2, 1),
    "<search>American rock band</search>": (2, 0),
    "<search>village located in the district</search>": (2, 0),
    "<backtrack>dead end</backtrack>": (0, 3),
    "<summary>an American film directed by the band</summary>": (0, 3),
    "<conclusion>yes</conclusion>": (0, 3),
    "<conclusion>no</conclusion>": (0, 3),
}
MEANS = ("kept_fraction", "reward/format", "reward/retrieval", "reward/memory", "success_rate", "failed_episodes")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("questions", "corpus", "index"):
        parser.add_argument(name, type=lambda text: Path(text).resolve())
    parser.add_argument("--out", type=lambda text: Path(text).resolve(), required=True, help="a new folder")
    parser.add_argument("--steps", type=int, default=2)
    args = parser.parse_args()

    args.out.mkdir(parents=True)
    questions = [q for q in read_questions(args.questions) if q["answers"][0].lower() in ("yes", "no")]
    env = {"retriever": "faiss", "corpus": args.corpus, "index": args.index, "max_result_chars": 600}
    task = load_spec("agentic_rag_mini", {"max_turns": 5, "env": env}).open()
    model = train_tiny_agent(args.out / "model", task, (questions * 1000)[:1000], REPLIES)
    shared = [
        f"actor_rollout_ref.model.path={model}",
        f"data.train_files={write_rows(args.out / 'questions.jsonl', questions)}",
        *(f"ext.env.{key}={value}" for key, value in env.items()),
        "ext.max_turns=5",
        "ext.rewards.judge=cross_encoder",
        "data.train_batch_size=8",
        "actor_rollout_ref.rollout.n=8",
        "actor_rollout_ref.actor.optim.lr=1e-4",
        "trainer.val_before_train=false",
        f"trainer.total_training_steps={args.steps}",
    ]
    print(f"{len(questions)} questions; {args.steps} steps of 8 questions x 8 rollouts")
    for estimator in ("grpo", "gae"):
        (folder := args.out / estimator).mkdir()
        run = main_ppo(folder, *shared, f"algorithm.adv_estimator={estimator}")
        (folder / "output.txt").write_text(run.output)
        if run.code:
            raise SystemExit(f"The run failed. See {folder}/output.txt.")
        steps = [run.steps[step + 1] for step in range(args.steps)]
        means = ", ".join(f"{name} {fmean(step[f'ext/{name}'] for step in steps):.3f}" for name in MEANS)
        print(f"{estimator}: largest gap {max(step['ext/logprob_gap_max'] for step in steps):.1e}, {means}")
        whole = sum(episode["packed_tokens"] for step in run.episodes for episode in step.values())
        for name, tokens in run.tokens.items():
            print(f"  {name}: {tokens:,} of the batches' {whole:,} tokens ({tokens / whole:.2f})", flush=True)


if __name__ == "__main__":
    main()
