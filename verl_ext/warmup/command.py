"""The command line of `verl-ext warmup`."""

import argparse
import random
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from ragen_tasks.episode import Task, Transcript
from ragen_tasks.errors import InputError, needing_extra
from ragen_tasks.settings.keys import Settings, key
from ragen_tasks.spec import TaskSpec, load_spec
from ragen_tasks.utils.atomic import new_folder
from verl_ext.processors import copy_processor

Lessons = list[tuple[TaskSpec, list[Transcript]]]


class _Numbers(Settings):
    """The flags that take a number."""

    episodes: PositiveInt | None = key("for each task (default: one an instance, or all in --from)", default=None)
    mistakes: float = key("the teacher's chance of random moves or an early answer", default=0, ge=0, le=1)
    steps: PositiveInt = key("updates of the weights", default=500)
    batch_size: PositiveInt = key("episodes a step", default=16)
    lr: PositiveFloat | None = key("the peak rate (default: 4e-3 for a new model, otherwise 2e-5)", default=None)
    width: int = key("of a new model", default=64, gt=0, multiple_of=8)
    layers: PositiveInt = key("of a new model", default=3)
    rope_theta: PositiveFloat = key("of a new model", default=100.0)
    position_gaps: float = key("the chance that positions skip ahead at a token", default=0, ge=0, le=0.5)
    seed: NonNegativeInt = key("of the teacher, the batches and a new model", default=0)


def add_command(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "warmup",
        help="teach a model the actions before RL",
        description="Fine-tune a model on a scripted teacher's episodes of the tasks' training instances, or on the "
        "successful episodes of a run.",
    )
    parser.add_argument("tasks", nargs="+", help="task names or YAML files")
    parser.add_argument("-o", "--out", type=Path, help="a new folder for the model")
    parser.add_argument("--model", help="the model to start from (default: a new tiny one, with its own tokenizer)")
    parser.add_argument(
        "--from",
        dest="source",
        type=Path,
        metavar="RUN",
        help="an evaluation, an entry, a training run or a file of --write-episodes, in place of the teacher",
    )
    parser.add_argument("--write-episodes", type=Path, metavar="FILE", help="a new JSONL file of prompts and replies")
    parser.add_argument("--train-file", type=Path, metavar="FILE", help="questions or levels, in place of the task's")
    for name, field in _Numbers.model_fields.items():
        default = "" if field.default is None else f" (default: {field.default})"
        parser.add_argument(f"--{name.replace('_', '-')}", default=field.default, help=f"{field.description}{default}")
    parser.add_argument("--optimizer", choices=("adamw", "muon"), help="default: muon for a new model, otherwise adamw")
    parser.add_argument("--device", help="a torch device (default: cuda if there is one)")
    parser.add_argument("--bf16", action="store_true", help="mixed precision on a CPU too, for one that has AMX")
    parser.add_argument("--trust-remote-code", action="store_true", help="for a model that brings its own code")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    vars(args).update(_Numbers.parse({name: getattr(args, name) for name in _Numbers.model_fields}, "warmup"))
    if not (args.out or args.write_episodes):
        raise InputError("Give --out for a model, --write-episodes for the episodes, or both.")
    if args.train_file and len(args.tasks) > 1:
        raise InputError("--train-file replaces one task's instances. Name one task.")
    if args.source and (args.train_file or args.mistakes):
        raise InputError("--train-file and --mistakes are for the teacher, which --from replaces. Leave them out.")
    if not args.out:
        _teach(args)
        return
    with new_folder(args.out) as draft, needing_extra("hf"):
        _clone(args, draft)
    print(f"Wrote {args.out}.")


def _teach(args: argparse.Namespace) -> Lessons:
    from verl_ext.warmup import lessons

    taught = []
    for spec in [load_spec(name) for name in args.tasks]:
        task = spec.open()
        if args.source:
            taught.append((spec, _recorded(task, args)))
            continue
        instances = task.read_instances(args.train_file) if args.train_file else task.instances("train")
        usable = -(-args.steps * args.batch_size // len(args.tasks)) if args.out else len(instances)
        played = lessons.play(task, instances, args.episodes or min(len(instances), usable), args.mistakes, args.seed)
        taught.append((spec, _finished(spec.task, played)))
    if args.write_episodes:
        lessons.write(args.write_episodes, [transcript for _, played in taught for transcript in played])
    return taught


def _recorded(task: Task, args: argparse.Namespace) -> list[Transcript]:
    from ragen_tasks.recorded import successful_episodes

    name, (transcripts, unsuccessful, validation) = task.spec.task, successful_episodes(args.source, task)
    if len(args.tasks) > 1 and transcripts[0].task != name:
        raise InputError(f"{args.source} has no episodes of {name}, only of {transcripts[0].task}. Name one task.")
    print(
        f"{name}: {len(transcripts)} successful episodes of {transcripts[0].task}. "
        f"Left out: {validation} on validation instances, and {unsuccessful} unsuccessful."
    )
    if args.episodes and args.episodes < len(transcripts):
        return random.Random(args.seed).sample(transcripts, args.episodes)
    return transcripts


def _finished(task: str, played: list[Transcript]) -> list[Transcript]:
    finished = [transcript for transcript in played if transcript.stop_reason]
    if not finished:
        raise InputError(
            f"{task}: the teacher could win none of {len(played)} episodes from what its context showed. On questions, "
            "check that a search finds passages that hold the answers, and that max_turns and the memory allow it."
        )
    won = sum(transcript.success for transcript in finished)
    print(f"{task}: the teacher won {won / len(played):.1%} of {len(played)} episodes.")
    if left_out := len(played) - len(finished):
        print(f"{task}: {left_out} are left out, since it could not win them from what its context showed.")
    return finished


def _clone(args: argparse.Namespace, folder: Path) -> None:
    import torch

    from verl_ext.warmup import cloning, tiny
    from verl_ext.warmup.cloning import position_gaps

    torch.manual_seed(args.seed)
    loaded = cloning.load(args.model, args.trust_remote_code) if args.model else None  # first, since it may fail
    taught = _teach(args)
    if loaded:
        model, tokenizer = loaded
        copy_processor(args.model, folder, download=hasattr(model.config, "vision_config"))
    else:
        tokenizer = tiny.new_tokenizer([transcript for _, played in taught for transcript in played])
        context = max(spec.max_context_tokens for spec, _ in taught)
        model = tiny.new_model(tokenizer, args.width, args.layers, context, args.rope_theta)

    rows = []
    for spec, played in taught:
        packed = [cloning.to_row(transcript, spec, tokenizer) for transcript in played]
        if not (own := [row for row, _ in packed if row.loss_mask.any()]):
            raise InputError(f"{spec.task}: no turn of the episodes fits. Raise max_tokens or max_context_tokens.")
        if cut := sum(not whole for _, whole in packed):
            print(f"{spec.task}: {cut} episodes end early, at the task's max_tokens or max_context_tokens.")
        rows += own
    model.to(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    rate, optimizer = (2e-5, "adamw") if loaded else (4e-3, "muon")
    muon = (args.optimizer or optimizer) == "muon"
    with position_gaps(model, args.position_gaps):
        loss = cloning.fit(model, rows, args.steps, args.batch_size, args.lr or rate, muon, args.seed, args.bf16)
    print(f"{model.num_parameters():,} parameters; the loss ends at {loss:.4f} nats a token.")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
