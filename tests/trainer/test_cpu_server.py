import asyncio
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from verl.utils.fsdp_utils import collect_lora_params, replace_lora_wrapper
from verl.workers.engine.fsdp.utils import unfuse_moe_params

from ragen_tasks.utils.batcher import Batcher
from support.calls import separate_log_probs
from support.tiny_model import tiny_model, tiny_tokenizer
from verl_ext.cpu import rollout
from verl_ext.cpu.client import BatchingClient
from verl_ext.cpu.server import TransformersServer
from verl_ext.trainer.rollout.resuming import resuming

PROMPT = [5, 6, 7, 8]


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """A server for a model, and the `update_weights` by which a training worker reaches it."""

    def serve(model):
        model.save_pretrained(tmp_path)
        tiny_tokenizer(["text"]).save_pretrained(tmp_path)
        source = {"_target_": "verl.workers.config.HFModelConfig", "path": str(tmp_path)}
        settings = SimpleNamespace(dtype="float32", ignore_eos=True, max_num_seqs=8, response_length=4, seed=0)
        server = TransformersServer(settings, source)
        actor = SimpleNamespace(
            **{name: SimpleNamespace(remote=getattr(server, name)) for name in ("receive", "update")}
        )
        monkeypatch.setattr(rollout.ray, "get_actor", lambda name: actor)
        monkeypatch.setattr(rollout, "_BUCKET_BYTES", 2000)
        sender = SimpleNamespace(device_mesh={"dp": SimpleNamespace(get_local_rank=lambda: 0)})
        return server, lambda *args, **kwargs: rollout.WeightSender.update_weights(sender, *args, **kwargs)

    return serve


def perturb(model):
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight.add_(torch.randn_like(weight) * 0.1)


async def gap(server, model, version):
    output = await server.generate(PROMPT, {"logprobs": True, "seed": 0})
    assert output.extra_fields["global_steps"] == version
    log_probs = model.eval()(torch.tensor([PROMPT + output.token_ids])).logits[0, -5:-1].log_softmax(-1)
    return (log_probs[range(4), output.token_ids] - torch.tensor(output.log_probs)).abs().max()


@pytest.mark.parametrize(
    "config",
    [
        {"tie_word_embeddings": True},
        {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    ],
)
def test_an_update_is_whole_or_refused_and_nothing_cached_outlives_it(serve, config):
    model = tiny_model(**config)
    server, send = serve(model)

    async def scenario():
        assert await gap(server, model, None) < 1e-4
        perturb(model)
        weights = list(unfuse_moe_params(model.state_dict().items()))
        with pytest.raises(ValueError, match="left out 1 tensors"):
            await send([*weights[:2], *weights[3:]], global_steps=6)
        with pytest.raises(ValueError, match="sent other"):
            await send([*weights, ("other", torch.ones(1))], global_steps=6)
        assert await gap(server, tiny_model(**config), None) < 1e-4
        await send(weights, global_steps=7)
        assert await gap(server, model, 7) < 1e-4
        await send(weights)  # as verl wakes a server after a reward model has run
        assert await gap(server, model, 7) < 1e-4

    asyncio.run(scenario())


def test_a_request_under_way_ends_with_the_weights_that_it_began_with(serve):
    old, new = tiny_model(), tiny_model(initializer_range=0.3)
    server, send = serve(old)

    async def scenario():
        return await asyncio.gather(gap(server, old, None), send(new.state_dict().items(), global_steps=1))

    assert asyncio.run(scenario())[0] < 1e-4


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    "lora",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj", "up_proj"], "use_dora": True, "use_rslora": True, "lora_dropout": 0.5},
        {"target_modules": ["embed_tokens", "v_proj"]},
        {"target_modules": ["lm_head"]},
    ],
)
def test_each_lora_adapter_takes_the_place_of_the_last(serve, lora):
    base = tiny_model("qwen2", tie_word_embeddings=True)
    server, send = serve(base)
    perturb(base)  # so that the base weights must come from the trainer too
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=16, **lora))
    config = model.peft_config["default"]

    async def scenario():
        frozen = [
            (replace_lora_wrapper(name, config), x) for name, x in collect_lora_params(model, False, False).items()
        ]
        await send(frozen, peft_config=config.to_dict(), base_sync_done=False, global_steps=0)
        for step in range(3):
            perturb(model)
            adapter = list(collect_lora_params(model, False, True).items())
            await send(adapter, peft_config=config.to_dict(), base_sync_done=True, global_steps=step)
            assert await gap(server, model, step) < 1e-4
        with pytest.raises(ValueError, match="left out"):
            await send([pair for pair in adapter if "_B" not in pair[0]], peft_config=config.to_dict())

    asyncio.run(scenario())


def client_of(*generators, kind=BatchingClient):
    """Each takes a server's place. Ray would give references to what it yields."""

    def actor(generate_many):
        async def remote(requests):
            async for results in generate_many(requests):
                yield asyncio.sleep(0, results)

        return SimpleNamespace(generate_many=SimpleNamespace(remote=remote))

    return kind(None, servers=list(map(actor, generators)))


def ask(client, calls):
    async def scenario():
        requests = (client.generate(name, prompt_ids=ids, sampling_params=params) for name, ids, params in calls)
        return await asyncio.gather(*requests, return_exceptions=True)

    return asyncio.run(scenario())


def test_concurrent_requests_share_a_pass_and_a_bad_one_fails_alone(serve):
    server, _ = serve(tiny_model())
    passes = []
    server._model.register_forward_pre_hook(lambda _, args: passes.append(args[0].tolist()))
    faults = [([64], {}), ([], {}), ([1], {"top_p": 0}), ([1], {"repetition_penalty": 2}), ([1], {"seed": -1})]
    calls = [([1], {"max_tokens": 1}), *faults, ([2, 3], {"max_tokens": 2})]
    first, *errors, last = ask(client_of(server.generate_many), [("id", *call) for call in calls])
    assert passes == [[[1, 2, 3]], [last.token_ids[:1]]]
    assert (len(first.token_ids), len(last.token_ids)) == (1, 2)
    assert {type(error) for error in errors} == {ValueError}


def test_a_reply_that_an_update_interrupts_goes_on_and_each_token_keeps_its_weights(serve):
    models = [tiny_model(), tiny_model(initializer_range=0.3)]
    server, send = serve(models[0])
    client, passes, seeds = client_of(server.generate_many, kind=resuming(BatchingClient)), [], []
    add = server._decoder.add
    server._decoder.add = lambda request: seeds.append(request.seed) or add(request)

    def abort_in_the_third_pass(*_):
        passes.append(None)
        server._decoder.aborts |= len(passes) == 3

    async def scenario():
        await send(models[0].state_dict().items(), global_steps=0)
        server._model.register_forward_hook(abort_in_the_third_pass)
        params = {"max_tokens": 8, "logprobs": True, "seed": 0}
        reply = asyncio.create_task(client.generate("id", prompt_ids=PROMPT, sampling_params=params))
        while len(passes) < 3:
            await asyncio.sleep(0.01)
        await server.abort_all_requests()
        late = asyncio.create_task(server.generate(PROMPT, {}))
        await send(models[1].state_dict().items(), global_steps=1)
        await server.resume_generation()
        return await reply, await late

    reply, late = asyncio.run(scenario())
    versions = reply.extra_fields["weight_versions"]
    assert versions == [0] * 3 + [1] * 5 and len(set(seeds)) == 3
    assert (late.stop_reason, late.extra_fields["global_steps"], len(late.token_ids)) == ("completed", 1, 4)
    expected = [separate_log_probs(model.eval(), [(PROMPT, reply.token_ids)]) for model in models]
    assert reply.log_probs == pytest.approx([expected[own][i].item() for i, own in enumerate(versions)], abs=1e-4)


def test_a_short_reply_does_not_wait_for_a_long_one_of_its_call():
    async def scenario():
        async def generate(name, _):
            await (asyncio.sleep(0) if name == "short" else release.wait())
            return name

        release = asyncio.Event()
        replies = TransformersServer.generate_many(SimpleNamespace(generate=generate), [("long", {}), ("short", {})])
        assert await asyncio.wait_for(anext(replies), 30) == [(1, "short")]
        release.set()
        assert [more async for more in replies] == [[(0, "long")]]

    asyncio.run(scenario())


def test_an_episode_stays_on_one_server_and_a_dead_server_fails_what_it_owes():
    async def healthy(requests):
        yield [(index, "healthy") for index in range(len(requests))]

    async def dying(requests):
        yield [(0, "last words")]
        raise ConnectionError

    results = ask(client_of(healthy, dying), [(f"episode {i}", [1], {}) for i in [*range(8)] * 2])
    assert [result == "healthy" for result in results[:8]] == [result == "healthy" for result in results[8:]]
    first, *rest = [result for result in results if result != "healthy"]
    assert "healthy" in results and first == "last words"
    assert {type(result) for result in rest} == {ConnectionError}


def test_an_error_reaches_its_own_batch_only():
    batcher = Batcher(lambda numbers: [1 / number for number in numbers], max_size=2)

    async def scenario():
        return await asyncio.gather(*map(batcher.submit, (1, 0, 2, 4, 5)), return_exceptions=True)

    results = asyncio.run(scenario())
    assert [type(result) for result in results[:2]] == [ZeroDivisionError] * 2
    assert results[2:] == [0.5, 0.25, 0.2]


def test_requests_without_a_seed_differ_from_each_other_and_repeat_in_another_run(serve):
    async def replies(server):
        outputs = await asyncio.gather(*(server.generate(PROMPT, {}) for _ in range(4)))
        return [tuple(output.token_ids) for output in outputs]

    model = tiny_model()
    first, second = (asyncio.run(replies(serve(model)[0])) for _ in range(2))
    assert first == second and len(set(first)) > 1
