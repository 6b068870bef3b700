"""The choice of hardware and the checks at start. GPUs are pretended: nothing here runs on one."""

import os
import re
import shutil
import subprocess
import sys
import weakref
from contextlib import nullcontext
from unittest.mock import patch

import pytest
from omegaconf import OmegaConf
from transformers import AutoConfig
from verl.utils.config import validate_config

from ragen_tasks.envs.qa.task import RagTask
from ragen_tasks.errors import InputError
from ragen_tasks.spec import load_spec
from ragen_tasks.utils.flashinfer import sampler_variables
from support import write_rows
from support.own_loops import write_recipe
from support.verl_runs import compose_config
from verl_ext.config import hardware
from verl_ext.config.schema import ExtSettings
from verl_ext.config.view import RunConfig
from verl_ext.trainer.dataset import TaskDataset, close_tasks, open_tasks
from verl_ext.trainer.launch import machines
from verl_ext.trainer.launch.checks import check_run, refuse_copies_on_gpus
from verl_ext.trainer.launch.doctor import examine

ASYNC = "trainer.v1.trainer_mode=colocate_async"
TEACHER = "distillation.enabled=true distillation.teacher_models.teacher_model.model_path"


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(hardware, "local_gpus", lambda: 0)
    monkeypatch.setattr(hardware, "nvidia_device_files", lambda: False)
    with patch.dict(os.environ, RAY_TMPDIR=str(tmp_path), RAY_ADDRESS=""):
        yield


def settled(*overrides):
    config = compose_config("+ext=agentic_rag", "ext.env.train_size=128", *overrides)
    return config, machines.settle_hardware(RunConfig(config))


def checked(config):
    return check_run(RunConfig(config))


def pretend_gpus(monkeypatch, count):
    monkeypatch.setattr(hardware, "local_gpus", lambda: count)
    monkeypatch.setattr(machines, "find_spec", lambda name: object())


def test_without_a_gpu_the_cpu_backend_is_chosen():
    config, said = settled()
    assert "the CPU (no NVIDIA device and no Ray cluster): HuggingFaceTB/SmolLM2-135M-Instruct, transformers" in said
    assert config.ray_kwargs.ray_init.runtime_env.env_vars.VERL_PLATFORM == "cpu"
    assert config.trainer.logger == ["console"]


@pytest.mark.parametrize("gpus", [1, 3, 8])
def test_with_gpus_the_config_is_vllm_fsdp2_and_qwen_and_passes_verls_validation(monkeypatch, tiny_agent, gpus):
    pretend_gpus(monkeypatch, gpus)
    config, said = settled()
    assert f"{gpus} GPU(s) (an NVIDIA device): Qwen/Qwen2.5-1.5B-Instruct, vllm rollouts, fsdp2" in said
    assert "VERL_PLATFORM" not in config.ray_kwargs.ray_init.runtime_env.env_vars
    assert config.actor_rollout_ref.actor.ppo_mini_batch_size % gpus == 0
    assert re.findall(r"\$\{.*", OmegaConf.to_yaml(config)) == ["${ext}"]  # the dataset's copy

    config, _ = settled(f"actor_rollout_ref.model.path={tiny_agent}", "algorithm.adv_estimator=gae")
    validate_config(config, use_reference_policy=True, use_critic=True)
    assert list(checked(config))[-1].startswith("agentic_rag_mini: up to 10 turns of 256 tokens")
    parts = config.actor_rollout_ref
    assert (parts.model.use_fused_kernels, parts.rollout.max_model_len) == (True, 4096)


def test_ext_device_and_other_overrides_win(monkeypatch):
    pretend_gpus(monkeypatch, 2)
    assert "the CPU (ext.device=cpu): mine," in settled("ext.device=cpu", "actor_rollout_ref.model.path=mine")[1]


def test_auto_never_falls_to_the_cpu_when_something_hints_at_gpus(monkeypatch, tmp_path):
    assert "a Ray cluster at head:6379" in settled("+ray_kwargs.ray_init.address=head:6379")[1]
    with patch.dict(os.environ, RAY_ADDRESS="auto"):
        assert "vllm" in settled()[1]
    with pytest.raises(InputError, match="needs a running Ray cluster"):
        settled("trainer.nnodes=2")
    monkeypatch.setattr(hardware, "nvidia_device_files", lambda: True)
    with pytest.raises(InputError, match=r"torch can use none.*ext.device=cpu"):
        settled()
    (tmp_path / "ray").mkdir()
    (tmp_path / "ray/ray_current_cluster").write_text("started:6379")
    assert "a Ray cluster at started:6379" in settled()[1]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("ext.device=gpu", "device: Input should be 'auto', 'cpu' or 'cuda'"),
        ("+ext.pop_masks=off", "Did you mean 'pop_mask'?"),
        ("ext.tasks=[agentic_rag_min]", "Did you mean 'agentic_rag_mini'?"),
        ("ext.tasks=[agentic_rag_mini,agentic_rag_mini]", "twice"),
        ("ext.tasks=3", "tasks: Input should be a valid list"),
        ("ext.tasks=[ragen_sokoban]", "unknown key 'train_size'"),
        ("ext.tasks=[ragen_bandit] ext.env=3", "ext.env must hold keys and values"),
        ("ext.rejection.keep=50", "rejection.keep: Input should be less than or equal to 1"),
        ("ext.rejection.keep=half", "rejection.keep: Input should be a valid number"),
        ("ext.rejection.rule=paper algorithm.adv_estimator=gae", "biases a critic"),
        ("ext.rejection.rule=paper algorithm.use_kl_in_reward=true", "set ext.rejection.rule=upper_bound"),
        ("+ext.rewards.retreival=0", "Did you mean 'retrieval'?"),
        ("+ext.rewards.custom.mine={function:absent.f,weight:1}", "absent"),
        ("+ext.rewards.custom.mine={function:os.getcwd,weight:1}", "must be a function getcwd(transcript, instance)"),
        ("data.train_files=absent.jsonl", "Cannot read absent.jsonl"),
        ("data.train_batch_size=129", "only 128 training instances"),
        ("actor_rollout_ref.actor.ulysses_sequence_parallel_size=2", "bypasses the pop mask"),
        ("trainer.v1.trainer_mode=separate_async", "Use sync or colocate_async"),
        (f"{ASYNC} actor_rollout_ref.rollout.calculate_log_probs=false", "Set rollout.calculate_log_probs=true"),
        ("distillation.enabled=true", "needs a model in distillation.teacher_models.teacher_model.model_path"),
        (f"{TEACHER}=absent distillation.distillation_loss.loss_mode=forward_kl_topk", "only the sampled tokens"),
        (f"{TEACHER}=absent distillation.distillation_loss.loss_mode=k1", "backpropagating k1 loss is incorrect"),
        (f"{TEACHER}=./absent", "model_path: verl cannot open ./absent"),
        ("data.max_prompt_length=20", "data.max_prompt_length needs"),
        ("ext.max_context_tokens=9000", "Set ext.max_context_tokens=4096"),
        ("actor_rollout_ref.actor.strategy=fsdp", "needs GPUs. On the CPU, use fsdp2"),
        ("data.max_response_length=40", "may have 48 tokens. Remove it, and set ext.max_tokens"),
        (
            "trainer.v1.sampler.custom_sampler.path=pkg://queue trainer.v1.sampler.custom_sampler.name=Queue",
            "Queue must be a subclass of verl's ReplayBuffer",
        ),
        ("algorithm.filter_groups.enable=true algorithm.filter_groups.metric=null", "filter_groups has no metric"),
        ("model_engine=megatron", "the pop mask is in the FSDP engine"),
        ("actor_rollout_ref.model.lora.rank=8", "FSDP reads model.lora_rank"),
        ("critic.model.use_fused_kernels=true", "not values"),
        ("actor_rollout_ref.rollout.n=1", "GRPO learns nothing from the outcome of one rollout"),
        ("reward.reward_model.enable=true", "Set ext.outcome=judge"),
        ("ext.bi_level_gae=true", "Set algorithm.adv_estimator=gae"),
        ("+ext.bilevel_gae=true", "Did you mean 'bi_level_gae'?"),
        ("actor_rollout_ref.rollout.temperature=0", "Greedy rollouts"),
        ("trainer.n_gpus_per_node=3 data.train_batch_size=2", "8 episodes does not divide among 3 ranks"),
        ("actor_rollout_ref.rollout.tensor_model_parallel_size=2", "must divide the 1 rank"),
        ("ext.tasks=[ragen_sokoban,ragen_bandit]", "no task has the key 'train_size'"),
    ],
)
def test_a_run_that_cannot_work_is_refused_with_the_fix(tiny_agent, overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        list(checked(settled(f"actor_rollout_ref.model.path={tiny_agent}", *overrides.split())[0]))


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ("data.train_batch_size=10 ext.rejection.keep=0.25", "rejection by upper_bound keeps 12 of 40 episodes"),
        ("actor_rollout_ref.actor.ppo_mini_batch_size=2", "WARNING: rejection drops nothing"),
        (ASYNC, "asynchronous, with importance weights by token; no slow episode is dropped."),
        ("ext.rejection.rule=softmax_top_p", "WARNING: softmax_top_p drops about 10% of 2 instances"),
        ("ext.rewards.retrieval=0 ext.rewards.memory=0", "rewards: the outcome, format x 0.1."),
        ("trainer.total_epochs=1 trainer.total_training_steps=99", "ends the run after 64 steps"),
        ("ext.pop_mask=replay", "pop mask: replay."),
        ("ext.tasks=[ragen_bandit] ext.env.train_size=null", "ragen_bandit: up to"),
    ],
)
def test_the_run_says_what_its_settings_come_to(tiny_agent, overrides, said):
    assert said in "\n".join(checked(settled(f"actor_rollout_ref.model.path={tiny_agent}", *overrides.split())[0]))


def test_a_teacher_must_have_the_students_tokenizer_and_then_one_rollout_will_do(tiny_agent, tiny_gamer):
    student = [f"actor_rollout_ref.model.path={tiny_agent}", "actor_rollout_ref.rollout.n=1"]
    assert f"teacher: {tiny_agent}" in "\n".join(checked(settled(*student, *f"{TEACHER}={tiny_agent}".split())[0]))
    with pytest.raises(InputError, match="has another vocabulary"):
        list(checked(settled(*student, *f"{TEACHER}={tiny_gamer}".split())[0]))


PAPER = ["+ext=agentic_rag_paper", "ext.rewards.judge={url:'http://127.0.0.1:1/v1',model:big}"]


@pytest.mark.parametrize(
    ("gpus", "ablation", "mini_batch"),
    [
        (1, "ext.memory=full", 10),
        (8, "ext.rejection.rule=none", 16),
        (8, "ext.rewards.retrieval=0", 10),
        (4, "ext.rewards.memory=0", 10),
        (2, "ext.rewards.judge=rouge_l", 10),
    ],
)
def test_each_ablation_of_the_paper_is_one_override_and_passes_verls_validation(
    monkeypatch, tiny_agent, gpus, ablation, mini_batch
):
    pretend_gpus(monkeypatch, gpus)
    config = compose_config(*PAPER, ablation, f"actor_rollout_ref.model.path={tiny_agent}")
    assert "16 instances x 4 rollouts" in machines.settle_hardware(RunConfig(config))
    validate_config(config, use_reference_policy=True, use_critic=False)
    assert ExtSettings.of(config.ext).specs()[0].outcome == "f1"
    assert config.actor_rollout_ref.actor.ppo_mini_batch_size == mini_batch


@pytest.mark.parametrize(
    ("recipe", "task"), [(PAPER, "agentic_rag_mini_paper"), (["+ext=search_r1"], "search_r1_mini")]
)
def test_a_preset_plays_any_question_task_under_its_protocol(monkeypatch, recipe, task):
    pretend_gpus(monkeypatch, 8)
    [spec] = ExtSettings.of(compose_config(*recipe, "ext.tasks=[agentic_rag_nq]").ext).specs()
    keys = {"format", "memory", "pop_rule", "outcome", "max_turns", "max_tokens", "max_context_tokens"}
    assert spec.model_dump(include=keys) == load_spec(task).model_dump(include=keys)


def test_the_papers_preset_asks_for_its_judge():
    with pytest.raises(InputError, match=r"rewards\.judge: give an OpenAI"):
        machines.settle_hardware(RunConfig(compose_config(PAPER[0])))


def test_another_verl_is_refused(monkeypatch):
    monkeypatch.setattr("verl.__version__", "0.10.0")
    with pytest.raises(InputError, match=r"pip install verl==0\.9\.1"):
        settled()


@pytest.fixture
def dynamic_rope(tiny_agent, tmp_path):
    folder = shutil.copytree(tiny_agent, tmp_path / "model")
    config = AutoConfig.from_pretrained(folder)
    config.rope_parameters |= {"rope_type": "dynamic", "factor": 2.0}
    config.save_pretrained(folder)
    return [f"actor_rollout_ref.model.path={folder}"]


def test_a_model_that_no_mask_can_serve_is_replayed(dynamic_rope):
    config, _ = settled(*dynamic_rope)
    assert "pop mask: replay, since no mask can serve" in "\n".join(checked(config))
    assert config.ray_kwargs.ray_init.runtime_env.env_vars.VERL_EXT_POP_MASK == "replay"
    with pytest.raises(InputError, match=r"dynamic RoPE.*Set ext\.pop_mask=auto or replay"):
        list(checked(settled(*dynamic_rope, "ext.pop_mask=tree")[0]))


def test_a_small_gpu_machine_offers_ray_the_cpus_that_verl_reserves(monkeypatch):
    pretend_gpus(monkeypatch, 2)
    for cores, offered in {4: 10, 64: None}.items():
        monkeypatch.setattr(machines, "_cores", lambda cores=cores: cores)
        assert settled()[0].ray_kwargs.ray_init.num_cpus == offered


def test_a_clusters_workers_get_absolute_paths_and_the_data_folders(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JUDGE_API_KEY", "secret")
    write_rows(tmp_path / "q.jsonl", [])
    config, _ = settled("+ray_kwargs.ray_init.address=head:6379", "data.train_files=[q.jsonl]")
    assert (config.data.train_files, config.data.val_files) == ([str(tmp_path / "q.jsonl")], "task:validation")
    assert config.trainer.default_local_dir == str(tmp_path / "checkpoints/verl_ext/agentic_rag")
    assert os.environ["RAGEN_WEBSHOP_DIR"] == config.ray_kwargs.ray_init.runtime_env.env_vars.RAGEN_WEBSHOP_DIR
    assert "secret" not in OmegaConf.to_yaml(config)


def test_so_do_the_keys_that_are_declared_as_paths_or_code(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "c.jsonl", [{"text": "t"}])
    given = ["ext.env.corpus=c.jsonl", "ext.outcome=own.py:f", "ext.rejection.rule=own.py:g", "ext.system=c.jsonl"]
    ext = settled("+ray_kwargs.ray_init.address=head:6379", *given)[0].ext
    placed = [f"{tmp_path}/{name}" for name in ("c.jsonl", "own.py:f", "own.py:g")]
    assert [ext.env.corpus, ext.outcome, ext.rejection.rule, ext.system] == [*placed, "c.jsonl"]


def test_the_dataset_gets_the_settled_settings_too(monkeypatch, tmp_path, tiny_agent):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text("task: mine\nextends: agentic_rag_mini")
    cluster = "+ray_kwargs.ray_init.address=head:6379"
    config, _ = settled(cluster, "ext.tasks=[mine.yaml]", f"actor_rollout_ref.model.path={tiny_agent}")
    list(checked(config))
    assert config.data.ext.tasks == [str(tmp_path / "mine.yaml")]
    assert config.data.ext == config.ext  # or the trainer would open every task twice


def test_which_questions_train_and_which_validate(tmp_path):
    a, b = (
        write_rows(tmp_path / name, [{"id": f"{name}{i}", "question": f"{name}{i}?", "answer": "a"} for i in range(30)])
        for name in "ab"
    )
    corpus = write_rows(tmp_path / "corpus", [{"text": "t"}])

    def splits(*overrides):
        data = settled(f"ext.env.corpus={corpus}", *overrides)[0].data
        return [
            {row["id"] for _, row in TaskDataset(files, data).items} for files in (data.train_files, data.val_files)
        ]

    all_a, all_b = ({f"{name}{i}" for i in range(30)} for name in "ab")
    train, validation = splits(f"data.train_files=[{a},{b}]")
    assert (len(train), len(validation), train | validation) == (54, 6, all_a | all_b)
    assert splits(f"data.train_files={a}", f"data.val_files={b}") == [all_a, all_b]
    assert splits(f"data.train_files={a}", f"ext.env.questions={b}") == [all_a, all_b]
    assert splits(f"data.train_files=[{a},{b}]", f"data.val_files={b}") == [all_a, all_b]
    assert splits(f"data.train_files={a}", f"data.val_files={a}", "ext.allow_overlap=true") == [all_a, all_a]
    with pytest.raises(InputError, match=r"ext\.allow_overlap"):
        splits(f"data.train_files={a}", f"data.val_files={a}")
    with pytest.raises(InputError, match=r"Set data\.train_files"):
        splits(f"ext.env.questions={b}")


def test_without_ext_verl_is_as_if_we_were_not_installed(tmp_path):
    code = (
        "import sys, verl.trainer.main_ppo\n"
        "from hydra import compose, initialize_config_module\n"
        "initialize_config_module('verl.trainer.config', version_base=None)\n"
        "print(compose('ppo_trainer'), file=open(sys.argv[1], 'w'))\n"
        "assert not {'verl_ext.trainer', 'verl_ext.popmask', 'ragen_tasks'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, "with"], cwd=tmp_path, check=True)
    hidden = f"import sys; sys.modules['hydra_plugins'] = None\n{code}\nassert 'verl_ext' not in sys.modules"
    subprocess.run([sys.executable, "-c", hidden, "without"], cwd=tmp_path, check=True)
    assert (tmp_path / "with").read_text() == (tmp_path / "without").read_text()


def test_under_a_containers_quota_ray_is_offered_what_verl_reserves(monkeypatch):
    pretend_gpus(monkeypatch, 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(128), raising=False)
    monkeypatch.setattr("multiprocessing.cpu_count", lambda: 128)
    monkeypatch.setattr("ray._private.utils._get_docker_cpus", lambda: 16)
    assert settled()[0].ray_kwargs.ray_init.num_cpus == 28
    with pytest.raises(InputError, match=r"num_cpus=16 the run would wait for ever.*set 28"):
        settled("ray_kwargs.ray_init.num_cpus=16")


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """Makes the only programs on the PATH."""

    def make(name, output=""):
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{output}'\n")
        (tmp_path / name).chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.delenv("VLLM_USE_FLASHINFER_SAMPLER", raising=False)
    return make


def test_a_driver_too_old_for_torchs_cuda_is_refused(monkeypatch, programs):
    pretend_gpus(monkeypatch, 1)
    programs("nvidia-smi", "570.86.15")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.version.cuda", "12.8")
    settled()
    monkeypatch.setattr("torch.version.cuda", "13.0")
    with pytest.raises(InputError, match=r"driver 580 or later, and this machine has 570\.86\.15"):
        settled()


def test_without_nvcc_vllm_gets_a_sampler_that_needs_none(monkeypatch, programs):
    pretend_gpus(monkeypatch, 1)
    assert settled()[0].ray_kwargs.ray_init.runtime_env.env_vars.VLLM_USE_FLASHINFER_SAMPLER == "0"
    programs("nvcc")
    assert sampler_variables() == {}


def test_the_doctor_checks_a_gpu_run_from_a_machine_without_one(tiny_agent):
    run = ["+ext=starpo", "ext.device=cuda", "trainer.nnodes=2", f"actor_rollout_ref.model.path={tiny_agent}"]
    said = "\n".join(examine([*run, "ext.tasks=[ragen_bandit]"]))
    assert "16 GPU(s)" in said and "driver and vLLM are not checked" in said and "equals separate passes" in said


def test_the_users_levels_validate_a_run_on_other_files(tmp_path):
    def levels(name, widths):
        boards = (f"{'#' * (width + 5)}\n#@${' ' * width}.#\n{'#' * (width + 5)}\n" for width in widths)
        (tmp_path / name).write_text("\n".join(boards))
        return tmp_path / name

    files = [f"data.train_files={levels('train.xsb', range(6))}", f"ext.env.levels={levels('test.xsb', [7, 8])}"]
    data = compose_config("+ext=starpo", "ext.device=cpu", *files).data
    assert [len(TaskDataset(files, data)) for files in (data.train_files, data.val_files)] == [6, 2]


@pytest.fixture
def own_questions(tmp_path, tiny_agent):
    train = write_rows(tmp_path / "train.jsonl", [{"question": f"Who is {i}?", "answer": "a"} for i in range(4)])
    test = write_rows(tmp_path / "test.jsonl", [{"question": f"who  is {i}", "answer": "a"} for i in (3, 4, 5)])
    corpus = write_rows(tmp_path / "corpus.jsonl", [{"text": "text"}])
    files = [f"data.train_files={train}", f"data.val_files={test}", f"ext.env.corpus={corpus}"]
    return [*files, f"actor_rollout_ref.model.path={tiny_agent}"]


def test_validation_questions_are_left_out_of_training(own_questions):
    assert "3 training instances; 3 for validation.\n1 more" in "\n".join(checked(settled(*own_questions)[0]))


def test_each_file_is_read_once_for_both_sets(own_questions, monkeypatch):
    data, read, names = settled(*own_questions)[0].data, RagTask.read_instances, []
    monkeypatch.setattr(RagTask, "read_instances", lambda task, path: names.append(path.name) or read(task, path))
    for files in (data.train_files, data.val_files):
        TaskDataset(files, data)
    assert names == ["train.jsonl", "test.jsonl"]


def test_closing_the_tasks_frees_their_retriever(own_questions):
    config = RunConfig(settled(*own_questions)[0])
    TaskDataset(config.data.train_files, config.data, ext=config.ext)
    retriever = weakref.ref(open_tasks(config.ext)["agentic_rag_mini"]._shared)
    close_tasks()
    assert retriever() is None


def test_an_index_on_a_gpu_is_refused_where_every_worker_would_have_a_copy(own_questions, monkeypatch):
    monkeypatch.setattr(RagTask, "sharing", lambda task: nullcontext({"retriever": "url"}))
    on_gpu = [*own_questions, "ext.env.retriever=faiss", "ext.env.device=cuda:0"]
    refuse_copies_on_gpus(RunConfig(compose_config("+ext=agentic_rag", *on_gpu)))
    with pytest.raises(InputError, match="verl-ext serve CORPUS --device cuda:0"):
        refuse_copies_on_gpus(RunConfig(compose_config("+ext=agentic_rag", *on_gpu, "trainer.nnodes=2")))


def test_pop_mask_checks_the_users_parquet_file(tiny_agent, tmp_path):
    def said(loops, *overrides):
        run = [*write_recipe(tmp_path, loops), f"actor_rollout_ref.model.path={tiny_agent}", *overrides]
        config = compose_config("+ext=pop_mask", "actor_rollout_ref.actor.ppo_mini_batch_size=4", *run)
        machines.settle_hardware(RunConfig(config))
        return "\n".join(checked(config))

    with pytest.raises(InputError, match="4 of 4 validation prompts are trained on"):
        said(["tool_agent"], f"data.val_files={tmp_path}/train.parquet")
    said(["tool_agent"], f"data.val_files={tmp_path}/train.parquet", "trainer.val_before_train=false")  # none is played
    assert "a checkpoint of the last" in said(["tool_agent"])
    with pytest.raises(InputError, match="default_agent_loop=tool_agent"):
        said(["single_turn_agent"])
    with pytest.raises(InputError, match=r"cannot read data\.train_files=absent\.parquet"):
        said(["tool_agent"], "data.train_files=absent.parquet")
