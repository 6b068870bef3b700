"""Reward functions as verl's users write them."""

import sys
import time


def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0.0):
    seen = [data_source, solution_str, ground_truth, extra_info["answer"], extra_info["score"]]
    return {"score": 0.25 + bonus, "seen": seen}


async def awaited(data_source, solution_str, ground_truth, extra_info):
    return -2


def unruly(fault, **_):
    return {"nan": lambda: float("nan"), "exit": sys.exit, "hang": lambda: time.sleep(1), "none": lambda: None}[fault]()


def without_extra_info(data_source, solution_str, ground_truth):
    return 1.0
