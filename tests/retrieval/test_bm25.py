import asyncio
import math
from statistics import fmean
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ragen_tasks.data.questions.question import Question
from ragen_tasks.data.questions.reading import read_questions
from ragen_tasks.envs.qa.results import support_recall
from ragen_tasks.envs.qa.searcher import Searcher
from ragen_tasks.errors import InputError
from ragen_tasks.retrieval import BM25Retriever, Corpus, Passage
from ragen_tasks.retrieval.terms import any_script_terms, english_terms
from ragen_tasks.spec import load_spec
from support import reference_path, write_rows
from support.search import made_up_passages, write_corpus
from verl_ext.algorithms.rewards.cases import SearchCase
from verl_ext.algorithms.rewards.local import LexicalJudge

PASSAGES = [Passage("Cats", "Cats purr."), Passage("Dogs", "Dogs are barking."), Passage("Pups", "Dogs are barking.")]


def test_it_stems_breaks_ties_by_order_and_returns_only_matches():
    retriever = BM25Retriever(PASSAGES)
    assert retriever.search(["BARKS", "pups bark", "unicorn", "the ?"], 3) == [PASSAGES[1:], PASSAGES[:0:-1], [], []]
    assert retriever.search(["barks"], 1) == [[PASSAGES[1]]]


@given(st.lists(st.text("xyz", min_size=1, max_size=6), min_size=1, max_size=8), st.sampled_from("xyz"))
def test_scores_follow_lucenes_formula(documents, term):
    having, mean_length = [row for row, text in enumerate(documents) if term in text], fmean(map(len, documents))
    rarity = math.log(1 + (len(documents) - len(having) + 0.5) / (len(having) + 0.5))
    wanted = [
        rarity * text.count(term) / (text.count(term) + 0.9 * (0.6 + 0.4 * len(text) / mean_length))
        for text in documents
        if term in text
    ]
    [hits] = BM25Retriever([Passage("", " ".join(text)) for text in documents]).rank([term], 3)
    assert [hit.score for hit in hits] == pytest.approx(sorted(wanted, reverse=True)[:3], rel=1e-5)


def test_a_corpus_is_indexed_once_and_ranks_as_in_memory(tmp_path):
    passages = made_up_passages(50, seed=3)
    queries = [passage.text for passage in passages]
    BM25Retriever(Corpus(write_corpus(tmp_path / "first", passages)))
    with patch("bm25s.BM25.index", side_effect=AssertionError):
        cached = BM25Retriever(Corpus(write_corpus(tmp_path / "copy", passages)))
    assert cached.rank(queries, 4) == BM25Retriever(passages).rank(queries, 4)


def test_a_corpus_without_words_is_refused(tmp_path):
    with pytest.raises(InputError, match="dots has no words"):
        BM25Retriever(Corpus(write_corpus(tmp_path / "dots", [("", "...")])))


def test_it_finds_the_evidence_for_real_questions():
    questions = read_questions(reference_path("qa/hotpotqa_dev_500.jsonl"))
    found = BM25Retriever(Corpus(reference_path("qa/corpus.jsonl"))).search([q["question"] for q in questions], 5)
    golds = [[Passage(*pair) for pair in question["supporting"]] for question in questions]
    assert fmean(map(support_recall, golds, found)) > 0.7


SCRIPTS = {  # a query, and the passage that it must find among all these
    "灯塔是谁设计的": "青石港的灯塔由林小满设计。",
    "猫": "这只猫住在码头。",
    "フェリーの出発は": "島へのフェリーは正午に出発します。",
    "เรือออกกี่โมง": "เรือข้ามฟากออกตอนเที่ยง",
    "등대를": "등대는 항구에 있다.",
    "किताब": "यह किताब नई है।",
    "कातिब": "वह कातिब पुराना है।",  # the same consonants
    "مدرسة": "ذَهَبَ إِلَى الْمَدْرَسَةِ",
    "שלום": "שָׁלוֹם",
    "маяки": "Свет маяка виден.",
    "lodz cafe": "A café in Łódź.",
    "má": "má",
    "ma": "ma",
    "lighthouse": "The light\u00adhouse.",
}


@pytest.mark.parametrize("query", SCRIPTS)
def test_search_in_any_script(query):
    retriever = BM25Retriever([Passage("", text) for text in SCRIPTS.values()])
    assert retriever.search([query], 1) == [[("", SCRIPTS[query])]]


@given(st.text(st.characters(codec="ascii")))
def test_ascii_has_the_same_terms_beside_any_script(text):
    assert any_script_terms(f"{text} 字") == [*english_terms(text), "字"]


@pytest.mark.parametrize(
    ("task", "terms", "finds"), [("agentic_rag_mini", "any_script", True), ("agentic_rag_nq", "english", False)]
)
def test_a_published_task_keeps_its_terms_on_an_english_corpus(tmp_path, task, terms, finds):
    corpus = write_corpus(tmp_path / "c", [("Zoë", "She keeps the light at the end of the pier.")])
    questions = write_rows(tmp_path / "q", [{"question": "Who?", "answer": "Zoë"}])
    opened = load_spec(task, {"env": {"questions": questions, "corpus": corpus}}).open()
    [instance] = opened.instances("validation")
    assert opened.resources()["retriever"]["terms"] == terms
    assert bool(asyncio.run(opened.search_for(Question.of(instance))("Zoe"))) == finds


@pytest.mark.parametrize(("misses", "warnings"), [(2, 0), (30, 1)])
def test_many_searches_that_find_nothing_give_one_warning(caplog, misses, warnings):
    async def search_all():
        searcher, retriever = Searcher(3), BM25Retriever(PASSAGES)
        for query in ["cats"] * 10 + ["unicorn"] * misses:
            await searcher.search(retriever, query)

    asyncio.run(search_all())
    assert caplog.text.count("searches found nothing, such as 'unicorn'") == warnings


def test_the_lexical_judge_uses_the_same_terms():
    passages = [Passage("青石港", "这里的灯塔由林小满设计。"), Passage("白鹭镇", "每年秋天举办风筝比赛。")]
    relevant, other = LexicalJudge().rate([SearchCase("青石港的灯塔是谁设计的", (), (), "", (p,)) for p in passages])
    assert relevant > 0.8 and other == 0
