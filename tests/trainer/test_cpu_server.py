import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from support.tiny_model import tiny_model
from support.verl_runs import compose_config
from verl_ext.batcher import Batcher
from verl_ext.trainer.cpu.decoding import Request, decode
from verl_ext.trainer.cpu.server import TransformersServer

LETTERS = SimpleNamespace(decode=lambda ids, **_: "".join(chr(48 + token) for token in ids))


@pytest.mark.parametrize("config", [{}, {"model_type": "mistral", "sliding_window": 4}])
def test_a_batch_samples_what_each_request_would_alone_with_true_log_probs(config):
    model = tiny_model(**config)
    requests = [Request(list(range(3, 4 + 3 * i)), max_tokens=3 + i * 5 % 7, temperature=0.7, seed=i) for i in range(5)]
    for request, completion in zip(requests, decode(model, LETTERS, (), requests), strict=True):
        assert completion.token_ids == decode(model, LETTERS, (), [request])[0].token_ids
        logits = model(torch.tensor([request.prompt_ids + completion.token_ids])).logits[
            0, -request.max_tokens - 1 : -1
        ]
        expected = (logits / 0.7).log_softmax(-1)[range(request.max_tokens), completion.token_ids]
        assert completion.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


def test_greedy_top_k_top_p_stops_and_end_tokens():
    model, request = tiny_model(), Request([5, 6], max_tokens=8, temperature=0)

    def sample(end_ids=(), **changes):
        return decode(model, LETTERS, end_ids, [replace(request, **changes)])[0].token_ids

    greedy = model.generate(torch.tensor([[5, 6]]), max_new_tokens=8, eos_token_id=None)[0, 2:].tolist()
    assert sample() == sample(temperature=1, top_k=1) == sample(temperature=1, top_p=1e-3) == greedy
    assert sample(temperature=1, seed=0) != greedy
    assert sample(stop=[LETTERS.decode(greedy[1:4])]) == greedy[:4]
    assert sample(end_ids={greedy[2]}) == greedy[: greedy.index(greedy[2]) + 1]


def test_the_server_batches_concurrent_requests_and_takes_only_whole_updates(tiny_agent):
    parts = compose_config("+ext=agentic_rag", "ext.device=cpu", f"actor_rollout_ref.model.path={tiny_agent}")
    server = TransformersServer(parts.actor_rollout_ref.rollout, parts.actor_rollout_ref.model)
    batch_sizes = []
    server._model.register_forward_pre_hook(lambda _, args: batch_sizes.append(len(args[0])))
    zeros = {name: torch.zeros_like(weight) for name, weight in server._model.state_dict().items()}

    async def scenario():
        await server.load_weights(dict([zeros.popitem()]))
        with pytest.raises(ValueError, match="left out"):
            await server.finish_update(7)
        await server.load_weights(zeros)
        await server.finish_update(7)
        return await asyncio.gather(*(server.generate([5] * n, {"max_tokens": 1, "logprobs": True}) for n in (1, 2, 3)))

    outputs = asyncio.run(scenario())
    assert batch_sizes == [3]
    assert outputs[0].extra_fields["global_steps"] == 7
    assert torch.tensor(outputs[0].log_probs).exp() * server._model.config.vocab_size == pytest.approx(1)


def test_an_error_reaches_its_own_batch_only():
    batcher = Batcher(lambda numbers: [1 / number for number in numbers], max_size=2)

    async def scenario():
        return await asyncio.gather(*map(batcher.submit, (1, 0, 2, 4, 5)), return_exceptions=True)

    results = asyncio.run(scenario())
    assert [type(result) for result in results[:2]] == [ZeroDivisionError] * 2
    assert results[2:] == [0.5, 0.25, 0.2]
