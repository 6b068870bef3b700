"""The tables of papers, for runs to stand beside."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

#: How each data set is spelt in the name of a task or a source.
_SPELLINGS = {
    "2Wiki": r"2wiki[a-z]*",
    "Bamboogle": "bamboogle",
    "FRAMES": "frames",
    "HotpotQA": "hotpot(qa)?",
    "MuSiQue": "musique",
    "NQ": r"nq|natural.?questions",
    "PopQA": r"pop.?qa",
    "TriviaQA": r"trivia.?qa",
}


class Paper(NamedTuple):
    """One published table."""

    metric: str
    about: str
    data_sets: Sequence[str]
    figures: Mapping[str, str]  # for each method, its percentages in the order of `data_sets`, and their mean

    @property
    def rows(self) -> dict[str, list[str]]:
        """The cells of each method."""
        return {method: text.split() for method, text in self.figures.items()}

    def data_set_in(self, name: str) -> str | None:
        """The one data set that a name mentions. None for a mix, such as nq_hotpotqa."""
        found = [own for own in self.data_sets if re.search(rf"(?<![a-z])({_SPELLINGS[own]})(?![a-z])", name.lower())]
        return found[0] if len(found) == 1 else None


PAPERS = {
    "agentic_rag_paper": Paper(
        metric="f1",
        about="Published: Qwen2.5 in Table 1 of AgenticRAG-R1 (arXiv 2608.29622, v1), over Wikipedia of 2023-11-01. "
        "The paper prints 26.94 as the mean of 7B Search-R1, whose cells average 34.08.",
        data_sets=["2Wiki", "HotpotQA", "Bamboogle", "FRAMES", "MuSiQue", "NQ", "TriviaQA"],
        figures={
            "1.5B, no retrieval": "21.95 20.20 5.87 9.51 8.26 11.31 32.81 15.70",
            "1.5B, ReSearch": "25.55 30.45 22.16 9.21 9.54 29.07 44.65 24.38",
            "1.5B, Search-R1": "26.51 20.66 13.80 9.65 8.36 11.93 25.76 16.67",
            "1.5B, AgenticRAG-R1": "29.53 30.88 20.00 13.46 16.48 31.35 51.83 27.65",
            "3B, no retrieval": "23.98 24.08 9.45 8.01 9.70 14.27 38.84 18.33",
            "3B, ReAct": "25.09 34.37 24.86 10.53 13.92 27.19 46.04 26.00",
            "3B, Search-R1": "29.90 37.24 29.90 10.76 13.53 34.73 55.08 30.16",
            "3B, AgenticRAG-R1": "32.92 44.00 31.48 16.23 16.48 37.15 56.62 33.55",
            "7B, no retrieval": "25.41 26.63 17.86 12.52 12.15 19.72 49.08 23.34",
            "7B, ReAct": "27.51 42.81 27.63 15.29 19.34 30.01 54.55 31.02",
            "7B, Search-R1": "35.03 38.89 42.04 18.01 19.08 29.59 55.91 34.08",
            "7B, AgenticRAG-R1": "38.34 45.15 49.21 19.44 22.01 23.60 58.45 36.60",
        },
    ),
    "search_r1": Paper(
        metric="em",
        about="Published: Qwen2.5 in Search-R1 (arXiv 2503.09516), over wiki-18, as other papers quote it.",
        data_sets=["NQ", "TriviaQA", "PopQA", "HotpotQA", "2Wiki", "MuSiQue", "Bamboogle"],
        figures={
            "3B base, PPO": "40.6 58.7 43.5 28.4 27.3 4.9 8.8 30.3",
            "3B instruct, PPO": "34.1 54.5 37.8 32.4 31.9 10.3 26.4 32.5",
            "3B base, GRPO": "42.1 58.3 41.3 29.7 27.4 6.6 12.8 31.2",
            "3B instruct, GRPO": "39.7 56.5 39.1 33.1 31.0 12.4 23.2 33.6",
            "7B, plain RAG": "34.9 58.5 39.2 29.9 23.5 5.8 20.8 30.4",
            "7B base, PPO": "48.0 63.8 45.7 43.3 38.2 19.6 43.2 43.1",
            "7B instruct, PPO": "39.3 61.0 39.7 37.0 41.4 14.6 36.8 38.5",
            "7B base, GRPO": "39.5 56.0 38.8 32.6 29.7 12.5 36.0 35.0",
            "7B instruct, GRPO": "42.9 62.3 42.7 38.6 34.6 16.2 40.0 39.6",
        },
    ),
}
