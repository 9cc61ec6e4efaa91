"""Errors as Prefect's states.

Prefect would store a raised error whole, with its causes, and these may quote a document or a URL that holds a token.
So a task returns a state with a message that is fit to store, and its caller raises the error again.
"""

import logging
import traceback
from typing import Any

from prefect import State, get_run_logger
from prefect.exceptions import ExternalSignal, PrefectSignal
from prefect.states import Cancelled, Failed

from lmcore.base.errors import LmcoreError, explain, is_explainable, is_storage_client_error, is_transient
from lmcore.base.redaction import redact, without_quotations
from lmcore.base.stopping import Stopped
from lmcore.base.terminal import one_line


class Failure:
    """Carries an error past Prefect, which logs what a state holds."""

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __repr__(self) -> str:
        return type(self.error).__name__


def is_request_to_stop(error: BaseException) -> bool:
    return isinstance(error, Stopped | KeyboardInterrupt | ExternalSignal | PrefectSignal)


def state_of(error: BaseException) -> State:
    """Return a task's last state. One that stopped because another job failed is cancelled, and so not red."""
    if is_request_to_stop(error):
        return Cancelled(data=Failure(error), message="It was asked to stop.")
    log_if_unexpected(error)
    return Failed(data=Failure(_without_secrets(error)), message=public_message(error))


def unwrap(result: Any) -> Any:
    """Return a task's result, or raise its error."""
    if isinstance(result, Failure):
        raise result.error
    if isinstance(result, BaseException):  # of Prefect itself, or of the cluster
        raise result
    return result


def error_in(state: State) -> BaseException | None:
    return state.data.error if isinstance(state.data, Failure) else None


def public_message(error: BaseException) -> str:
    """Return what Prefect may store of an error. Nobody knows what the message of a bug holds."""
    if not is_explainable(error):
        return f"An unexpected {type(error).__name__}. The monitor and report.html have its message."
    return one_line(without_quotations(explain(error)))


def log_if_unexpected(error: BaseException) -> None:
    """Log where a bug struck. The frames hold code, and no values."""
    if not is_explainable(error):
        frames = "".join(traceback.format_tb(error.__traceback__))
        get_run_logger().log(logging.ERROR, "%s%s", frames, public_message(error))


def _without_secrets(error: BaseException) -> BaseException:
    """Return an error that may be printed with its causes."""
    if is_storage_client_error(error):
        return ConnectionError(redact(str(error) or type(error).__name__))
    full_text = "".join(traceback.format_exception(error))
    if isinstance(error, LmcoreError) or redact(full_text) == full_text:
        return error
    kind = OSError if is_transient(error) else LmcoreError
    return kind(redact(f"{type(error).__name__}: {error}"))
