"""Question files on the Hugging Face hub."""

from pathlib import Path

from ragen_tasks.errors import InputError

#: The commits that the built-in tasks' versions stand for.
REVISIONS = {
    "RUC-NLPIR/FlashRAG_datasets": "bcafb8dd07d453be3cbeeeb3f78be1841bddf92c",
    "PeterJinGo/nq_hotpotqa_train": "b7d80abfee334a7a91cb377544f09180d58b34f6",
    "google/frames-benchmark": "58d9fb6330f3ab1316d1eca12e5e8ef23dcc22ef",
    "hotpotqa/hotpot_qa": "1908d6afbbead072334abe2965f91bd2709910ab",
}


def download(name: str) -> Path:
    """The local copy of OWNER/DATASET/FILE, or of OWNER/DATASET@REVISION/FILE."""
    from huggingface_hub import hf_hub_download

    owner, dataset, file = name.split("/", 2)
    dataset, _, revision = dataset.partition("@")
    revision = revision or REVISIONS.get(f"{owner}/{dataset}", "main")
    try:
        return Path(hf_hub_download(f"{owner}/{dataset}", file, repo_type="dataset", revision=revision))
    except Exception as error:  # the hub client has no one class for a refusal, a bad name and a dead network
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"Cannot fetch {file} of the data set {owner}/{dataset} from the hub ({reason}). "
            "Copy the file to this machine, and give its path as env.questions or data.train_files."
        ) from None
