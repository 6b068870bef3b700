"""Which passages are searched, and how."""

from pathlib import Path
from urllib.parse import urlsplit

from pydantic import field_validator, model_validator

from ragen_tasks.retrieval.terms import Terms
from ragen_tasks.settings.keys import Settings, Trait, key

UNIX = "unix:"  # before the path of a socket, in place of a URL
DEFAULT_ENCODER = "intfloat/e5-small-v2"
SEARCH_R1_ENCODER = "intfloat/e5-base-v2"  # the default for a bare faiss file


class RetrieverSettings(Settings):
    """The keys under `env` that choose a corpus and a retriever."""

    corpus: Path | None = key("[Documents, passages, or questions with their own](files.md)", Trait.PATH, default=None)
    retriever: str = key("`bm25` (k1 0.9, b 0.4), `faiss`, or the URL of a server", Trait.SECRET, default="bm25")
    passage_chars: int | None = key("The longest passage of a document", default=None, ge=50, le=100_000)
    bm25_terms: Terms | None = key("[`english` or `any_script`](#corpora)", default=None)

    index: Path | None = key("A folder from `verl-ext index`, or a bare faiss file", Trait.PATH, default=None)
    encoder: str | None = key("For faiss: a hub name, or a folder from the working directory", default=None)
    device: str = key("The torch device of the encoder and of a flat index", Trait.OPERATIONAL, default="cpu")
    nprobe: int = key("Lists that an IVF index searches", default=256, ge=1, le=2**20)
    ef_search: int = key("Breadth of an HNSW search", default=128, ge=1, le=2**20)

    timeout: float = key("Seconds for one attempt at a URL", Trait.OPERATIONAL, default=60, gt=0, le=86_400)

    @field_validator("retriever")
    @classmethod
    def _name_or_url(cls, value: str) -> str:
        value = value.strip()
        if value.lower() in ("bm25", "faiss"):
            return value.lower()
        if value.startswith(UNIX):
            return value
        url = urlsplit(value)
        if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
            raise ValueError(f"give bm25, faiss or a URL such as http://127.0.0.1:8000/retrieve, not {value!r}")
        return value

    @model_validator(mode="after")
    def _no_idle_index(self) -> "RetrieverSettings":
        if self.retriever == "bm25" and (self.index or self.encoder):
            raise ValueError("`index` and `encoder` are for faiss. Set `retriever` to faiss, or remove them.")
        if self.retriever == "faiss" and self.bm25_terms:
            raise ValueError("`bm25_terms` is for bm25. Set `retriever` to bm25, or remove it.")
        return self

    @property
    def remote(self) -> bool:
        return self.retriever not in ("bm25", "faiss")
