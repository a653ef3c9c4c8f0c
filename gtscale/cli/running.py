"""How a command starts, and how it ends on a user's mistake, a signal or a failed rank."""

import atexit
import errno
import gc
import os
import sys
import warnings

import typer

from gtscale.cli.out_of_memory import advising_on_memory
from gtscale.errors import UserError
from gtscale.runtime import torchrun
from gtscale.runtime.signals import Stopped

_FULL_COLLECTION_THRESHOLD = 100  # It is ten times Python's, so that importing torch sets off at most one.


def new_app(help: str) -> typer.Typer:
    return typer.Typer(help=help, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def run(app: typer.Typer, name: str) -> None:
    """Run a command, and report a `UserError` or a stop as one message from one rank, without a traceback."""
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    _collect_garbage_less_often()
    if torchrun.is_launched():
        _run_as_rank(app, name)
        return
    try:
        _call(app, name)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(torchrun.USER_ERROR_STATUS)
    except OSError as error:  # Such as standard output on a full disk.
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python would try again at its exit.
        print(f"error: Cannot write {error.filename or 'the output'}: {error.strerror}. Make room.", file=sys.stderr)
        sys.exit(torchrun.USER_ERROR_STATUS)
    except Stopped as stop:
        print(stop, file=sys.stderr)
        sys.exit(stop.status)


def _collect_garbage_less_often() -> None:
    """Save the seconds that Python spends on searching torch's objects for cycles, during the imports and at exit."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, _FULL_COLLECTION_THRESHOLD)
    atexit.register(gc.freeze)  # Importing a user's model takes this back.


def _call(app: typer.Typer, name: str) -> None:
    try:
        with advising_on_memory(command="".join(sys.argv[1:2])):
            app(prog_name=name)
    except OSError as error:  # Even asking whether such a path exists raises this.
        if error.errno != errno.ENAMETOOLONG:
            raise
        raise UserError(f"Cannot use {error.filename}: {error.strerror}. Choose a shorter name.") from None
    except ValueError as error:  # Python holds such bytes as surrogates, which Arrow and pydantic refuse.
        if "surrogates not allowed" not in str(error):
            raise
        name = next((repr(word) for word in sys.argv if not word.isprintable()), "The name of a file or folder")
        other = "" if sys.getfilesystemencoding() == "utf-8" else ", or set PYTHONUTF8=1"
        raise UserError(f"{name} is not UTF-8 text. Rename the file or folder{other}.") from None


def _run_as_rank(app: typer.Typer, name: str) -> None:
    if torchrun.restarted_after_user_error():
        torchrun.write_error_file(root_cause=True)
        sys.exit(torchrun.USER_ERROR_STATUS)
    # Otherwise each surviving rank buries the first cause under a C++ stack trace.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    try:
        _call(app, name)
    except (Exception, Stopped) as error:
        from gtscale.runtime.watchdog.watchdog import abort_job

        abort_job(error)
