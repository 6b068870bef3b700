"""Keeping the keys in --model_args out of lm-eval's log, table and results, which all repeat the arguments."""

import logging
import re
from typing import Any

from lm_eval.api.model import LM
from lm_eval.utils import simple_parse_args_string

from ragen_tasks.harness.arguments import argument, is_command
from ragen_tasks.results.privacy import secret_values, without_secrets


def secrets() -> list[str]:
    """Those of the evaluation in progress."""
    return secret_values(_model_args())


def filter_the_log() -> None:
    """lm-eval logs the arguments before it loads any task."""
    logging.getLogger("lm_eval.evaluator").addFilter(_mask)


def mask_in_results(lm: LM) -> None:
    """The model has its keys by now. A program's own arguments stay as they are, since it may use them again."""
    given, masked = argument("model_args"), without_secrets(arguments := _model_args())
    if masked == arguments:
        return
    if isinstance(given, dict) and is_command():  # which prints this very object
        given.update(masked)
    else:  # lm-eval lays what this returns over its record of the arguments
        usual = getattr(lm, "get_model_info", dict)
        lm.get_model_info = lambda: {**usual(), "model_args": masked}


def _model_args() -> dict[str, Any]:
    given = argument("model_args") or {}
    return simple_parse_args_string(given) if isinstance(given, str) else given


def _mask(record: logging.LogRecord) -> bool:
    for secret in secrets():
        wrapped = r"\s*".join(map(re.escape, secret))  # it breaks long lines anywhere
        record.msg, record.args = re.sub(wrapped, "***", record.getMessage()), ()
    return True
