"""vLLM's CPU worker, made able to take new weights. Name it as `worker_cls`."""

from vllm import _custom_ops
from vllm.v1.worker.cpu_worker import CPUWorker


class UpdatableWorker(CPUWorker):
    def load_model(self, *args, **kwargs):
        # With oneDNN, vLLM packs each matrix once and drops the parameter that an update would be loaded into.
        _custom_ops._supports_onednn = False
        super().load_model(*args, **kwargs)
