"""The sandbox's own process. It imports the compiler once, and forks a child for each grammar.

Standard input holds the pickled `Setup`. Each message on the control socket carries a connection, on which a child
writes when it began, reads a pickled spec, and writes a pickled `Compiled` or `RequestError`. The process has one
thread, so it may fork. It ends, with its children, when the router's end of the control socket closes.
"""

import importlib
import os
import pickle
import resource
import signal
import socket
import sys
import time
import traceback
from typing import TYPE_CHECKING, NoReturn

import psutil

from engine.errors import RequestError
from engine.grammar.sandbox import BEGAN, Limits, Setup
from engine.grammar.spec import Compiled, GrammarSpec

if TYPE_CHECKING:
    from engine.grammar.build import GrammarBuilder

NICENESS = 5  # behind the workers, but not so far that a busy machine makes a quick grammar late


def main() -> None:
    os.nice(NICENESS)
    from engine.grammar.build import GrammarBuilder  # only after the priority has dropped

    setup: Setup = pickle.load(sys.stdin.buffer)
    if setup.reads_gbnf:
        importlib.import_module("engine.grammar.gbnf")
    builder = GrammarBuilder(setup.token_bytes, setup.special_ids)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    control = socket.socket(fileno=int(sys.argv[1]))
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                control.close()
                _serve(connection, builder, setup.limits)
    os.killpg(os.getpid(), signal.SIGKILL)


def _serve(connection: socket.socket, builder: "GrammarBuilder", limits: Limits) -> NoReturn:
    try:
        connection.setblocking(True)
        connection.sendall(BEGAN.pack(time.monotonic()))
        _confine(limits)
        reply = _build(pickle.load(connection.makefile("rb")), builder, limits)
        signal.setitimer(signal.ITIMER_REAL, 0)
        connection.sendall(pickle.dumps(reply))
    except (ConnectionError, EOFError):
        pass  # the router no longer waits
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def _confine(limits: Limits) -> None:
    """The kernel holds both limits, so they reach into native code: an unhandled SIGALRM ends the process."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, limits.seconds)
    ceiling = psutil.Process().memory_info().vms + limits.memory_bytes
    _, inherited = resource.getrlimit(resource.RLIMIT_AS)
    if inherited == resource.RLIM_INFINITY or ceiling < inherited:
        resource.setrlimit(resource.RLIMIT_AS, (ceiling, ceiling))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _build(spec: GrammarSpec, builder: "GrammarBuilder", limits: Limits) -> Compiled | RequestError:
    try:
        return builder.build(spec)
    except RequestError as error:
        return error
    except MemoryError:
        pass  # leaving the handler frees what the attempt held
    return RequestError(f"The schema or grammar needs more than {limits.memory_bytes >> 20} MiB of memory to compile.")


if __name__ == "__main__":
    main()
