"""Choosing the command, and turning errors into an exit status."""

import contextlib
import errno
import gc
import importlib
import os
import sys
from typing import NoReturn

from engine import allocator, host
from engine.errors import Interrupted, PatchjetError, UserError, is_out_of_memory, suggestion

# A command's module imports its work only when it runs, so that help and typos answer at once.
COMMANDS: tuple[str, ...] = ("train", "evaluate", "predict", "inspect", "explain", "sweep")
COMMANDS += ("baseline", "embed", "export", "pack", "benchmark", "cache")
_QUIET_LIBRARIES = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TF_ENABLE_ONEDNN_OPTS": "0",  # whose notice no log level hides
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "OPENCV_LOG_LEVEL": "SILENT",
}


def main() -> NoReturn:
    if not _asks_for_help(sys.argv[1:]):
        allocator.restart_with_huge_pages()  # so what is imported before this is imported twice
    import logging

    for name, value in _QUIET_LIBRARIES.items():
        os.environ.setdefault(name, value)
    allocator.keep_large_buffers()  # before a library starts a thread, which gets its own arena
    logging.getLogger("absl").addFilter(lambda record: record.levelno >= logging.CRITICAL)
    host.collect_rarely()
    status = run(sys.argv[1:])
    gc.freeze()  # or leaving would walk through them all
    jax = sys.modules.get("jax")
    if status and jax and jax.distributed.is_initialized():
        from engine.training import cluster

        cluster.leave(status)
    sys.exit(status)


def run(arguments: list[str]) -> int:
    try:
        _dispatch(arguments)
    except UserError as error:
        return _fail(error, 2)
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        return 128 + stop.signal_number
    except PatchjetError as error:
        return _fail(error, 1)
    except KeyboardInterrupt:
        return _fail("interrupted.", 130)
    except BrokenPipeError:
        return 141
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "Make room and run it again." if full else "Check the path and its permissions."
        return _fail(f"{error.filename or 'a file'}: {error.strerror or error}. {remedy}", 2 - full)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return _fail("out of memory. Try --feed=stream, or a smaller --batch_size.", 1)
    return 0


def _dispatch(arguments: list[str]) -> None:
    from engine.commands import flags
    from engine.commands.terminal import Terminal

    named = bool(arguments) and not arguments[0].startswith("-")
    name, rest = (arguments[0], arguments[1:]) if named else ("train", arguments)
    if name not in COMMANDS:
        raise UserError(f"there is no command {name}. {suggestion(name, COMMANDS)}")
    command = importlib.import_module(f"engine.commands.{name}")
    if _asks_for_help(arguments):
        print(("" if named else _overview()) + flags.describe(name, command))
    else:
        with contextlib.closing(Terminal()) as terminal:
            command.run(*flags.parse(rest, command.OPTIONS, command.SETTINGS), terminal)


def _asks_for_help(arguments: list[str]) -> bool:
    return not arguments or bool({"-h", "--help", "--helpfull"} & set(arguments))


def _overview() -> str:
    texts = (str(importlib.import_module(f"engine.commands.{name}").__doc__) for name in COMMANDS)
    lines = [f"  {n:<10} {text.splitlines()[0]}" for n, text in zip(COMMANDS, texts, strict=True)]
    return "Commands (each has its own --help; train is the default):\n" + "\n".join(lines) + "\n\n"


def _fail(message: object, status: int) -> int:
    print(f"Error: {message}", file=sys.stderr)
    return status
