"""A person plays an episode, and sees what a model would."""

import re
from contextlib import suppress
from functools import partial

from ragen_tasks.episode import Episode, Format, Instance, Policy, Reply, Task, rollout
from ragen_tasks.episode.encoding import Prompt
from ragen_tasks.user_code.processes import ending_cleanly
from ragen_tasks.utils.threads import on_calling_thread, run_blocking


class _Person(Policy):
    async def reply(self, prompt: Prompt, episode: Episode) -> Reply:
        turns = episode.transcript.turns
        if episode.agent:
            print(*(f"[{message['role']}] {message['content']}" for message in prompt.messages), sep="\n")
            return Reply(await on_calling_thread(partial(input, "\n> ")))
        if not turns and episode.transcript.system:
            print(f"[system] {episode.transcript.system}\n")
        print(turns[-1].observation if turns else episode.transcript.prompt)
        if not turns and prompt.tools:
            tools = (episode.format.tools[schema["function"]["name"]] for schema in prompt.tools)
            print("\n(To call a tool, type its name and its arguments.)")
            print(*(f"  {tool.name} {tool.placeholder}: {tool.description}" for tool in tools), sep="\n")
        if not turns and episode.format.main_tool.example is not None:
            print("\n(You may type the actions alone. End the input, or press Ctrl-C, to stop.)")
        elif turns and (gone := turns[-1].popped + len(turns[-1].dropped)):
            print(f"\n(Earlier turns that have left the context: {gone}.)")
        elif turns and turns[-1].popped_result:
            print("\n(The latest result has left the context.)")
        line = await on_calling_thread(partial(input, "\n> "))
        return Reply(line if episode.asked else _as_reply(line, episode.format))


def play(task: Task, instance: Instance, number: int) -> None:
    """Play rollout `number` of an instance in the terminal."""
    episode = task.episode(instance, number)
    with suppress(EOFError, KeyboardInterrupt), ending_cleanly():
        run_blocking(rollout(episode, _Person()))
    transcript = episode.transcript
    if not episode.done:
        print("\nStopped.")
        return
    if transcript.turns:
        print(transcript.turns[-1].observation)
    verdict = transcript.failure or ("Success" if transcript.success else "No success")
    print(f"\n{verdict}. Turns: {len(transcript.turns)}. Score: {transcript.score:g}.")


def _as_reply(line: str, syntax: Format) -> str:
    """A game's moves may be typed without tags, and apart by commas or spaces."""
    tool, (name, _, arguments) = syntax.main_tool, line.strip().partition(" ")
    if any(schema["function"]["name"] == name for schema in syntax.schemas()):
        return syntax.write(name, arguments)
    if tool.example is None or any(f"<{tag}>" in line for tag in syntax.tags):
        return line
    is_one_word = line.strip().casefold() in (choice.casefold() for choice in tool.choices)
    if not tool.choices or is_one_word or (tool.separator and tool.separator in line):
        return syntax.write(tool.name, line)
    has_spaces = any(" " in choice for choice in tool.choices)
    return syntax.write(tool.name, *(line.split(",") if has_spaces else re.split(r"[,\s]+", line)))
