"""How fast a cached shop opens, and how many steps a second it takes, in CPU time.

    python benchmarks/webshop_steps.py [DATA_DIR]

The steps are the oracle's on each validation goal, with the reset. No query is answered from the cache of searches.
"""

import argparse
import statistics
import subprocess
import sys
import time

from ragen_tasks.envs.games.webshop.env import WebShopEnv, parse_goal
from ragen_tasks.envs.games.webshop.players import oracle
from ragen_tasks.envs.games.webshop.shop import open_shop
from ragen_tasks.envs.games.webshop.sources import ShopSettings, locate
from ragen_tasks.spec import load_spec

REPEATS = 5

_OPEN = """
import sys, time
from ragen_tasks.spec import load_spec
spec = load_spec("ragen_webshop", {"env": {"data_dir": sys.argv[1] or None}})
imported = time.process_time()
spec.open().instances("validation")
print(time.process_time(), time.process_time() - imported)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_dir", nargs="?")
    data_dir = parser.parse_args().data_dir
    instances = load_spec("ragen_webshop", {"env": {"data_dir": data_dir}}).open().instances("validation")

    command = [sys.executable, "-c", _OPEN, data_dir or ""]
    runs = [map(float, subprocess.check_output(command).split()) for _ in range(REPEATS)]
    whole, opening = map(statistics.median, zip(*runs, strict=True))
    print(f"A new process has its goals after {whole:.2f} s, of which opening the shop is {opening:.3f} s")

    shop, env = open_shop(locate(ShopSettings(data_dir=data_dir))), WebShopEnv(data_dir)
    plans, rates = [oracle(shop, parse_goal(instance)) for instance in instances], []
    for _ in range(REPEATS):
        start = time.process_time()
        for instance, plan in zip(instances, plans, strict=True):
            shop.index.search.cache_clear()
            env.reset(options={"instance": instance})
            for action in plan:
                env.step(action)
        rates.append(sum(map(len, plans)) / (time.process_time() - start))
    print(f"{statistics.median(rates):,.0f} steps a second")


if __name__ == "__main__":
    main()
