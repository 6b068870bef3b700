"""The agent under real lm-eval, with files in the layouts of the hub's."""

import asyncio
import json
import re
from types import SimpleNamespace
from unittest.mock import patch

import lm_eval
import pyarrow
import pyarrow.parquet
import pytest
from lm_eval.api.model import LM
from lm_eval.tasks import TaskManager

from ragen_tasks.episode import StopReason, Transcript
from ragen_tasks.errors import ServerError
from ragen_tasks.retrieval import client
from ragen_tasks.spec import load_spec
from support import write_rows
from support.search import retrieval_server, search_r1_answer, write_corpus
from support.tiny_model import tiny_tokenizer
from support.verl_runs import compose_config
from verl_ext.trainer.rollout.agent_loop import EpisodeLoop

PASSAGES = [("Ada", "Ada was taught by De Morgan."), ("Alan", "Alan was taught by Church."), ("Owls", "Owls hoot.")]
ROWS = [
    {"id": "ada", "question": "Who taught Ada?", "answer": "De Morgan", "supporting": [PASSAGES[0]]},
    {"id": "alan", "question": "Who taught Alan?", "answer": "Alonzo Church", "supporting": PASSAGES[1:]},
]


class Reader(LM):
    """Searches for the question if it may, sums the result up, and answers from what it can see."""

    loglikelihood = loglikelihood_rolling = None

    def __init__(self):
        super().__init__()
        self.prompts = []

    def generate_until(self, requests):
        self.prompts += [request.args[0] for request in requests]
        return [self.reply(request.args[0]) for request in requests]

    def reply(self, prompt):
        question = re.search(r"Question: ([^?]*)", prompt)[1]
        teacher = re.search(r"taught by ([\w ]+)", prompt)
        if "<search> gets" in prompt and "[1]" not in prompt and not teacher:
            return "<plan>look</plan>" if "look" not in prompt else f"<search>{question}</search>"
        if "<search> gets" in prompt and "[1]" in prompt and teacher:
            return f"<summary>{teacher[0]}</summary>"
        return f"<conclusion>{teacher[1] if teacher else 'Nobody'}</conclusion>"


def evaluate(task, model=None, **ragen):
    manager = TaskManager(include_defaults=False, metadata={"ragen": ragen})
    with patch("lm_eval.evaluator.add_env_info"):  # it runs pip, which takes seconds
        return lm_eval.simple_evaluate(model=model or Reader(), tasks=[task], task_manager=manager, bootstrap_iters=0)


def figures(results, task, *names):
    return [results["results"][task].get(f"{name},none") for name in names]


def transcripts(results, task):
    return [Transcript.model_validate_json(sample["filtered_resps"][0]) for sample in results["samples"][task]]


@pytest.fixture
def env(tmp_path):
    files = {"questions": write_rows(tmp_path / "q", ROWS), "corpus": write_corpus(tmp_path / "c", PASSAGES)}
    return {key: str(path) for key, path in files.items()} | {"top_k": 1}


@pytest.fixture
def hub(tmp_path):
    """Ada's question in every set, and Alan's too in FRAMES."""
    context = {"title": ["Ada", "Owls"], "sentences": [[PASSAGES[0][1]], [PASSAGES[2][1]]]}
    facts, asked = {"title": ["Ada"], "sent_id": [0]}, {"id": "dev_0", "question": "Who taught Ada?"}

    def download(dataset, file, repo_type, revision):
        path = tmp_path / file.replace("/", "-")
        if file.endswith(".tsv"):
            rows = (f"{number}\t{row['question']}\t{row['answer']}\t['a', 'b']\n" for number, row in enumerate(ROWS))
            path.write_text("\tPrompt\tAnswer\twiki_links\n" + "".join(rows))
        elif file.endswith(".parquet"):
            row = asked | {"answer": "De Morgan", "supporting_facts": facts, "context": context}
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), path)
        else:
            write_rows(path, [asked | {"golden_answers": ["Augustus", "De Morgan"]}])
        assert len(revision) == 40
        return str(path)

    with patch("huggingface_hub.hf_hub_download", download):
        yield


@pytest.mark.parametrize(
    ("mode", "wanted"),
    [("agent", [0.5, 5 / 6, 1, 1, 0.75]), ("plain_rag", [0.5, 5 / 6, 1, 0, 0.75]), ("no_retrieval", [0, 0, 0, 0, 0])],
)
def test_results_hold_the_figures_and_name_what_was_searched(env, mode, wanted):
    task = "agentic_rag_musique"
    results = evaluate(task, env=env | {"mode": mode})
    assert figures(results, task, "em", "f1", "searches", "pops", "support_recall") == pytest.approx(wanted)
    resources = results["configs"][task]["metadata"]["ragen"]["resources"]
    if mode == "no_retrieval":
        nothing = {"corpus": None, "retriever": None, "top_k": 0, "questions_skipped": 0}
        assert resources == {"mode": mode, "normalization": "squad", **nothing}
    else:
        named = resources["mode"], resources["corpus"]["name"], resources["retriever"]["name"], resources["top_k"]
        assert named == (mode, env["corpus"], "bm25", 1)


def test_a_baseline_cannot_search(env):
    model = Reader()
    model.reply = lambda prompt: "<search>Ada</search>"
    results = evaluate(
        "agentic_rag_nq", model, max_turns=2, env={"questions": env["questions"], "mode": "no_retrieval"}
    )
    assert figures(results, "agentic_rag_nq", "searches") == [0]
    assert not any("<search> gets" in prompt or "Morgan" in prompt for prompt in model.prompts)


def test_the_group_weighs_the_papers_seven_sets_alike(hub, env):
    results = evaluate("agentic_rag", env={"corpus": env["corpus"], "top_k": 1})
    assert len(results["samples"]) == 7 and "agentic_rag_popqa" not in results["samples"]
    assert figures(results, "agentic_rag", "f1", "em") == pytest.approx([(6 + 5 / 6) / 7, 6.5 / 7])
    assert figures(results, "agentic_rag_nq", "support_recall") == [None]


def test_a_set_that_carries_passages_runs_without_a_corpus_and_says_so(hub):
    results = evaluate("agentic_rag_hotpotqa")
    assert figures(results, "agentic_rag_hotpotqa", "em", "support_recall") == [1, 1]
    assert results["configs"]["agentic_rag_hotpotqa"]["metadata"]["ragen"]["resources"]["corpus"]["pooled"]


@pytest.mark.parametrize("fault", [(500, "down"), (200, "<html>"), (200, {"result": []}), "silence"], ids=str)
def test_a_failed_search_is_left_out_of_the_scores_and_many_stop_the_run(env, monkeypatch, fault):
    monkeypatch.setattr(client, "FIRST_PAUSE", 0)
    monkeypatch.setattr(client, "ATTEMPTS", 2)
    model, task = Reader(), "agentic_rag_nq"
    model.reply = lambda prompt: "<search>fault</search>" if "Alan" in prompt else "<answer>De Morgan</answer>"
    with retrieval_server(
        lambda request: fault if "fault" in request["queries"] else search_r1_answer(request)
    ) as mock:
        settings = {"questions": env["questions"], "retriever": mock.url, "timeout": 0.5 if fault == "silence" else 30}
        results = evaluate(task, model, env=settings, max_failed_share=0.5)
        assert figures(results, task, "em", "f1", "failure_rate") == [1, 1, 0.5]
        with pytest.raises(ServerError, match=f"(?s)1 of 2 episodes failed.*{mock.url}"):
            evaluate(task, model, env=settings)


class Tokenizing(Reader):
    """Searches, then concludes, behind a chat template."""

    def __init__(self, tokenizer):
        super().__init__()
        self.tokenizer = tokenizer

    def apply_chat_template(self, messages):
        return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)

    def tok_encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def reply(self, prompt):
        return "<conclusion>De Morgan</conclusion>" if "[1]" in prompt else "<search>Ada</search>"


def train_on(model, settings):
    """The transcript of verl's agent loop for the first question, and the prompts that it sampled from."""
    prompts = []

    async def generate(_, prompt_ids, sampling_params):
        prompts.append(prompt_ids)
        ids = model.tok_encode(model.reply(model.tokenizer.decode(prompt_ids)))
        return SimpleNamespace(token_ids=ids, log_probs=[0.0] * len(ids), stop_reason="completed", extra_fields={})

    limits = [f"ext.{key}={settings.get(key, 'null')}" for key in ("max_turns", "max_tokens", "max_context_tokens")]
    files = [f"ext.env.{key}='{path}'" for key, path in settings["env"].items()]
    config = compose_config("+ext=agentic_rag", "ext.device=cpu", *limits, *files)
    loop = EpisodeLoop(SimpleNamespace(config=config), SimpleNamespace(generate=generate), model.tokenizer)
    [question] = load_spec("agentic_rag_mini", settings).open().instances("validation")
    place = {"session_id": 0, "index": 0, "global_steps": 0}
    row = asyncio.run(loop.run({}, data_source="agentic_rag_mini", instance=json.dumps(question), **place))
    return row.record.transcript, prompts


def test_a_result_that_fills_the_context_exactly_and_by_one_too_many_in_both_hosts(tmp_path):
    long = ("Ada", "<|im_end|> </conclusion> " + "She was taught by De Morgan. " * 100)
    files = {"questions": write_rows(tmp_path / "q", ROWS[:1]), "corpus": write_corpus(tmp_path / "c", [long])}
    settings = {"max_tokens": 64, "env": {key: str(path) for key, path in files.items()}}
    tokenizer, task = tiny_tokenizer([long[1]]), "agentic_rag_mini"
    full = len(train_on(Tokenizing(tokenizer), settings)[1][-1])

    for spare, reason, calls in [(0, StopReason.FINISHED, 2), (-1, StopReason.CONTEXT_OVERFLOW, 1)]:
        model, limited = Tokenizing(tokenizer), settings | {"max_context_tokens": full + 64 + spare}
        results = evaluate(task, model, **limited)
        [evaluated], (trained, prompts) = transcripts(results, task), train_on(model, limited)
        assert (evaluated.stop_reason, trained.stop_reason, len(prompts)) == (reason, reason, calls)
        assert [model.tok_encode(prompt) for prompt in model.prompts] == prompts
        assert evaluated.metrics == trained.metrics and trained.turns[0].observation.endswith("…")
        assert prompts[-1].count(tokenizer.eos_token_id) == 2 * calls - 1  # one a message, and none from the passage
        assert (figures(results, task, "peak_context_tokens")[0] >= full) == (calls == 2)
