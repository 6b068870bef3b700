"""From lm-eval's output to an entry."""

from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from ragen_tasks.episode import Transcript
from ragen_tasks.errors import InputError, suggest
from ragen_tasks.leaderboard.entry import (
    ENTRY_FILE,
    FORMAT_VERSION,
    FREE_GEN_KWARGS,
    MAX_ROLLOUTS,
    Aids,
    Entry,
    Model,
    Sampling,
    StoredEpisode,
    TaskResult,
    read_episodes,
    write_episodes,
)
from ragen_tasks.leaderboard.protocol import Protocol, protocol_of
from ragen_tasks.leaderboard.verify import check_catalogue, check_protocol, check_scores, replay_task, stored
from ragen_tasks.migrations.prompts import has_first_prompts
from ragen_tasks.results import privacy
from ragen_tasks.results.lm_eval_output import Results, results_files
from ragen_tasks.results.marks import ADVICE, GRAVE, aids_in_words, imposed_in, imposed_in_words
from ragen_tasks.results.played import Played
from ragen_tasks.utils.atomic import check_unused, new_folder, os_errors_as

#: Values in --gen_kwargs that change nothing.
_NEUTRAL = {"top_p": (1,), "top_k": (0, -1), "min_p": (0,), "repetition_penalty": (1,)}


class Claims(NamedTuple):
    """What only the submitter knows."""

    name: str
    model: str | None = None
    revision: str | None = None
    trained_on: Sequence[str] | None = None  # tasks, or "none" or "all"
    note: str | None = None


def submit(path: Path, out: Path, claims: Claims, tasks: Sequence[str] = ()) -> tuple[Entry, list[str]]:
    """Write the entry for one run, after replaying it. Also gives what the submitter should be told."""
    check_unused(out)
    results = _one_run(path)
    protocols = _protocols(results, tasks)
    private = privacy.private_texts(results.arguments("model_args") | results.arguments("gen_kwargs"), results.path)
    model, sampling = _model(results, claims), _sampling(results)
    trained = _trained_on(claims.trained_on, protocols)
    about = {
        "format_version": FORMAT_VERSION,
        "name": claims.name,
        "note": claims.note,
        "date": results.date,
        "software": {"ragen-agent-eval": version("ragen-agent-eval"), "lm-eval": results.lm_eval_version},
    }
    if any(text in said for text in private for said in (claims.name, claims.note or "", model.name)):
        raise InputError("--name, --model or --note holds a key, address or path from --model_args. Leave that out.")

    scored, remarks = {}, list[str]()
    with os_errors_as(f"Cannot write to {out}"), new_folder(out) as draft:
        for task, name in protocols.items():
            write_episodes(draft, name, _episodes(results, task, private, remarks))
            scored[name] = _task(results, task, name, trained[task], draft, remarks)
        values = {**about, "model": model, "sampling": sampling, "command": "", "tasks": scored}
        entry = Entry.parse(values, "The entry")
        entry = entry.model_copy(update={"command": entry.own_command()})
        (draft / ENTRY_FILE).write_bytes(entry.model_dump_json(indent=2).encode() + b"\n")
    if claims.trained_on is None:
        remarks.append("The entry does not say if the model was trained on these tasks. --trained-on does.")
    return entry, remarks


def _one_run(path: Path) -> Results:
    files = results_files(path)
    if not files:
        raise InputError(f"{path} holds no results_DATE.json. Give the --output_path of `lm_eval --log_samples`.")
    if len(files) > 1:
        raise InputError(f"{path} holds {len(files)} runs, and an entry is one. Name its file:\n" + _lines(files))
    return Results(files[0])


def _protocols(results: Results, asked: Sequence[str]) -> dict[str, str]:
    """The protocol of each task to submit. All refusals come at once, before anything is replayed."""
    if not results.records:
        raise InputError(f"{results.path} holds no multi-turn task. `ragen-tasks list` shows them.")
    protocols: dict[str, str] = {}
    faults = []
    for task in asked or results.records:
        try:
            if task not in results.records:
                raise InputError(f"--tasks: the run has no {task!r}. {suggest(task, results.records)}")
            name = protocol_of(task, results.records[task]["settings"])
            _check_departures(task, results.records[task])
            if name in protocols.values():
                raise InputError(f"{task} plays {name}, as another task of the run does.")
            protocols[task] = name
        except InputError as error:
            faults.append(error)
    if faults:
        rest = f"\nTo submit the others, add --tasks {','.join(protocols)}." if protocols else ""
        raise InputError(f"{results.path} cannot be an entry:\n{_lines(faults)}{rest}")
    return protocols


def _check_departures(task: str, record: Mapping[str, Any]) -> None:
    """Those that are no settings of the task."""
    departures = record["departures"]
    if "limit" in departures:
        raise InputError(
            f"{task} was run with --limit or --samples, on {departures['limit']['used']} instances. An entry needs "
            """them all; to save time, lower the rollouts with --metadata '{"ragen": {"rollouts": 1}}'."""
        )
    if "system_instruction" in departures:
        raise InputError(f"{task} was run with --system_instruction, which changes the prompt. Leave it out.")
    if "server_context" in departures:
        raise InputError(
            f"{task}: the server's context was smaller than the task's, which ended episodes early. Run it again with "
            f"{record['settings']['max_context_tokens']} tokens for each request; --use_cache keeps the other calls."
        )
    if record["settings"]["rollouts"] > MAX_ROLLOUTS:
        raise InputError(f"{task} has {record['settings']['rollouts']} rollouts. An entry holds up to {MAX_ROLLOUTS}.")
    for setting, change in departures.items():
        group, _, key = setting.partition(".")
        if group == "gen_kwargs" and key not in FREE_GEN_KWARGS and change["used"] not in _NEUTRAL.get(key, ()):
            raise InputError(
                f"{task} was run with {key} in --gen_kwargs, and the protocol fixes the sampling. Leave it out; "
                f"an entry may set {', '.join(FREE_GEN_KWARGS)}."
            )


def _model(results: Results, claims: Claims) -> Model:
    given, config = results.arguments("model_args"), results.config
    arguments = privacy.public_arguments(given, results.path)
    revision = claims.revision or config.get("model_sha") or arguments.get("revision")
    if config.get("model_sha") and "pretrained" in arguments:  # a branch moves, so the command names the commit
        arguments["revision"] = config["model_sha"]
    # Given a model object, lm-eval records its name or folder in the place of the backend's.
    backend = privacy.public_arguments({"backend": config.get("model", "")}, results.path)["backend"]
    name = claims.model or privacy.public_model_name(given, results.path) or claims.name
    return Model.parse(
        {"name": name, "revision": revision and str(revision), "backend": backend, "arguments": arguments},
        "--name, --model or --revision",
    )


def _sampling(results: Results) -> Sampling:
    config = results.config
    gen_kwargs = {key: value for key, value in results.arguments("gen_kwargs").items() if key in FREE_GEN_KWARGS}
    values = {
        "seeds": [config.get(f"{name}_seed") for name in ("random", "numpy", "torch", "fewshot")],
        "batch_size": config.get("batch_size") and str(config["batch_size"]),
        "gen_kwargs": privacy.public_arguments(gen_kwargs, results.path),
    }
    return Sampling.parse(values, str(results.path))


def _trained_on(claimed: Sequence[str] | None, protocols: Mapping[str, str]) -> dict[str, bool | None]:
    if claimed is None:
        return dict.fromkeys(protocols)
    choices = {*protocols, *protocols.values(), "none", "all"}
    if unknown := [name for name in claimed if name not in choices]:
        raise InputError(f"--trained-on: the entry has no task {unknown[0]!r}. {suggest(unknown[0], choices)}")
    return {task: bool({task, name, "all"} & set(claimed)) for task, name in protocols.items()}


def _episodes(results: Results, task: str, private: Sequence[str], remarks: list[str]) -> Iterator[StoredEpisode]:
    masked = 0
    for sample in results.samples(task):
        for transcript in sample.rollouts:
            if transcript.stop_reason is None:
                path = results.samples_file(task)
                raise InputError(f"{path} holds an episode that has not ended. Use the file as lm-eval wrote it.")
            masked += _mask(transcript, private)
            yield stored(transcript)
    if masked:
        remarks.append(f"{task}: {masked} replies held a key, address or path from the run's arguments. It is now ***.")


def _task(
    results: Results, task: str, name: str, trained_on: bool | None, draft: Path, remarks: list[str]
) -> TaskResult:
    """Replay the episodes that were written into the draft."""
    record, place = results.records[task], str(results.samples_file(task))
    settings, departures = record["settings"], record["departures"]
    data_dir = (settings.get("env") or {}).get("data_dir")
    protocol = Protocol(name, data_dir if data_dir and Path(data_dir).is_dir() else None)
    # A task of another name may count its versions itself.
    base_version = record.get("base_version", protocol.spec.version - has_first_prompts(settings))
    played_version = settings["version"] if task == name else base_version
    protocol = protocol.at_version(played_version)
    check_catalogue(protocol, record["resources"].get("catalogue"), f"{results.path}: {task}")
    if name != task:
        remarks.append(f"{task} was run with the settings of {name}, and is entered as that.")

    episodes, example_tokens = ((place, one) for _, one in read_episodes(draft, name)), record.get("example_tokens", 0)
    if settings.get("num_fewshot") and "example_tokens" not in record:
        raise InputError(f"{task}: this run's examples were charged to the task's budget. Run it again.")
    played = replay_task(protocol, settings["rollouts"], episodes, example_tokens=example_tokens)
    aids = {key: settings[key] for key in Aids.model_fields if settings.get(key)}
    _check_run(results, task, played, remarks)

    result = TaskResult(
        version=protocol.spec.version,
        digest=protocol.digest,
        catalogue=protocol.catalogue,
        rollouts=settings["rollouts"],
        temperature=departures.get("temperature", {}).get("used", settings["temperature"]),
        max_tokens=settings["max_tokens"],
        prompt_format=record.get("prompt_format"),
        imposed=imposed_in(record),
        aids=Aids.parse(aids | ({"examples": "YOUR_EXAMPLES"} if "examples" in aids else {}), task),
        example_tokens=example_tokens,
        trained_on=trained_on,
        scores=played.scores(),
    )
    check_protocol(protocol, result, f"{results.path}: {task}")
    marks = played.marks(result.temperature)
    if grave := next((mark for mark in GRAVE if mark in marks), None):
        raise InputError(f"{task}: {marks[grave]}. {ADVICE[grave]}")
    notes = [*aids_in_words(example_tokens, result.aids.prefill), *imposed_in_words(result.imposed), *marks.values()]
    remarks += [f"{name} is marked: {note}." for note in notes]
    return result


def _mask(transcript: Transcript, private: Sequence[str]) -> int:
    """Blank out private text that a server echoed. Should that change the game, replay refuses the episode."""
    replies = [turn.reply for turn in transcript.turns]
    for text in private:
        for number, turn in enumerate(transcript.turns):
            transcript.amend(number, reply=turn.reply.replace(text, "***"), kept=turn.kept.replace(text, "***"))
    return sum(turn.reply != reply for turn, reply in zip(transcript.turns, replies, strict=True))


def _check_run(results: Results, task: str, played: Played, remarks: list[str]) -> None:
    """Replay must give what lm-eval reported, and the backend must not have narrowed the task."""
    record, replayed, reported = results.records[task], played.scores(), results.scores(task)
    allowed = record["settings"]["max_context_tokens"]
    held = record["departures"].get("max_context_tokens", {}).get("used", allowed)
    if held < allowed and replayed["overflow_rate"]:
        raise InputError(
            f"{task}: the backend held {held} tokens of the task's {allowed}, which ended episodes early. "
            f"Run it again with max_length={allowed + record.get('example_tokens', 0)} in --model_args."
        )
    if failed := round(replayed["failure_rate"] * len(played.episodes)):
        remarks.append(
            f"{played.task}: {failed} episodes met an infrastructure error. lm-eval left them out, and an entry counts "
            "them as losses. A second run with the same --use_cache plays just those."
        )
    elif "success_rate" in reported:  # it is not under --predict_only
        both = {metric: score for metric, score in reported.items() if metric in replayed}
        check_scores(both, replayed, f"{results.path}: {task}")


def _lines(items: Sequence[object]) -> str:
    return "\n".join(f"  {item}" for item in items)
