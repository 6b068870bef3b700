"""SmolLM2-135M-Instruct answers three of XQuAD's questions at once, in a context that holds two passages."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from random import Random

from stages import SMOLLM2, Result, Score, Stage, Train, Warmup, task_file
from xquad import SMALL_PASSES, SPLITS, recipe, taught_turn

from ragen_tasks import load_task
from ragen_tasks.episode import Episode, Instance, Task
from ragen_tasks.episode.encoding import encode_prompt

RULES = ("full", "compact", "stack")
PASSAGES_THAT_FIT = 2


@dataclass(frozen=True)
class Shuffled(Stage):
    """Neighbours in XQuAD share a passage, so one search would answer them all."""

    @property
    def product(self) -> Path:
        return self.folder / "data"

    def command(self) -> list[str]:
        return ["shuffle"]

    def run(self) -> Result:
        self.product.mkdir(exist_ok=True)
        for name in "rl.jsonl", "dev.jsonl", "test.jsonl":
            lines = (SPLITS.product / name).read_text().splitlines(keepends=True)
            (self.product / name).write_text("".join(Random(0).sample(lines, len(lines))))
        return {}


@dataclass(frozen=True)
class Lessons(Stage):
    """A scripted teacher's episodes, on training instances whose gold answers its searches bring into view."""

    rule: str
    episodes: int

    @property
    def product(self) -> Path:
        return self.folder / "turns.jsonl"

    def command(self) -> list[str]:
        return ["teach", self.rule, str(self.episodes)]

    def run(self) -> Result:
        from transformers import AutoTokenizer

        task, tokenizer = load_task(task_file(f"joined_{self.rule}")), AutoTokenizer.from_pretrained(SMOLLM2)
        answerable = (instance for instance in task.instances("train") if _is_answerable(task, instance))
        with self.product.open("w") as file:
            for instance in islice(answerable, self.episodes):
                episode = task.start(instance)
                for reply in self._replies(episode, instance):
                    prompt = encode_prompt(episode.messages(), tokenizer, {})
                    file.write(taught_turn(episode, reply, len(prompt.ids)))
        return {}

    def _replies(self, episode: Episode, instance: Instance) -> Iterator[str]:
        """Search for each question in turn, and note its answer. Under `full`, stop before the context overflows."""
        parts, answers, unsaid = instance["objectives"], [], ""
        for number, part in enumerate(parts[: PASSAGES_THAT_FIT if self.rule == "full" else None], 1):
            yield f"{unsaid}<search> {part['question']}</search>"
            answers.append(part["answers"][0])
            note = f"Answer {number}: {answers[-1]}"
            unsaid = f"{note}\n"
            if episode.asked:
                notes = [f"Answer {place}: {answer}" for place, answer in enumerate(answers, 1)]
                note = "\n".join(notes)
            if episode.asked or (self.rule == "stack" and number < len(parts)):
                yield f"<summary> {note}</summary>"
                unsaid = ""
        unread = ["unknown"] * (len(parts) - len(answers))
        yield f"{unsaid}<conclusion> {'; '.join([*answers, *unread])}</conclusion>"


def _is_answerable(task: Task, instance: Instance) -> bool:
    for part in instance["objectives"]:
        episode = task.start(instance)
        episode.step(f"<search> {part['question']}</search>")
        if part["answers"][0] not in episode.transcript.turns[-1].observation:
            return False
    return True


SHUFFLED = Shuffled("joined/questions", needs=(SPLITS,))
DATA = (SPLITS, SHUFFLED)


def taught(rule: str) -> Warmup:
    lessons = Lessons(f"joined/{rule}/lessons", rule, 96, needs=DATA)
    options = f"--from {lessons.product} --steps 96 --batch-size 2 --lr 2e-4 --bf16"
    return Warmup(f"joined/{rule}/sft", f"joined_{rule}", options, SMOLLM2, needs=(*DATA, lessons))


def trained(rule: str) -> Train:
    return Train(f"joined/{rule}/rl", f"joined_{rule}", taught(rule), f"{recipe(12)} {SMALL_PASSES}", needs=DATA)


def scored(model: Warmup | Train, split: str) -> Score:
    settings = {"env": {"questions": f"{SHUFFLED.product}/{split}.jsonl"}}
    return Score(f"{model.name}-{split}", model.tasks, model, "f1", settings, 16, "bfloat16", needs=DATA)


STAGES = [SHUFFLED, *(scored(taught(rule), "dev") for rule in RULES)]
STAGES += [scored(stage(rule), "test") for rule in RULES for stage in (taught, trained)]
