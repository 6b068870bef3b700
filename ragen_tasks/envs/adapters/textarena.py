"""Tasks of kind `textarena`: TextArena's games for one player."""

import re
from typing import Any, Literal

from ragen_tasks.envs.adapters.library import LibraryGame, LibrarySpec, LibraryTask, names_called
from ragen_tasks.envs.adapters.native import Intro, Move
from ragen_tasks.errors import InputError

#: What TextArena gives for a game that is lost by invalid moves, unless the game says otherwise.
FORFEIT_REWARD = -1.0

#: The games whose reward is a count. In all others a win is 1, and anything else less.
_COUNTING_GAMES = ("SetEnv", "KlondikeEnv")


class TextArenaSpec(LibrarySpec):
    """`env_id` is such as `Minesweeper-v0`."""

    kind: Literal["textarena"]

    @classmethod
    def refusal(cls, env_id: str) -> str | None:
        if not env_id.endswith("-train"):
            return None
        return (
            f"{env_id} differs only in how much history it shows, which `memory` decides here. "
            f"Use {env_id.removesuffix('-train')}, with `history: 0` for the latest board alone"
        )

    def open(self) -> "TextArenaTask":
        return TextArenaTask(self)


class TextArenaGame(LibraryGame):
    """Moves pass through the game's wrappers. Messages are read beneath them, since they repeat the whole history."""

    _draws_boards = False

    def reset(self, seed: int) -> Intro:
        import textarena

        self._env = self._wrapped = textarena.make(self._spec.env_id, **self._spec.env)
        while isinstance(self._env, textarena.Wrapper):
            self._env = self._env.env
        self._wrapped.reset(num_players=1, seed=seed)
        self.max_turns = self._env.state.max_turns
        rules, news, board = self._messages()
        return Intro(rules, news, board or None)

    def step(self, text: str) -> Move:
        errors = self._env.state.error_count
        is_over, info = self._wrapped.step(text)
        _, news, board = self._messages()
        reward, ending = self._ending() if is_over else (0.0, {})
        forfeited = bool(ending.get("invalid_move"))
        is_valid = not forfeited and self._env.state.error_count <= errors
        if is_valid and not (self._draws_boards or is_over):  # then its latest answer is all that shows the state
            news, board = "", news
        bracketed = re.search(r"\[[^\[\]]*\]", text)
        return Move(
            action=bracketed[0] if bracketed else text,
            is_valid=is_valid,
            feedback="\n".join(filter(None, [news, ending.get("reason")])),
            state=board or ("" if is_over else None),  # an older board would not show the last move
            reward=reward,
            is_over=is_over,
            info={**info, **ending, "success": reward >= 1 and not forfeited},
        )

    def _ending(self) -> tuple[float, dict[str, Any]]:
        """The reward, and what the game says of its end."""
        rewards, players = self._wrapped.close()
        reward, ending = rewards[0] if rewards else 0.0, players[0]
        if ending.get("invalid_move") and isinstance(reward, str):  # some games give the reason in the reward's place
            return FORFEIT_REWARD, {**ending, "reason": f"Invalid Move: {reward}"}
        return float(reward), ending

    def _messages(self) -> tuple[str, str, str | None]:
        """What the game has said since the last call: its rules, its other messages, and its latest board."""
        from textarena import GAME_ID, ObservationType

        rules, news, board = [], [], None
        for sender, message, kind in self._env.get_observation()[1]:
            if sender != GAME_ID or kind is ObservationType.PLAYER_ACTION:
                continue
            text = message.strip("\n")
            if kind is ObservationType.PROMPT:
                rules.append(text)
            elif kind is ObservationType.GAME_BOARD:
                board, self._draws_boards = text, True
            else:
                news.append(text)
        return "\n".join(rules), "\n".join(news), board


class TextArenaTask(LibraryTask[TextArenaSpec]):
    """The reward comes when the game ends."""

    package = distribution = "textarena"
    extra_moves = 1  # most look at their limit before they count the move
    game = TextArenaGame

    def _vet(self, game_class: type) -> None:
        super()._vet(game_class)
        env_id, called = self.spec.env_id, names_called(game_class)
        if called and not any(name.endswith("SinglePlayerState") for name in called):
            raise InputError(f"env_id: {env_id} is for several players. Only games for one are played.")
        if "self.state.set_winners" in called:  # wins would be infrastructure errors, and only losses be scored
            raise InputError(f"env_id: TextArena's {env_id} raises an error when it is won. Choose another game.")
        if game_class.__name__ == "BanditEnv":
            raise InputError(f"env_id: TextArena's {env_id} rewards the regret, and never a win. Use ragen_bandit.")
        if game_class.__name__ in _COUNTING_GAMES and self.spec.success == "info.success":
            raise InputError(f"{env_id} rewards with a count. Say what is a success, such as `success: reward >= 10`.")
