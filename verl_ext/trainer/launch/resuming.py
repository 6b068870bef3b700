"""Settling how many steps a run takes, and from where."""

from collections.abc import Iterator, Sized
from pathlib import Path

from omegaconf import OmegaConf

from ragen_tasks.errors import InputError
from ragen_tasks.settings.spec import counted
from verl_ext.config.view import RunConfig
from verl_ext.trainer.checkpoints import manifest
from verl_ext.trainer.checkpoints.identity import RunIdentity


class Finished(Exception):
    """The same run has taken all of its steps."""


def settle_steps(config: RunConfig, dataset: Sized) -> Iterator[str]:
    """Fit the number of steps to the training set, and say where the run resumes and what it keeps."""
    trainer = config.trainer
    steps = trainer.total_epochs * (len(dataset) // config.batch_size)
    if steps < (trainer.total_training_steps or 0):  # verl would stop there too, with no last checkpoint or validation
        yield f"WARNING: trainer.total_epochs={trainer.total_epochs} ends the run after {steps} steps."
        trainer.total_training_steps = steps
    if trainer.total_training_steps is not None:
        steps = trainer.total_training_steps
    if trainer.val_only and not trainer.val_before_train:
        raise InputError("trainer.val_only needs trainer.val_before_train=true. Without it, verl would train.")
    if steps < 1 and not trainer.val_only:
        raise InputError("The run has no step to take. Raise trainer.total_training_steps or trainer.total_epochs.")

    run, done = RunIdentity.of(config, dataset), 0
    if folder := manifest.resume_point(config, run):
        state = manifest.read_state(folder)
        done = state.step
        if done >= steps and not trainer.val_only:
            raise _nothing_left(config, folder, state, steps)
        yield from _resume(config, folder, run, state.run)
    if trainer.val_only:
        return
    left = counted(steps - done, "step")
    if trainer.save_freq <= 0:
        yield f"{left}, with no checkpoint (trainer.save_freq)."
        return
    saved = manifest.states(Path(trainer.default_local_dir))
    if later := [folder for folder, state in saved.items() if state.step > done and manifest.is_complete(folder)]:
        raise InputError(
            f"{later[-1]} is a complete checkpoint past this run's start, and could be overwritten. Set "
            "trainer.experiment_name (or trainer.default_local_dir, if you gave that), or delete it."
        )
    if trainer.save_freq >= steps:
        yield f"{left}, with a checkpoint of the last in {trainer.default_local_dir}."
        return
    kept = trainer.max_actor_ckpt_to_keep
    which = f"the best and the last {kept} are kept (trainer.max_actor_ckpt_to_keep)" if kept else "all are kept"
    yield f"{left}, with a checkpoint every {trainer.save_freq} in {trainer.default_local_dir}; {which}."


def _nothing_left(config: RunConfig, folder: Path, state: manifest.CheckpointState, steps: int) -> Exception:
    """Only a run that is known to be the same one ends well."""
    text = (
        f"nothing is left to do: {folder} is at step {state.step}, and the run ends at {steps}. Raise "
        "trainer.total_training_steps to go on, or set trainer.experiment_name for a new run."
    )
    is_same = config.trainer.resume_mode == "auto" and state.run.settings is not None
    return Finished(text) if is_same else InputError(text)


def _resume(config: RunConfig, folder: Path, run: RunIdentity, earlier: RunIdentity) -> Iterator[str]:
    changes = run.changes(earlier)
    yield f"resuming from {folder}. For a new run, set trainer.experiment_name."
    if changes:
        yield f"that checkpoint had {'; '.join(changes.values())}."
    if earlier.settings is None:
        yield "WARNING: it was saved without its settings, so they cannot be compared with these."
    for role in config.trained_roles:
        if any(key.startswith(f"{role}.optim.") for key in changes):  # the saved optimizer would bring its own back
            OmegaConf.update(config.raw, f"{role}.checkpoint.load_contents", ["model"])
            yield f"{role}.optim has changed, so that optimizer and its schedule start afresh."
