"""SmolLM2-135M-Instruct learns to answer XQuAD's questions by RL: as plain RAG, and as a search agent.

    QA_DATA=FOLDER python benchmarks/learning/run.py 'xquad/*' --results outputs/results

The folder holds xquad.en.json, from github.com/google-deepmind/xquad. If it has a corpus.jsonl, that is searched too.
"""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from stages import IN_BF16, SMOLLM2, Result, Score, Stage, Train, Warmup, qa_data, rounded, task_file

from ragen_tasks import load_task
from ragen_tasks.data.cutting import as_words, pieces
from ragen_tasks.envs.qa.scores import answer_scores
from ragen_tasks.episode import Episode, Transcript
from ragen_tasks.episode.policy import Reply, Script
from ragen_tasks.results.spool import Spool
from ragen_tasks.retrieval import open_corpus
from ragen_tasks.utils.threads import run_blocking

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
        result, played = super().run(), self.results().played(self.tasks, Spool())
        episodes = [(own, played.instances[own.instance]["answers"]) for own in played.transcripts]
        passages = [answer_scores(_passage(own), gold, "squad") for own, gold in episodes]
        return result | {
            "contains": [int(answer_scores(own.answer, gold, "squad")["contains"]) for own, gold in episodes],
            "in_view": rounded(fmean(scores["contains"] for scores in passages)),
        }


@dataclass(frozen=True)
class OwnAnswers(Score):
    """Episodes that teach the form alone: search for the question, and conclude what the model says as plain RAG."""

    @property
    def turns(self) -> Path:
        return self.product / "turns.jsonl"

    def command(self) -> list[str]:
        return [*super().command(), "--samples", json.dumps({self.tasks: list(range(0, 16 * 48, 48))})]

    def run(self) -> Result:
        result, played = super().run(), self.results().played(self.tasks, Spool())
        task = load_task(task_file("xquad_agent"))
        with self.turns.open("w") as file:
            for own in played.transcripts:
                episode = task.start(instance := played.instances[own.instance])
                first_line = (own.answer or "").partition("\n")[0]
                for reply in f"<search> {instance['question']}</search>", f"<conclusion> {first_line}</conclusion>":
                    file.write(taught_turn(episode, reply))
        return result


def taught_turn(episode: Episode, reply: str, prompt_tokens: int | None = None) -> str:
    """Play the reply, and give its line for `verl-ext warmup --from`. `compact` takes its cue from `prompt_tokens`."""
    turn = {"prompt": episode.messages(), "completion": [{"role": "assistant", "content": reply}]}
    run_blocking(episode.take_turn(Reply(reply, prompt_tokens), Script(())))
    return json.dumps({"instance": episode.transcript.instance, **turn}) + "\n"


def _passage(episode: Transcript) -> str:
    searched = [turn.observation or "" for turn in episode.turns if "search" in turn.actions]
    return " ".join([episode.prompt.rpartition("Question:")[0], *searched])


SPLITS = Splits("xquad/splits")
SEEDS = (0, 1, 2)
#: What the ablations add to the command.
VARIANTS = {
    "default": "",
    "no-process-rewards": "ext.rewards.format=0 ext.rewards.retrieval=0 ext.rewards.memory=0",
    "no-rejection": "ext.rejection.rule=none",
}
#: Two runs then fit in 20 GB.
SMALL_PASSES = "actor_rollout_ref.actor.ppo_max_token_len_per_gpu=1280"


def recipe(steps: int) -> str:
    return (
        "+ext=agentic_rag data.train_batch_size=8 actor_rollout_ref.rollout.n=8 "
        f"actor_rollout_ref.actor.use_kl_loss=false actor_rollout_ref.actor.optim.lr=2e-5 {IN_BF16} "
        f"trainer.total_training_steps={steps} trainer.save_freq=20"
    )


def scored(name: str, model: Stage | str, split: str, task: str = "xquad", **keys: Any) -> Answers:
    settings = {"env": {"questions": f"{SPLITS.product}/{split}.jsonl"}, **keys}
    return Answers(f"xquad/{name}-{split}", task, model, "f1", settings, 16, "bfloat16", needs=(SPLITS,))


RL = Train("xquad/rl", "xquad", SMOLLM2, recipe(80), needs=(SPLITS,))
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

# Examples give the agent no start: it searches again where it should answer.
ON_TRAINING = {"env": {"questions": f"{SPLITS.product}/rl.jsonl"}, "max_tokens": 24}
SFT = "--steps 8 --batch-size 2 --lr 1e-4 --bf16"


def form(experiment: str) -> Warmup:
    """Each experiment has its own, since bf16 gives other weights on another machine."""
    own = OwnAnswers(f"xquad/{experiment}/own", "xquad", SMOLLM2, "f1", ON_TRAINING, 16, "bfloat16", needs=(SPLITS,))
    return Warmup(f"xquad/{experiment}/form", "xquad_agent", f"--from {own.turns} {SFT}", SMOLLM2, needs=(SPLITS, own))


FORM = form("agent")
TAUGHT = Warmup("xquad/agent/taught", "xquad_agent", f"--episodes 16 {SFT}", SMOLLM2, needs=(SPLITS,))
AGENT = Train("xquad/agent/rl", "xquad_agent", FORM, recipe(50), needs=(SPLITS,))
AGENT_TESTS = {
    "untrained, with 2 examples": scored("agent/examples-2", SMOLLM2, "test", "xquad_agent", num_fewshot=2),
    "SFT on the form": scored("agent/form", FORM, "test", "xquad_agent"),
    "SFT on 16 gold answers": scored("agent/taught", TAUGHT, "test", "xquad_agent"),
    "rl": scored("agent/rl", AGENT, "test", "xquad_agent"),
}


def ablated(variant: str, seed: int) -> Answers:
    seeds = f"data.seed={seed} actor_rollout_ref.rollout.seed={seed}"
    overrides = f"{recipe(20)} {SMALL_PASSES} {seeds} {VARIANTS[variant]}"
    name = f"ablations/{seed}/{variant}"
    trained = Train(f"xquad/{name}", "xquad_agent", form("ablations"), overrides, needs=(SPLITS,))
    return scored(name, trained, "test", "xquad_agent")


STAGES = [SPLITS, RL, *DEVELOPMENT, *TESTS.values()]
STAGES += [scored(model.name.removeprefix("xquad/"), model, "dev", "xquad_agent") for model in (FORM, AGENT)]
STAGES += [*AGENT_TESTS.values(), *(ablated(variant, seed) for seed in SEEDS for variant in VARIANTS)]
