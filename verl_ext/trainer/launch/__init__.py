"""What happens between composing the config and starting Ray: the hardware, the checks and the console."""

import gc
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from hydra.experimental.callback import Callback
from omegaconf import DictConfig
from ray.exceptions import RayTaskError
from rich.console import Console

from ragen_tasks.errors import InputError
from verl_ext.config.view import RunConfig
from verl_ext.trainer.dataset import close_tasks
from verl_ext.trainer.launch.checks import check_run
from verl_ext.trainer.launch.console import LOG_NAME, QuietConsole, show
from verl_ext.trainer.launch.machines import is_trial, settle_hardware, stay_on_this_machine
from verl_ext.trainer.launch.resuming import Finished
from verl_ext.trainer.monitoring.lines import PREFIX, QUIET_VARIABLE, say, say_warnings

_TRIAL = (
    "This is only a trial of the machinery: the CPU's defaults are too few and too small steps to learn from. "
    "To see a model learn on a CPU, run `make demo` in the repository. On GPUs the same command is a real run."
)


class Launch(Callback):
    """Runs in the process that the user started, and only under `+ext=`."""

    _log: Path | None = None  # set if the console is to be quiet
    _console: QuietConsole | None = None

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        """Complete `config`, or exit with the reason why the run cannot work."""
        # Hydra turns a callback's Exception into a warning and goes on; SystemExit gets through.
        try:
            for line in self._prepare(RunConfig(config)):
                show(Console(), PREFIX + line)
        except Finished as reason:
            say(str(reason))
            raise SystemExit(0) from None
        except InputError as error:
            raise SystemExit(f"{PREFIX}{error}") from None
        except Exception as error:
            raise SystemExit(f"{PREFIX}could not start: {type(error).__name__}: {error}") from error
        close_tasks()
        gc.freeze()  # or the last collection walks every imported module, for seconds

    def on_job_start(self, config: DictConfig, **kwargs: Any) -> None:
        """Send verl's output to the log."""
        if self._log:
            self._console = QuietConsole(self._log)
            self._console.open()

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **kwargs: Any) -> None:
        """If the run failed, exit with the cause. The traceback goes to the log."""
        if self._console is None:
            return
        self._console.close(patience=10 if job_return.status is JobStatus.COMPLETED else 2)
        try:
            _ = job_return.return_value  # Hydra raises the job's error here
        except Exception as error:
            traceback.print_exc(file=sys.stdout)
            cause = error.cause if isinstance(error, RayTaskError) else error
            self._console.restore_stderr()
            raise SystemExit(
                f"{PREFIX}the run failed. {type(cause).__name__}: {cause}\n{PREFIX}the traceback is in {self._log}."
            ) from None

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        """Refuse a sweep."""
        raise SystemExit(f"{PREFIX}--multirun is not supported. Start one run for each setting.")

    def _prepare(self, config: RunConfig) -> Iterator[str]:
        trainer = config.trainer
        is_a_trial = is_trial(config)
        is_quiet = config.is_recipes("logger") or "console" not in trainer.logger
        if is_quiet:
            say_warnings()
        yield settle_hardware(config)
        yield from check_run(config)
        if not config.cluster_address:
            stay_on_this_machine()
        if is_a_trial:
            yield _TRIAL
        log = Path(trainer.default_local_dir, LOG_NAME)
        try:
            log.parent.mkdir(parents=True, exist_ok=True)
            if is_quiet:
                log.touch()
        except OSError as error:
            raise InputError(f"Cannot write to trainer.default_local_dir: {error}") from None
        if is_quiet:
            self._log = log
            config.give_workers(**{QUIET_VARIABLE: "1"})
            yield f"verl's output goes to {log}. To see it here, set 'trainer.logger=[console]'."
