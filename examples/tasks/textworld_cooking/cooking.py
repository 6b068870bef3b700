"""TextWorld's cooking games as a Gymnasium environment. It needs `pip install textworld`."""

import re
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium
import textworld
from textworld.challenges import cooking

#: The interpreter also has commands that write files or restart the game, and chains commands at "then" or a stop.
COMMAND = re.compile(
    r"(?!.*\bthen\b)(look|inventory|go|examine|read|open|close|take|drop|put|insert|cook|slice|chop|dice|prepare|eat)"
    r"( [a-z-]{1,20}){0,9}"
)
_PARSER = threading.Lock()  # TextWorld has one for all its games, which is not safe for threads


class Cooking(gymnasium.Env[str, str]):
    """Find the cookbook and the ingredients in a house, prepare the meal, and eat it. A win earns 1 in all."""

    def __init__(self, rooms: int = 12, ingredients: int = 5, games: str = "~/.cache/textworld-cooking") -> None:
        self.action_space = self.observation_space = gymnasium.spaces.Text(10_000)
        self._settings = {"recipe": ingredients, "take": ingredients, "go": rooms}
        self._folder, self._game = Path(games).expanduser() / f"{rooms}-rooms-{ingredients}-ingredients", None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        self.close()
        with _PARSER:
            infos = textworld.EnvInfos(score=True, max_score=True, won=True, description=True, extras=["walkthrough"])
            self._game = textworld.start(str(self._compiled(seed or 0)), request_infos=infos)
        state = self._game.reset()
        self._score, self._max_score = 0, state.max_score
        return _tidy(state.description), {"walkthrough": state["extra.walkthrough"]}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        command = " ".join(action.lower().removesuffix(".").split())
        if not COMMAND.fullmatch(command):
            return "That is no command of this game.", 0.0, False, False, {"valid": False}
        state, score, is_over = self._game.step(command)
        gain, self._score = score - self._score, score
        return _tidy(state.feedback), gain / self._max_score, is_over, False, {"success": bool(state.won)}

    def close(self) -> None:
        if self._game:
            self._game.close()
            self._game = None

    def _compiled(self, seed: int) -> Path:
        """A game takes seconds to make, so it is kept."""
        folder = self._folder / str(seed)
        if not folder.exists():
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
                options = textworld.GameOptions()
                options.seeds, options.path = seed, f"{scratch}/draft/game.z8"
                skills = {"open": True, "cook": True, "cut": True, "drop": False, "recipe_seed": 0, "split": None}
                textworld.generator.compile_game(cooking.make(self._settings | skills, options), options)
                with suppress(OSError):  # another process has made it meanwhile
                    Path(scratch, "draft").rename(folder)
        return folder / "game.z8"


def _tidy(text: str) -> str:
    """Without the interpreter's prompt and status line, and without blank lines."""
    return "\n".join(line.strip() for line in text.partition("\n>")[0].splitlines() if line.strip())
