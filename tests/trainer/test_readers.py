"""Each of verl's settings takes effect, or the run says at its start why not."""

import re
from pathlib import Path

import pytest
import verl
from omegaconf import OmegaConf

from ragen_tasks.errors import InputError
from support.verl_runs import compose_config
from verl_ext.config import readers
from verl_ext.config.recipes import flattened, recipe_names
from verl_ext.config.view import RunConfig
from verl_ext.trainer.launch.machines import settle_hardware
from verl_ext.trainer.launch.names import check_names, join_external_modules
from verl_ext.trainer.launch.refusals import idle_settings, refuse_unread, verls_defaults

ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
MODULES = "ray_kwargs.ray_init.runtime_env.env_vars.VERL_USE_EXTERNAL_MODULES"


def config_of(overrides, recipe="agentic_rag"):
    given = (f"++{override}" for override in overrides.split())
    return RunConfig(compose_config(f"+ext={recipe}", "ext.device=cpu", *given))


def test_the_defaults_are_those_that_verl_composes_and_each_has_an_entry():
    stock = flattened(OmegaConf.to_container(compose_config()))
    assert stock == verls_defaults() | {"model_engine": "dp"}
    assert [key for key in stock if readers.reader_of(key) is readers.UNKNOWN and "_target_" not in key] == []


def test_a_key_that_counts_as_read_is_named_in_the_code_that_a_run_executes():
    others = re.compile(
        "megatron|veomni|sglang|trtllm|titan|automodel|mindspeed|_async_policy|separat|one_step|sft_|v0"
    )
    root = Path(verl.__file__).parent
    sources = [path for path in root.rglob("*.py") if not others.search(str(path.relative_to(root)))]
    code = "".join(path.read_text() for path in sources if path.name != "ray_trainer.py")
    named = set(re.findall(r"""[."'](\w+)""", code))
    handed_on = "*._target_ transfer_queue ray_kwargs *profiler*"  # whole, to other packages
    heeded = [key for key in verls_defaults() if readers.reader_of(key).is_heeded is not readers.never]
    unnamed = {key for key in heeded if key.rpartition(".")[2] not in named and not readers.matches(key, handed_on)}
    assert unnamed == set()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"{ROLLOUT}.multi_turn.max_assistant_turns=3", "Set ext.max_turns"),
        (f"{ROLLOUT}.multi_turn.enable=true", "use +ext=pop_mask"),
        (f"{ROLLOUT}.response_length=64", "Set ext.max_tokens"),
        (f"{ROLLOUT}.prompt_length=64", "Set ext.max_context_tokens"),
        (f"{ROLLOUT}.val_kwargs.do_sample=true", "greedy if val_kwargs.temperature=0"),
        (f"{ROLLOUT}.repetition_penalty=1.1", "always samples with 1"),
        (f"{ROLLOUT}.quantization=fp8", "only vLLM"),
        (f"{ACTOR}.grad_clip=0.5", "set actor.optim.clip_grad"),
        (f"{ACTOR}.clip_ratio=0.3", "clip_ratio_low and clip_ratio_high"),
        (f"{ACTOR}.tau_pos=2", "loss_mode=sapo"),
        (f"{ACTOR}.use_kl_loss=false {ACTOR}.kl_loss_coef=0.5", "use_kl_loss=true"),
        ("actor_rollout_ref.model.lora_alpha=8", "no LoRA"),
        ("algorithm.kl_ctrl.kl_coef=0.1", "use_kl_in_reward=true"),
        ("algorithm.gamma=0.9", "does not discount"),
        ("algorithm.use_pf_ppo=true", "advantages of others"),
        ("critic.optim.lr=0.1", "no critic"),
        ("custom_reward_function.path=mine.py", "older verls"),
        ("reward.custom_reward_function.name=mine", "set reward.custom_reward_function.path too"),
        ("reward.reward_kwargs.max_resp_len=9", "reward.reward_manager.name=dapo"),
        ("trainer.device=npu", "set ext.device"),
        ("data.truncation=left", "tasks read their own files"),
        ("algorithm.filter_groups.enable=true trainer.v1.sampler.custom_sampler.path=a.py", "custom sampler"),
        ("trainer.save_frequency=3", "Did you mean 'trainer.save_freq'?"),
        ("ext.turn_gamma=0.5", "ext.bi_level_gae=true"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused_with_the_one_to_use(overrides, message):
    with pytest.raises(InputError, match=re.escape(message)) as refusal:
        refuse_unread(config_of(overrides))
    assert any(override.partition("=")[0] in str(refusal.value) for override in overrides.split())


@pytest.mark.parametrize(
    "overrides",
    [
        f"{ACTOR}.use_kl_loss=false {ACTOR}.kl_loss_coef=0 algorithm.kl_ctrl.kl_coef=0",
        f"{ROLLOUT}.val_kwargs.do_sample=true {ROLLOUT}.val_kwargs.temperature=1",
        "algorithm.adv_estimator=gae algorithm.gamma=0.9 critic.optim.lr=0.1",
        f"mine.rate=0.1 {ACTOR}.optim.lr=${{mine.rate}}",
        "mine.rate=0.1 trainer.checkpoint_callback_class=mine.Callback",
        "reward.reward_manager.name=dapo reward.reward_kwargs.max_resp_len=9",
    ],
)
def test_settings_that_hold_pass_without_a_word(overrides):
    refuse_unread(config := config_of(overrides))
    assert list(idle_settings(config)) == []


def test_tuning_a_part_that_the_run_lacks_is_warned_of_and_a_recipes_own_value_may_lie_idle():
    config = config_of(f"{ROLLOUT}.gpu_memory_utilization=0.3 {ROLLOUT}.enforce_eager=true")
    refuse_unread(config)
    assert list(idle_settings(config)) == [
        f"WARNING: {ROLLOUT}.gpu_memory_utilization, {ROLLOUT}.enforce_eager have no effect: the run has no vLLM."
    ]
    refuse_unread(config_of(f"{ACTOR}.use_kl_loss=false ext.rewards.judge=lexical", "agentic_rag_paper"))
    with pytest.raises(InputError, match=r"kl_loss_coef=0\.04"):  # it is the user's, though another recipe has it too
        refuse_unread(config_of(f"{ACTOR}.kl_loss_coef=0.04", "starpo"))


@pytest.mark.parametrize("recipe", sorted(set(recipe_names()) - {"base", "core"}))
def test_no_recipe_sets_what_nothing_reads_also_once_it_is_saved_and_started_again(recipe):
    config = config_of("ext.rewards.judge=lexical" if "paper" in recipe else "", recipe)
    for _ in range(2):
        settle_hardware(config := RunConfig(config.raw))
        assert list(idle_settings(config)) == []


def test_pop_mask_reads_verls_dataset_and_tools_and_refuses_the_keys_of_tasks():
    refuse_unread(
        config_of(f"data.truncation=left {ROLLOUT}.multi_turn.enable=true {ROLLOUT}.response_length=9", "pop_mask")
    )
    refuse_unread(config_of("ext.allow_overlap=true ext.max_gap=0.5", "pop_mask"))
    with pytest.raises(InputError, match=r"ext\.rewards\.format=0\.1 would have no effect: it is for tasks"):
        refuse_unread(config_of("ext.rewards.format=0.1", "pop_mask"))


@pytest.mark.parametrize(
    ("overrides", "weights"),
    [("", "token"), ("algorithm.rollout_correction.bypass_mode=true", None), ("trainer.v1.trainer_mode=sync", None)],
)
def test_an_asynchronous_run_corrects_for_stale_weights_and_drops_no_slow_episode(overrides, weights):
    settle_hardware(config := config_of(f"trainer.v1.trainer_mode=colocate_async {overrides}", "pop_mask"))
    assert config.algorithm.rollout_correction.rollout_is == weights
    assert config.trainer.v1.sampler.max_off_policy_strategy == "wait" and list(idle_settings(config)) == []


def test_pop_mask_changes_no_default_that_shapes_training():
    ours = flattened(OmegaConf.to_container(config_of("", "pop_mask").raw))
    del ours["algorithm.rollout_correction.rollout_is"]  # which the test above resolves
    changed = {key for key, value in verls_defaults().items() if ours.get(key, value) != value}
    assert {key for key in changed if key.startswith(("algorithm", "data", "reward")) or ".optim." in key} == {
        "data.dataloader_num_workers",
        "reward.num_workers",
    }
    assert not [key for key in changed if re.search("mini_batch|clip|kl_|loss|temperature|agent_loop", key)]


def test_the_users_modules_reach_the_workers_after_ours(monkeypatch):
    monkeypatch.setenv("VERL_USE_EXTERNAL_MODULES", "from_shell, verl_ext.trainer.plugin")
    join_external_modules(config := config_of(f"{MODULES}=from_config"))
    assert config.select(MODULES) == "verl_ext.trainer.plugin,from_config,from_shell"


REWARD = "reward.custom_reward_function.path=pkg://support.verl_rewards reward.custom_reward_function.name"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("algorithm.adv_estimator=grop", "Did you mean 'grpo'?"),
        ("algorithm.adv_estimator=remax", "the reward of a greedy rollout"),
        ("algorithm.adv_estimator=gae critic.enable=false", "needs a critic's values"),
        (f"{ACTOR}.policy_loss.loss_mode=gpso", "Did you mean 'gspo'?"),
        (f"{ACTOR}.loss_agg_mode=mean", "loss_agg_mode"),
        (f"{ACTOR}.kl_loss_type=k4", "verl has no k4"),
        (f"{ACTOR}.optim.optimizer=Adum", "no attribute 'Adum'"),
        (f"{ACTOR}.optim.lr_scheduler_type=linear", "actor.optim"),
        (f"{ROLLOUT}.name=vlm", "Did you mean 'vllm'?"),
        (f"{ROLLOUT}.agent.default_agent_loop=tool_agent", "cannot play tasks. Use it with +ext=pop_mask"),
        (f"{ROLLOUT}.agent.default_agent_loop=tool_agnet", "Did you mean 'tool_agent'?"),
        (f"{REWARD}=absent", "absent"),
        (f"{REWARD}=without_extra_info", "must take the keyword arguments data_source, solution_str"),
        (f"{REWARD}=compute_score reward.custom_reward_function.reward_kwargs.bonsu=1", "argument 'bonsu'"),
        ("reward.reward_manager.name=dapoo", "dapoo"),
        ("reward.reward_manager.name=dapo reward.reward_kwargs.overlong_buffer_cfg.enable=true", "max_resp_len must"),
        ("data.custom_cls.path=null", "use +ext=pop_mask"),
        ("trainer.logger=[wanb]", "Did you mean 'wandb'?"),
        ("trainer.checkpoint_callback_class=absent.Callback", "trainer.checkpoint_callback_class"),
        (f"{MODULES}=absent_module", "No module named 'absent_module'"),
    ],
)
def test_a_name_that_leads_nowhere_is_refused(overrides, message):
    join_external_modules(config := config_of(overrides))
    with pytest.raises(InputError, match=re.escape(message)):
        check_names(config)


def test_names_that_the_users_modules_register_are_found_and_their_signatures_checked(tmp_path, monkeypatch):
    (tmp_path / "my_estimators.py").write_text(
        "from verl.trainer.ppo.core_algos import register_adv_est\n"
        "register_adv_est('fitting')(lambda token_level_rewards, response_mask, **more: None)\n"
        "register_adv_est('unfitting')(lambda rewards: None)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    own = f"{MODULES}=my_estimators algorithm.adv_estimator"
    check_names(config_of(f"{own}=fitting"))
    with pytest.raises(InputError, match="adv_estimator=unfitting must take the keyword arguments token_level"):
        check_names(config_of(f"{own}=unfitting"))
