"""The Hydra callback that settles the hardware, checks the input, and says what it found."""

import gc
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from ragen_tasks.errors import InputError
from verl_ext.config.schema import ExtSettings
from verl_ext.trainer.dataset import close_tasks
from verl_ext.trainer.launch.checks import check_run
from verl_ext.trainer.launch.machines import settle_hardware


class Launch(Callback):
    """Runs in the process that the user started, and only under `+ext=`."""

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        """Complete `config`, or exit with the reason why the run cannot work."""
        # Hydra turns a callback's Exception into a warning and goes on; SystemExit gets through.
        try:
            ext = ExtSettings.of(config.ext)
            print(f"verl_ext: {settle_hardware(config, ext)}", flush=True)
            for line in check_run(config, ext):
                print(f"verl_ext: {line}", flush=True)
        except InputError as error:
            raise SystemExit(f"verl_ext: {error}") from None
        except Exception as error:
            raise SystemExit(f"verl_ext: could not start: {type(error).__name__}: {error}") from error
        close_tasks()
        gc.freeze()  # or the last collection walks every imported module, for seconds

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        """Refuse a sweep."""
        raise SystemExit("verl_ext: --multirun is not supported. Start one run for each setting.")
