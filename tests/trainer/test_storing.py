import asyncio

import torch
import transfer_queue as tq
from verl.utils.tensordict_utils import list_of_dict_to_tensordict

from verl_ext.trainer.rollout import store


def test_rows_that_come_together_are_stored_together_each_under_its_own_key(monkeypatch):
    rows = {f"{i}_0_0": {"ids": torch.arange(i + 1), "extra": {"place": [i, 0]}, "uid": str(i)} for i in range(4)}
    rows["failed"] = {"ids": torch.arange(9), "uid": "failed"}
    requests, stored = [], {}

    async def put_many(keys, partition_id, fields, tags):
        requests.append((partition_id, keys))
        for i, key in enumerate(keys):
            stored[key] = fields["ids"][i].tolist(), fields["uid"][i], tags[i]
            assert "extra" not in rows[key] or fields.get("extra").tolist()[i] == rows[key]["extra"]

    async def put(key):
        partition_id, fields = "val" if key == "1_0_0" else "train", list_of_dict_to_tensordict([rows[key]])
        await tq.async_kv_batch_put(keys=[key], fields=fields, tags=[{"of": key}], partition_id=partition_id)
        assert key in stored  # verl reports a group as finished next

    async def scenario():
        await asyncio.gather(*map(put, rows))

    monkeypatch.setattr(store, "async_kv_batch_put", put_many)
    monkeypatch.setattr(tq, "async_kv_batch_put", None)
    store.batch_this_workers_rows.__wrapped__()
    asyncio.run(scenario())
    assert requests == [("train", ["0_0_0", "2_0_0", "3_0_0"]), ("val", ["1_0_0"]), ("train", ["failed"])]
    assert stored == {key: (row["ids"].tolist(), row["uid"], {"of": key}) for key, row in rows.items()}
