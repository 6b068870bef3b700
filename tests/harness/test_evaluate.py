import json
import random
import statistics
import threading
from unittest.mock import patch

import lm_eval
import pytest
from lm_eval.api.model import LM
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from ragen_tasks.episode import StopReason, Transcript
from ragen_tasks.errors import InputError
from ragen_tasks.harness import register
from support.chat_server import serve
from support.policies import sokoban_solver, world_solver


def evaluate(model, task="ragen_sokoban", ragen=None, include_path=None, limit=2, **options):
    """The task's scores, config and transcripts."""
    metadata = {"ragen": ragen or {}, "api_key": "secret"}
    manager = TaskManager(include_defaults=False, include_path=include_path, metadata=metadata)
    with patch("lm_eval.evaluator.add_env_info"):  # it runs pip, which takes seconds
        results = lm_eval.simple_evaluate(model=model, tasks=[task], task_manager=manager, limit=limit, **options)
    samples = results["samples"][task]
    transcripts = [Transcript.model_validate_json(text) for sample in samples for text in sample["filtered_resps"]]
    return {**results["results"][task], "config": results["configs"][task], "samples": samples}, transcripts


def over_http(policy, model="local-chat-completions", model_args="", **options):
    with serve(policy) as server:
        return *evaluate(model, model_args=f"base_url={server.url},{model_args}", **options), server.bodies


def random_player(body):
    return f"<answer>{' || '.join(random.Random(body['seed']).choices(['Up', 'Down', 'Left', 'Right'], k=10))}</answer>"


class Recorder(LM):
    """A backend with no tokenizer and no chat template."""

    loglikelihood = loglikelihood_rolling = None

    def __init__(self, reply):
        super().__init__()
        self.reply, self.batches = reply, []

    def generate_until(self, requests):
        self.batches.append([request.args for request in requests])
        return [self.reply] * len(requests)


@pytest.mark.parametrize("template", [False, True])
@pytest.mark.parametrize("concurrent", [1, 4])
def test_chat_api_with_and_without_the_template_flag(template, concurrent):
    scores, transcripts, bodies = over_http(
        sokoban_solver, model_args=f"num_concurrent={concurrent}", apply_chat_template=template
    )
    assert (scores["success_rate,none"], len(transcripts)) == (1, 32)
    assert {(body["temperature"], body["max_tokens"]) for body in bodies} == {(0.5, 400)}
    assert scores["config"]["metadata"]["ragen"]["prompt_format"] == "messages"
    assert "secret" not in json.dumps(scores["config"])


@pytest.mark.parametrize("concurrent", [1, 4])
def test_null_empty_and_malformed_replies_cost_one_turn_each(concurrent):
    def policy(body):
        turn = len(body["messages"]) // 2
        return [None, "", "<answer>\ud800", "<think><answer>Up</answer>"][turn] if turn < 4 else sokoban_solver(body)

    scores, transcripts, _ = over_http(policy, model_args=f"num_concurrent={concurrent}", ragen={"rollouts": 1})
    assert scores["success_rate,none"] == 1
    assert [[turn.well_formed for turn in t.turns] for t in transcripts] == [[False] * 4 + [True]] * 2


def test_all_live_episodes_go_in_one_batch_a_turn():
    model = Recorder("<answer>Up</answer>")  # wins the second board at once, and never the first
    scores, _ = evaluate(model)
    assert [len(batch) for batch in model.batches] == [32, 16, 16, 16, 16]
    assert (scores["success_rate,none"], scores["success_rate_stderr,none"]) == (0.5, 0.5)
    prompt, kwargs = model.batches[1][0]
    assert prompt.startswith("User: You are playing") and prompt.endswith("\n\nAssistant:")
    assert kwargs["until"] == ["\n\nUser:"]


def test_each_request_has_its_own_seed_whatever_the_concurrency():
    scores, serial, bodies = over_http(random_player, limit=4)
    assert len({body["seed"] for body in bodies}) == len(bodies)
    assert over_http(random_player, limit=4, model_args="num_concurrent=8")[1] == serial
    assert over_http(random_player, limit=4, fewshot_random_seed=5)[1] != serial

    rates = [statistics.mean(t.success for t in serial[i : i + 16]) for i in range(0, 64, 16)]
    assert scores["success_rate,none"] == pytest.approx(statistics.mean(rates))
    assert scores["success_rate_stderr,none"] == pytest.approx(statistics.stdev(rates) / 2)


def test_seeded_requests_still_run_concurrently():
    together = threading.Barrier(4, timeout=20)

    def policy(body):
        together.wait()
        return sokoban_solver(body)

    assert over_http(policy, model_args="num_concurrent=4,max_retries=1")[0]["success_rate,none"] == 1


@pytest.mark.parametrize("template", [False, True])
def test_hf_gets_the_chat_template_and_unshaped_sampling(tiny_agent, template):
    model = HFLM(str(tiny_agent), device="cpu", batch_size=4)
    with patch.object(model.model, "generate", wraps=model.model.generate) as generate:
        _, transcripts = evaluate(model, ragen={"rollouts": 2, "max_tokens": 8}, apply_chat_template=template)
    assert [len(t.turns) for t in transcripts] == [5] * 4
    first = generate.call_args_list[0].kwargs
    assert model.tokenizer.decode(first["input_ids"][0]).endswith("<|im_end|>\n<|im_start|>assistant\n")
    assert [first[key] for key in ("temperature", "top_k", "top_p", "repetition_penalty")] == [0.5, 0, 1, 1]


def test_gen_kwargs_change_the_recorded_settings_and_temperature_zero_is_greedy(tiny_agent):
    model = HFLM(str(tiny_agent), device="cpu")
    scores, [a, b] = evaluate(model, ragen={"rollouts": 2}, limit=1, gen_kwargs="temperature=0,max_new_tokens=6")
    settings = scores["config"]["metadata"]["ragen"]["settings"]
    assert (settings["temperature"], settings["max_tokens"], a.turns) == (0, 6, b.turns)
    assert "cut off after 6 tokens" in a.prompt


@pytest.mark.parametrize(("dtype", "batch_size"), [("bfloat16", 1), ("float32", 2)])
def test_slow_defaults_are_pointed_out(tiny_agent, caplog, dtype, batch_size):
    model = HFLM(str(tiny_agent), device="cpu", dtype=dtype, batch_size=batch_size)
    evaluate(model, ragen={"rollouts": 1, "max_tokens": 1})
    assert [hint in caplog.text for hint in ("add --batch_size", "add dtype=float32")] == [batch_size == 1] * 2


@pytest.mark.parametrize("gen_kwargs", [{"until": ["</answer>"]}, {"seed": 1}, {"temperature": -1}])
def test_gen_kwargs_that_would_spoil_the_score_are_refused(gen_kwargs):
    with pytest.raises(InputError, match="--gen_kwargs"):
        evaluate(Recorder(""), gen_kwargs=gen_kwargs)


def test_a_prompt_that_the_backend_would_cut_ends_its_episode(tiny_agent, caplog):
    _, [transcript], bodies = over_http(
        lambda body: "x " * 300,
        "local-completions",
        f"model={tiny_agent},tokenizer_backend=huggingface,max_length=2048",
        ragen={"rollouts": 1},
        limit=1,
    )
    assert transcript.stop_reason is StopReason.CONTEXT_OVERFLOW
    assert 0 < len(bodies) == len(transcript.turns) < 5
    assert "raise max_length in --model_args" in caplog.text


def test_reasoning_that_the_template_opened_and_the_model_never_closed_is_no_answer():
    class Prefilling(Recorder):
        def apply_chat_template(self, messages):
            return f"{messages}<think>\n"

    assert evaluate(Prefilling("maybe <answer>Up</answer>"))[0]["success_rate,none"] == 0
    assert evaluate(Prefilling("sure</think><answer>Up</answer>"))[0]["success_rate,none"] == 0.5


def test_settings_under_a_tasks_name_reach_it_alone():
    ragen = {"rollouts": 3, "ragen_sokoban": {"rollouts": 2}, "agentic_rag_mini": {"env": {"top_k": 1}}}
    assert len(evaluate(Recorder(""), ragen=ragen)[1]) == 4
    assert len(evaluate(Recorder(""), "agentic_rag_mini", ragen=ragen)[1]) == 6
    with pytest.raises(InputError, match="unknown key 'ragen_sokobn'"):
        evaluate(Recorder(""), ragen={"ragen_sokobn": {"rollouts": 1}})


def test_unsorted_samples_keep_their_labels_and_the_system_instruction_is_shown():
    options = {"limit": None, "samples": {"ragen_sokoban": [7, 2]}, "system_instruction": "Be brief."}
    scores, _, bodies = over_http(sokoban_solver, ragen={"rollouts": 1}, **options)
    assert [(sample["doc_id"], sample["doc"]["id"]) for sample in scores["samples"]] == [(2, "125"), (7, "130")]
    assert bodies[0]["messages"][0] == {"role": "system", "content": "Be brief."}


def test_predict_only_gives_transcripts_and_no_score():
    scores, transcripts = evaluate(Recorder(""), predict_only=True)
    assert len(transcripts) == 32
    assert "success_rate,none" not in scores


def test_a_users_task_extends_ours(tmp_path):
    register()  # a second time changes nothing
    yaml = "task: short\nclass: !function ragen_tasks.harness.MultiTurnTask\nextends: ragen_sokoban\nmax_turns: 2"
    (tmp_path / "short.yaml").write_text(yaml)
    _, transcripts = evaluate(Recorder(""), "short", include_path=tmp_path)
    assert {(t.task, len(t.turns)) for t in transcripts} == {("short", 2)}


def test_the_made_up_worlds_are_solved_by_searching_and_backtracking():
    scores, transcripts, _ = over_http(world_solver, task="agentic_rag_mini", limit=None, model_args="num_concurrent=8")
    assert scores["success_rate,none"] == 1
    assert sum(turn.actions == ["backtrack"] for t in transcripts for turn in t.turns) > 30
