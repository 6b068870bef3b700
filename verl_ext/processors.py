"""The files of a vision model's processor. vLLM needs them to load the model, even for text."""

import shutil
from pathlib import Path

_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def copy_processor(model: str, folder: Path, download: bool = False) -> None:
    """Copy those that `model`, a folder or a name on the Hub, has. Loading the processor would need torchvision."""
    from transformers.utils import cached_file

    optional = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": download}
    for name in _FILES:
        path = cached_file(model, name, local_files_only=not download, **optional)
        if path and not (folder / name).exists():
            shutil.copyfile(path, folder / name)
