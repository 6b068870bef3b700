"""`browsing: true`, and the shopper who opens one result after another."""

from ragen_tasks import load_task
from ragen_tasks.envs.games.webshop.env import parse_goal
from ragen_tasks.envs.games.webshop.players import browsed
from ragen_tasks.episode.memory import MEMORIES
from support.policies import by_words


def test_only_the_order_of_the_first_page_changes():
    ranked, unranked = (
        load_task(name)._shop.index.search("canvas sneakers for school")
        for name in ("ragen_webshop_mini", "memory_shop_full")
    )
    assert unranked != ranked and unranked == (*sorted(ranked[:10]), *ranked[10:])


def test_every_goal_needs_a_second_look():
    task = load_task("memory_shop_full")
    opened = [browsed(task._shop, parse_goal(instance)) for instance in task.instances("validation")]
    assert len(opened) == 64 and min(map(len, opened)) == 2


def test_browsing_overflows_only_the_full_history():
    success = {}
    for rule in MEMORIES:
        task = load_task(f"memory_shop_{rule}", validation_size=8)
        task.encode = by_words
        success[rule] = sum(bounds.ceiling for bounds in task.bounds(task.instances("validation")))
    assert success.pop("full") <= 4 and set(success.values()) == {8}


def test_the_browser_remembers_only_what_is_in_its_context(monkeypatch):
    monkeypatch.setattr(MEMORIES["window"], "keeps_replies", True)  # so it takes no notes, and its clicks drop out
    task = load_task("memory_shop_window", validation_size=8)
    for instance in task.instances("validation"):
        assert task._browse(instance).success == (len(browsed(task._shop, parse_goal(instance))) == 2)
