"""What every command shares: a quiet start, and one clear message in place of a traceback.

This module does not import TensorFlow until it is asked to, so `--help` stays quick.
"""

from __future__ import annotations

import contextlib
import io
import logging
import os
import pathlib
import sys
from collections.abc import Callable, Iterator, Sequence

from absl import flags

USAGE_STATUS = 2
_INTERRUPTED_STATUS = 130
_HELP = frozenset({"-h", "-help", "--help", "--helpshort", "--helpfull"})


class UsageError(ValueError):
    """The command line itself is wrong."""


@contextlib.contextmanager
def silenced_stderr() -> Iterator[None]:
    """Discards what Python and native code write to standard error."""
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as null:
            os.dup2(null.fileno(), 2)
        yield
    finally:
        sys.stderr.flush()
        os.dup2(saved, 2)
        os.close(saved)


def import_tensorflow_quietly() -> None:
    """Imports TensorFlow without its notices, unless TF_CPP_MIN_LOG_LEVEL asks for them."""
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") != "3":
        return
    # Some notices are written before TensorFlow reads its log level.
    with silenced_stderr():
        import tensorflow as tf

        tf.config.list_physical_devices()
    tf.get_logger().setLevel(logging.ERROR)
    logging.getLogger("absl").setLevel(logging.ERROR)


def require(values: flags.FlagValues, *names: str) -> None:
    """Raises a UsageError unless each named flag has a value."""
    if missing := [f"--{name}" for name in names if not values[name].value]:
        raise UsageError(f"{' and '.join(missing)} must be given.")


def _help(usage: str, values: flags.FlagValues) -> str:
    lines = [usage.strip(), ""]
    for name in values:
        flag = values[name]
        default = "" if flag.default in (None, "", [], False) else f" (default: {flag.default})"
        lines += [f"  --{name}", flags.text_wrap(flag.help + default, 100, indent=" " * 6)]
    return "\n".join(lines).rstrip()


def run(
    main: Callable[[list[str]], int | None],
    values: flags.FlagValues,
    usage: str,
    argv: Sequence[str] | None = None,
    failure_status: int = 1,
) -> int:
    """Parses flags into `values`, calls `main` with the other arguments, and returns the status.

    `argv` starts with the program's name, as `sys.argv` does. A ValueError or OSError becomes one
    message and `failure_status`; a wrong command line gives 2.
    """
    argv = list(sys.argv if argv is None else argv)
    program = pathlib.Path(argv[0]).name
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if _HELP.intersection(argv[1:]):
            print(_help(usage, values), flush=True)
            return 0
        status = main(values(argv)[1:]) or 0
        sys.stdout.flush()
        return status
    except (flags.Error, UsageError) as error:
        message, status = f"{error}\nRun with --help for the usage.", USAGE_STATUS
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return failure_status
    except OSError as error:
        message = f"{error.filename}: {error.strerror}." if error.filename else str(error)
        status = failure_status
    except ValueError as error:
        message, status = str(error), failure_status
    except MemoryError as error:
        message = f"There is not enough memory; use smaller sizes or fewer samples. {error}".strip()
        status = failure_status
    except KeyboardInterrupt:
        message, status = "interrupted.", _INTERRUPTED_STATUS
    print(f"{program}: {message}", file=sys.stderr)
    return status
