"""Question files on the Hugging Face hub."""

from pathlib import Path

from ragen_tasks.errors import InputError


def download(name: str) -> Path:
    """The local copy of OWNER/DATASET/FILE."""
    from huggingface_hub import hf_hub_download

    owner, dataset, file = name.split("/", 2)
    try:
        return Path(hf_hub_download(f"{owner}/{dataset}", file, repo_type="dataset"))
    except Exception as error:  # the hub client has no one class for a refusal, a bad name and a dead network
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"Cannot fetch {file} of the data set {owner}/{dataset} from the hub ({reason}). "
            "Copy the file to this machine, and give its path as env.questions or data.train_files."
        ) from None
