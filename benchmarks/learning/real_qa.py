"""SmolLM2-135M-Instruct on real 2WikiMultiHopQA and HotpotQA questions."""

import hashlib
import json
import os
import shutil
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stages import IN_BF16, SMOLLM2, Result, Score, Stage, Train, Warmup, rounded, task_file

from ragen_tasks import load_task
from ragen_tasks.data.questions.question import Question
from ragen_tasks.data.questions.reading import read_questions
from ragen_tasks.envs.qa import guesses
from ragen_tasks.envs.qa.scores import squad_words
from ragen_tasks.episode import Instance
from verl_ext.warmup import lessons

SOURCES = {
    "2wiki": ("2wiki_dev_a_500.jsonl", "2wiki_dev_b_430.jsonl"),
    "hotpotqa": ("hotpotqa_dev_500.jsonl", "hotpotqa_train_100.json"),
}
TEST_SIZE, DEV_SIZE, SFT_SIZE = 150, 50, 150  # from each source


@dataclass(frozen=True)
class Splits(Stage):
    """Test, development, SFT and RL questions, none in two of them, from the files in the folder $QA_DATA.

    SFT and RL get only questions that the teacher can answer from what its searches show. The result has the scores of
    guessing on the test questions.
    """

    @property
    def product(self) -> Path:
        return self.folder / "data"

    def command(self) -> list[str]:
        return ["split", f"test={TEST_SIZE}", f"dev={DEV_SIZE}", f"sft={SFT_SIZE}", *SOURCES]

    def run(self) -> Result:
        self.product.mkdir(exist_ok=True)
        shutil.copyfile(_data() / "corpus.jsonl", self.product / "corpus.jsonl")
        task = load_task(task_file("real"))

        splits: dict[str, list[Instance]] = {"test": [], "dev": [], "sft": [], "rl": []}
        for source in SOURCES:
            questions = _shuffled(source)
            splits["test"] += questions[:TEST_SIZE]
            splits["dev"] += questions[TEST_SIZE : TEST_SIZE + DEV_SIZE]
            rest = questions[TEST_SIZE + DEV_SIZE :]
            won = {episode.instance for episode in lessons.play(task, rest, len(rest), 0, 0) if episode.success}
            answerable = [question for question in rest if question["id"] in won]
            splits["sft"] += answerable[:SFT_SIZE]
            splits["rl"] += answerable[SFT_SIZE:]
        for name, questions in splits.items():
            (self.product / f"{name}.jsonl").write_text("".join(json.dumps(question) + "\n" for question in questions))
        floor = [rounded(guesses.guessed(guesses.names, Question.of(own), "squad")["f1"]) for own in splits["test"]]
        return {"sizes": {name: len(questions) for name, questions in splits.items()}, "f1_floor": floor}


@dataclass(frozen=True)
class Unguessable(Stage):
    """The RL questions whose answer is not yes, no or a part of the question. The others reward mostly luck."""

    @property
    def product(self) -> Path:
        return self.folder / "rl.jsonl"

    def command(self) -> list[str]:
        return ["unguessable", "rl.jsonl"]

    def questions(self) -> Iterable[Instance]:
        return read_questions(SPLITS.product / "rl.jsonl")

    def run(self) -> Result:
        kept = []
        for question in self.questions():
            answer = _normalized(question["answers"][0])
            if answer not in ("yes", "no") and answer not in _normalized(question["question"]):
                kept.append(json.dumps(question) + "\n")
        self.product.write_text("".join(kept))
        return {"size": len(kept)}


@dataclass(frozen=True)
class AllUnguessable(Unguessable):
    """The same, with the questions that the teacher cannot answer."""

    def command(self) -> list[str]:
        return ["unguessable", "all"]

    def questions(self) -> Iterable[Instance]:
        taught = {question["question"] for question in read_questions(SPLITS.product / "sft.jsonl")}
        rest = (question for source in SOURCES for question in _shuffled(source)[TEST_SIZE + DEV_SIZE :])
        return [question for question in rest if question["question"] not in taught]


def _normalized(text: str) -> str:
    return " ".join(squad_words(text))


def _data() -> Path:
    if "QA_DATA" not in os.environ:
        sys.exit(f"Set QA_DATA to the folder that holds corpus.jsonl and {SOURCES}.")
    return Path(os.environ["QA_DATA"])


def _shuffled(source: str) -> list[Instance]:
    """Each distinct question once, in the order of its text's hash."""
    questions = [question for name in SOURCES[source] for question in read_questions(_data() / name)]
    distinct = {_normalized(question["question"]): question for question in questions}
    in_order = [distinct[text] for text in sorted(distinct, key=lambda text: hashlib.sha256(text.encode()).digest())]
    keys = ("question", "answers", "supporting")
    return [{"id": f"{source}-{question['id']}", **{key: question[key] for key in keys}} for question in in_order]


SPLITS = Splits("real/splits")
SFT = Warmup("real/sft", "real", "--steps 150 --batch-size 2 --lr 2e-4 --bf16", SMOLLM2, needs=(SPLITS,))


def trained(name: str, questions: Unguessable, batch_size: int, rollouts: int, rate: str, steps: int) -> Train:
    overrides = (
        f"+ext=agentic_rag data.train_files={questions.product} data.train_batch_size={batch_size} "
        f"actor_rollout_ref.rollout.n={rollouts} actor_rollout_ref.actor.use_kl_loss=false "
        f"actor_rollout_ref.actor.optim.lr={rate} {IN_BF16} trainer.total_training_steps={steps} trainer.save_freq=10"
    )
    return Train(f"real/{name}", "real", SFT, overrides, needs=(SPLITS, questions))


RL = trained("rl", Unguessable("real/unguessable", needs=(SPLITS,)), 8, 8, "1e-5", 60)
RL_ALL = trained("rl-all", AllUnguessable("real/all-unguessable", needs=(SPLITS,)), 16, 4, "2e-5", 30)


def scored(name: str, model: Stage | str, split: str = "test", mode: str = "agent", **keys: Any) -> Score:
    settings = {"env": {"questions": f"{SPLITS.product}/{split}.jsonl", "mode": mode}, **keys}
    return Score(f"real/{name}-{split}", "real", model, "f1", settings, 16, "bfloat16", needs=(SPLITS,))


TESTS = {
    "untrained": scored("untrained", SMOLLM2, prompt="full"),
    "plain RAG": scored("plain-rag", SMOLLM2, mode="plain_rag", prompt="full", max_turns=1),
    "sft": scored("sft", SFT),
    "rl": scored("rl", RL),
    "rl-all": scored("rl-all", RL_ALL),
}
DEVELOPMENT = [scored("sft", SFT, "dev"), scored("rl", RL, "dev"), scored("rl-all", RL_ALL, "dev")]
STAGES = [SPLITS, SFT, RL, RL_ALL, *DEVELOPMENT, *TESTS.values()]
