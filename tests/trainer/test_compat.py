"""What we use of verl's, TransferQueue's and Ray's insides is listed in compat.py, and is as listed. No Ray starts."""

import ast
import inspect
import os
import pkgutil
import subprocess
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from support import ROOT
from verl_ext.trainer import compat

FRAMEWORKS = ("verl", "ray", "transfer_queue")
SOURCES = [path for package in ("trainer", "cpu") for path in sorted((ROOT / "verl_ext" / package).rglob("*.py"))]
#: Private names that we use of other libraries: transformers, and Python's own.
OF_OTHERS = {"_attn_implementation", "_exit", "_replace"}
PYTHONS_OWN = {
    "__init__",
    "__cause__",
    "__class__",
    "__file__",
    "__module__",
    "__mro__",
    "__name__",
    "__version__",
    "__getattr__",
    "__str__",
    "__len__",
    "__getitem__",
}


@cache
def nodes_of(module):
    return list(ast.walk(ast.parse(Path(find_spec(module).origin).read_text(encoding="utf-8"))))


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def is_private(name):
    return name.startswith("_") and name != "_" and name not in PYTHONS_OWN


def names_in(nodes):
    """Every name that is defined, read or written."""
    for node in nodes:
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Name):
            yield node.id
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name


@pytest.mark.parametrize("internal", compat.INTERNALS, ids=lambda internal: internal.name)
def test_each_listed_name_is_still_there_and_still_used(internal):
    owner, module = pkgutil.resolve_name(internal.owner), internal.owner.partition(":")[0]
    if internal.parameters is None:
        assert internal.name in names_in(ast.walk(ast.parse(inspect.getsource(owner))))
    else:
        assert ", ".join(inspect.signature(getattr(owner, internal.name)).parameters) == internal.parameters
    # An override or a patch of what is no longer called would do nothing, in silence.
    uses = [node for node in nodes_of(internal.used_in or module) if not isinstance(node, ast.FunctionDef)]
    assert internal.name in names_in(uses) or internal.name == "__ray_ready__"  # which Ray only defines


def is_own_object(node):
    return ast.unparse(node) in ("self", "cls", "super()")


def private_names_used(path):
    """Those that the file imports from a framework, reads off another object, or shares with a base class of verl's."""
    module = module_name(path)
    for node in nodes_of(module):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] in FRAMEWORKS:
            yield from filter(is_private, [*node.module.split("."), *(alias.name for alias in node.names)])
        elif isinstance(node, ast.Import):
            yield from (part for alias in node.names for part in alias.name.split(".") if is_private(part))
        elif isinstance(node, ast.Attribute) and is_private(node.attr) and not is_own_object(node.value):
            yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "_replaced"):
            if isinstance(node.args[1], ast.Constant) and is_private(node.args[1].value):
                yield node.args[1].value
        elif isinstance(node, ast.ClassDef) and node.bases:
            yield from set(filter(is_private, names_in(ast.walk(node)))) & inherited_names(module, node.name)


def inherited_names(module, class_name):
    """Every name in the source of the class's bases that belong to a framework."""
    names = set()
    for base in getattr(import_module(module), class_name).__mro__:
        if base.__module__.split(".")[0] in FRAMEWORKS:
            names.update(names_in(ast.walk(ast.parse(inspect.getsource(base)))))
    return names


def test_the_private_names_in_use_are_exactly_the_listed_ones():
    used = {name for path in SOURCES for name in private_names_used(path)} - OF_OTHERS
    assert used == {internal.name for internal in compat.INTERNALS if is_private(internal.name)}


def test_whatever_compat_replaces_is_listed():
    nodes = nodes_of(compat.__name__)
    calls = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == "_replaced"]
    assigned = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    replaced = {call.args[1].value for call in calls} | {node.attr for node in assigned}
    assert replaced and replaced <= {internal.name for internal in compat.INTERNALS}


def patches_in(path):
    """Uses of `mock` and `setattr`, and assignments to an attribute of something imported."""
    nodes = nodes_of(module_name(path))
    imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    imported = {(alias.asname or alias.name).split(".")[0] for node in imports for alias in node.names}
    yield from (node for node in imports if "mock" in ast.unparse(node))
    for node in nodes:
        is_setattr = isinstance(node, ast.Name) and node.id == "setattr"
        is_assigned = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if is_setattr or (is_assigned and ast.unparse(node).split(".")[0] in imported - {"sys"}):
            yield node


def test_nothing_is_patched_outside_compat():
    others = [path for path in SOURCES if path.name != "compat.py"]
    assert [f"{path.name}:{node.lineno}" for path in others for node in patches_in(path)] == []


def test_a_patch_ends_with_its_block_even_after_an_error():
    stock = compat.transformer_impl.prepare_micro_batches
    with pytest.raises(ZeroDivisionError), compat.splitting_with(lambda: 1 / 0):
        compat.transformer_impl.prepare_micro_batches()
    assert compat.transformer_impl.prepare_micro_batches is stock


def test_a_model_is_built_beside_a_trl_without_the_value_head(tiny_agent, monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", ModuleType("trl"))
    monkeypatch.setattr(compat.monkey_patch, "is_trl_available", lambda: True)
    model = AutoModelForCausalLM.from_pretrained(tiny_agent)
    with pytest.raises(ImportError, match="AutoModelForCausalLMWithValueHead"):
        compat.monkey_patch.apply_monkey_patch(model, use_remove_padding=False)
    compat.ignore_trl()
    compat.monkey_patch.apply_monkey_patch(model, use_remove_padding=False)


GPU_RUN = """
import sys
from types import SimpleNamespace
from support.verl_runs import compose_config
from verl_ext.config import hardware
from verl_ext.trainer.launch import Launch, machines
from verl.workers.rollout.base import get_rollout_class
from verl.workers.rollout.replica import get_rollout_replica_class
from verl_ext.trainer.trainer import ExtTrainer

hardware.local_gpus, machines.find_spec = lambda: 1, lambda name: object()
config = compose_config("+ext=starpo", "ext.device=cuda", f"actor_rollout_ref.model.path={sys.argv[1]}")
Launch().on_run_start(config)
trainer = ExtTrainer(config)
trainer.llm_server_manager = SimpleNamespace(get_client=lambda kind: kind)
trainer.get_llm_client()
print([name for name in sys.modules if name.startswith("verl_ext.cpu")])
print(get_rollout_replica_class("transformers").__name__, get_rollout_class("transformers", "async").__name__)
"""


def test_a_gpu_run_imports_nothing_of_the_cpu_backend_unless_it_asks_for_its_server(tiny_agent, tmp_path):
    as_in_a_worker = {"VERL_USE_EXTERNAL_MODULES": "verl_ext.trainer.plugin", "VERL_ENGINE_VENDOR": "verl_ext"}
    env = {**os.environ, **as_in_a_worker, "VERL_ENGINE_DEVICE": "cuda", "RAY_ADDRESS": "", "RAY_TMPDIR": str(tmp_path)}
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    result = subprocess.run([sys.executable, "-c", GPU_RUN, tiny_agent], env=env, capture_output=True, text=True)
    assert result.stdout.splitlines()[-2:] == ["[]", "TransformersReplica WeightSender"], result.stderr


def test_a_vision_models_tokens_get_plain_positions_even_if_one_is_an_images(monkeypatch):
    from verl.experimental.agent_loop.agent_loop import AgentLoopWorker

    monkeypatch.setattr(compat.model_config, "hf_processor", lambda _: SimpleNamespace(get_rope_index=None))
    compat.count_positions_as_text()
    worker, ids = SimpleNamespace(processor=compat.model_config.hf_processor("model")), torch.tensor([[7, 8, 9]])
    assert AgentLoopWorker._compute_position_ids(worker, ids, torch.ones_like(ids), {}).tolist() == [[0, 1, 2]]
