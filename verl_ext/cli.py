"""`verl-ext`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from ragen_tasks.commands import add_encoding_flag, new_parser, run_command
from ragen_tasks.errors import InputError, needing_extra
from ragen_tasks.retrieval import RetrieverSettings, open_corpus, open_local
from ragen_tasks.retrieval.local import check_size
from ragen_tasks.retrieval.settings import DEFAULT_ENCODER, SEARCH_R1_ENCODER
from ragen_tasks.retrieval.store import MANIFEST, IndexKind, Manifest
from verl_ext import difficulty
from verl_ext.warmup import command as warmup

_CORPUS = "a folder of text or Markdown documents, a JSONL file of passages, or a question file that carries its own"
_PASSAGE_CHARS = "the size that documents are cut to (default: the index's, or 400)"
_DEVICE = "a torch device, such as cuda:0 (default: cpu)"


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(_parser(), argv)


def _parser() -> argparse.ArgumentParser:
    parser, subparsers = new_parser("verl-ext", "What comes before and after training in verl.")
    _add_index(subparsers)
    _add_serve(subparsers)
    difficulty.add_command(subparsers)
    warmup.add_command(subparsers)
    _add_doctor(subparsers)
    _add_export(subparsers)
    return parser


def _add_index(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "index",
        help="build a faiss index of a corpus",
        description="Encode a corpus and index it. Run it again to go on after a kill, or with another --kind to "
        "reuse the vectors.",
    )
    parser.add_argument("corpus", type=Path, help=_CORPUS)
    parser.add_argument("-o", "--out", type=Path, help="the index's folder (default: the corpus's name, with .index)")
    parser.add_argument(
        "--kind",
        choices=get_args(IndexKind),
        type=str.lower,
        default="flat",
        help="flat (the default) is exact. For millions of passages, ivfpq is small and hnsw fast",
    )
    parser.add_argument(
        "--encoder", help=f"an E5 model (default: the folder's; with --vectors, Search-R1's; or {DEFAULT_ENCODER})"
    )
    parser.add_argument("--vectors", type=Path, help="a flat faiss file, such as Search-R1's, to copy the vectors from")
    parser.add_argument("--device", default="cpu", help=_DEVICE)
    parser.add_argument("--passage-chars", type=int, help=_PASSAGE_CHARS)
    add_encoding_flag(parser)
    parser.set_defaults(run=_index)


def _index(args: argparse.Namespace) -> None:
    with needing_extra("hf"):
        from ragen_tasks.retrieval.build import build_index
        from ragen_tasks.retrieval.encoder import Encoder

    if not args.corpus.exists():
        raise InputError(f"{args.corpus} does not exist. Give {_CORPUS}.")
    path = args.corpus.resolve()
    folder = args.out or (Path(f"{path}.index") if path.is_dir() else args.corpus.with_suffix(".index"))
    default = SEARCH_R1_ENCODER if args.vectors else DEFAULT_ENCODER
    recorded = Manifest.read(folder).encoder if (folder / MANIFEST).exists() else None
    settings = RetrieverSettings.parse({"passage_chars": args.passage_chars}, "index")
    corpus = open_corpus(path, settings.passage_chars, folder)
    encoder = Encoder(args.encoder or recorded or default, args.device)
    build_index(corpus, encoder, folder, args.kind, args.vectors)
    print(f"{folder} now indexes {len(corpus):,} passages ({args.kind}).")
    print(f"Search it with `retriever: faiss`, `corpus: {args.corpus}` and `index: {folder}` under `env`.")


def _add_serve(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "serve",
        help="answer Search-R1's POST /retrieve",
        description="Serve a corpus to any number of evaluations and training runs. There is no authentication.",
    )
    parser.add_argument("corpus", type=Path, help=_CORPUS)
    parser.add_argument("--index", type=Path, help="a folder from `verl-ext index`, or a faiss file")
    parser.add_argument("--retriever", choices=("bm25", "faiss"), help="default: faiss with --index or --encoder")
    parser.add_argument("--encoder", help="an E5 model (default: the index's)")
    parser.add_argument("--device", help=_DEVICE)
    parser.add_argument("--nprobe", type=int, help="lists that an IVF index searches (default: 256)")
    parser.add_argument("--ef-search", type=int, help="breadth of an HNSW search (default: 128)")
    parser.add_argument("--passage-chars", type=int, help=_PASSAGE_CHARS)
    parser.add_argument("--bm25-terms", help="any_script (the default), or english, as the published tasks have it")
    parser.add_argument("--top-k", type=int, default=3, help="passages for a request that names no number (default: 3)")
    parser.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1, this machine only")
    parser.add_argument("--port", type=int, default=8000, help="default: 8000; 0 takes a free one")
    add_encoding_flag(parser)
    parser.set_defaults(run=_serve)


def _serve(args: argparse.Namespace) -> None:
    from ragen_tasks.retrieval.server import MAX_TOP_K, listen, serve

    if not 1 <= args.top_k <= MAX_TOP_K:
        raise InputError(f"--top-k must be from 1 to {MAX_TOP_K}.")
    given = {key: value for key, value in vars(args).items() if key in RetrieverSettings.model_fields}
    given["retriever"] = args.retriever or ("faiss" if args.index or args.encoder else "bm25")
    if given["retriever"] == "bm25":
        given["bm25_terms"] = args.bm25_terms or "any_script"
    settings = RetrieverSettings.parse({key: value for key, value in given.items() if value is not None}, "serve")
    path = args.corpus.resolve()
    check_size(path, settings)
    listener, url = listen(args.host, args.port)  # first, since a large index is slow to open
    with listener:
        retriever = open_local(open_corpus(path, settings.passage_chars, settings.index), settings)
        print(f"Serving {len(retriever.corpus):,} passages with {settings.retriever} at {url}", flush=True)
        serve(retriever, listener, args.top_k)


def _add_doctor(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="check a training run without starting it",
        description="Check versions, config, data, retriever, judge, and that packed rows are exact on the model. "
        "With ext.device=cuda, a machine without GPUs checks a run for one that has them.",
    )
    parser.add_argument("overrides", nargs="*", help="what you would give main_ppo, such as +ext=starpo")
    parser.add_argument("--config-path", "-cp", help="as in main_ppo: the absolute path of your config's folder")
    parser.add_argument("--config-name", "-cn", help="as in main_ppo: your config's name")
    parser.add_argument("--config-dir", "-cd", help="as in main_ppo: one more folder to look for configs in")
    parser.set_defaults(run=_doctor)


def _doctor(args: argparse.Namespace) -> None:
    sys.path.insert(0, str(Path.cwd()))  # as `python -m verl.trainer.main_ppo` has it
    with needing_extra("train"):
        from verl_ext.trainer.launch.doctor import examine

    for line in examine(args.overrides, args.config_path, args.config_name, args.config_dir):
        print(line, flush=True)
    print("No fault found.")


def _add_export(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "export",
        help="turn a checkpoint into a model that lm_eval loads",
        description="Merge the shards of a checkpoint's actor, and its LoRA if it has one, into one model folder.",
    )
    parser.add_argument("checkpoint", type=Path, help="a global_step_N folder, or a run's folder for its latest")
    parser.add_argument("-o", "--out", type=Path, required=True, help="a new folder")
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="default: the one that it was trained in, or float32 for a LoRA",
    )
    parser.add_argument("--trust-remote-code", action="store_true", help="for a model that brings its own code")
    parser.set_defaults(run=_export)


def _export(args: argparse.Namespace) -> None:
    with needing_extra("train"):
        from verl_ext.trainer.checkpoints.export import export

    print(export(args.checkpoint, args.out, args.dtype, args.trust_remote_code))


if __name__ == "__main__":
    sys.exit(main())
