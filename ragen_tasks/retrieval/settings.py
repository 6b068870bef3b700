"""Which passages are searched, and how."""

from pathlib import Path
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from ragen_tasks.retrieval.terms import Terms
from ragen_tasks.settings.keys import Settings, Trait, key

UNIX = "unix:"  # before the path of a socket, in place of a URL
DEFAULT_ENCODER = "intfloat/e5-small-v2"
SEARCH_R1_ENCODER = "intfloat/e5-base-v2"  # the default for a bare faiss file


class RetrieverSettings(Settings):
    corpus: Path | None = key("A file of passages, a document or a folder of them", Trait.PATH, default=None)
    retriever: str = key("`bm25`, `faiss`, or the URL of a server", Trait.SECRET, default="bm25")

    passage_chars: int | None = Field(default=None, ge=50, le=100_000)  # for documents; by default 400, or the index's

    # For BM25.
    bm25_terms: Terms | None = None

    # For faiss.
    index: Path | None = key("From `verl-ext index`, or a faiss file", Trait.PATH, default=None)
    encoder: str | None = None
    device: str = key("Of the encoder", Trait.OPERATIONAL, default="cpu")
    nprobe: int = Field(default=256, ge=1, le=2**20)
    ef_search: int = Field(default=128, ge=1, le=2**20)

    # For a URL.
    timeout: float = key("Seconds for a request", Trait.OPERATIONAL, default=60, gt=0, le=86_400)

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
