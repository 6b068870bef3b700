"""vLLM's default sampler is FlashInfer's, which compiles its kernels at first use and so needs nvcc."""

import os
import shutil
from pathlib import Path

_SWITCH = "VLLM_USE_FLASHINFER_SAMPLER"


def sampler_variables() -> dict[str, str]:
    """What makes vLLM use its own sampler on a machine without nvcc. Nothing if the user has chosen."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    has_nvcc = shutil.which("nvcc") or Path(home, "bin", "nvcc").is_file()
    return {} if has_nvcc or _SWITCH in os.environ else {_SWITCH: "0"}
