"""SmolLM2-135M-Instruct learns to answer XQuAD's questions from one search, by RL alone.

    QA_DATA=FOLDER python benchmarks/learning/run.py 'xquad/*' --results outputs/results

The folder holds xquad.en.json, from github.com/google-deepmind/xquad. If it has a corpus.jsonl, that is searched too.
"""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from stages import IN_BF16, SMOLLM2, Result, Score, Stage, Train, qa_data, rounded

from ragen_tasks.data.cutting import as_words, pieces
from ragen_tasks.envs.qa.scores import answer_scores
from ragen_tasks.results.spool import Spool
from ragen_tasks.retrieval import open_corpus

TEST_ARTICLES, DEV_ARTICLES, PASSAGE_CHARS = 13, 4, 400


@dataclass(frozen=True)
class Splits(Stage):
    """Test, development and training questions, split by article, and one corpus with the passages of all articles."""

    @property
    def product(self) -> Path:
        return self.folder / "data"

    def command(self) -> list[str]:
        return ["split", f"test={TEST_ARTICLES}", f"dev={DEV_ARTICLES}", f"chars={PASSAGE_CHARS}"]

    def run(self) -> Result:
        articles = json.loads(qa_data("xquad.en.json").read_bytes())["data"]
        articles.sort(key=lambda article: hashlib.sha256(article["title"].encode()).digest())
        held_out = TEST_ARTICLES + DEV_ARTICLES
        splits = {"test": articles[:TEST_ARTICLES], "dev": articles[TEST_ARTICLES:held_out], "rl": articles[held_out:]}
        rows = {name: [row for article in own for row in _questions(article)] for name, own in splits.items()}
        rows["corpus"] = [
            {"title": as_words(article["title"]), "text": piece}
            for article in articles
            for paragraph in article["paragraphs"]
            for piece in pieces(paragraph["context"], PASSAGE_CHARS)
        ]
        if (others := qa_data("xquad.en.json").with_name("corpus.jsonl")).exists():
            rows["corpus"] += [passage._asdict() for passage in open_corpus(others)]
        self.product.mkdir(exist_ok=True)
        for name, own in rows.items():
            (self.product / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
        sizes = {name: len(own) for name, own in rows.items()}
        return {"sizes": sizes, "test_articles": [len(_questions(article)) for article in splits["test"]]}


def _questions(article: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        {"id": own["id"], "question": own["question"], "answers": [answer["text"] for answer in own["answers"]]}
        for paragraph in article["paragraphs"]
        for own in paragraph["qas"]
    ]


@dataclass(frozen=True)
class Answers(Score):
    """Also whether each answer contains the gold one, which its form does not change; and whether the passage does."""

    def run(self) -> Result:
        result, played = super().run(), self.results().played("xquad", Spool())
        episodes = [(own, played.instances[own.instance]["answers"]) for own in played.transcripts]
        passages = [answer_scores(own.prompt.rpartition("Question:")[0], gold, "squad") for own, gold in episodes]
        return result | {
            "contains": [int(answer_scores(own.answer, gold, "squad")["contains"]) for own, gold in episodes],
            "in_view": rounded(fmean(scores["contains"] for scores in passages)),
        }


SPLITS = Splits("xquad/splits")
RL = Train(
    "xquad/rl",
    "xquad",
    SMOLLM2,
    "+ext=agentic_rag data.train_batch_size=8 actor_rollout_ref.rollout.n=8 actor_rollout_ref.actor.use_kl_loss=false "
    f"actor_rollout_ref.actor.optim.lr=2e-5 {IN_BF16} trainer.total_training_steps=80 trainer.save_freq=20",
    needs=(SPLITS,),
)


def scored(name: str, model: Stage | str, split: str, **keys: Any) -> Answers:
    settings = {"env": {"questions": f"{SPLITS.product}/{split}.jsonl"}, **keys}
    return Answers(f"xquad/{name}-{split}", "xquad", model, "f1", settings, 16, "bfloat16", needs=(SPLITS,))


DEVELOPMENT = [
    *(scored(f"examples-{count}", SMOLLM2, "dev", num_fewshot=count) for count in (0, 2, 4, 8)),
    scored("rl", RL, "dev"),
]
TESTS = {
    "untrained": scored("untrained", SMOLLM2, "test"),
    "untrained, with 8 examples": scored("examples-8", SMOLLM2, "test", num_fewshot=8),  # the best in DEVELOPMENT
    "untrained, with 64 tokens": scored("long", SMOLLM2, "test", max_tokens=64),  # since most replies are truncated
    "rl": scored("rl", RL, "test"),
}
STAGES = [SPLITS, RL, *DEVELOPMENT, *TESTS.values()]
