import subprocess
import sys

import pytest

PROGRAM = """
import os, signal, time
from deployments.cli.processes import interrupt_on_signals

def press_ctrl_c(*_):
    signal.raise_signal(signal.SIGINT)

def fork():
    os.register_at_fork(after_in_parent=press_ctrl_c)
    if not os.fork():
        os._exit(0)

def finalize():
    type("Finalized", (), {{"__del__": press_ctrl_c}})()

def fail_otherwise():
    type("Finalized", (), {{"__del__": lambda self: 1 / 0}})()
    press_ctrl_c()

interrupt_on_signals()
try:
    {where}()
    time.sleep(20)
except KeyboardInterrupt:
    press_ctrl_c()
    time.sleep(0.1)
    print("cleaned up")
"""


def run(where):
    return subprocess.run([sys.executable, "-c", PROGRAM.format(where=where)], capture_output=True, text=True)


@pytest.mark.parametrize("where", ["press_ctrl_c", "fork", "finalize"])
def test_a_stop_signal_interrupts_once_wherever_it_arrives(where):
    ended = run(where)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "cleaned up\n", "")


def test_other_errors_in_a_finalizer_are_still_reported():
    ended = run("fail_otherwise")
    assert ended.stdout == "cleaned up\n"
    assert "ZeroDivisionError" in ended.stderr


def test_an_interrupt_that_is_caught_and_forgotten_still_ends_the_process(tmp_path):
    program = """
import contextlib, signal, sys, time
from deployments.cli.processes import bound_clean_up, interrupt_on_signals

interrupt_on_signals()
bound_clean_up(0.1, sys.argv[1])
with contextlib.suppress(KeyboardInterrupt):
    signal.raise_signal(signal.SIGINT)
interrupt_on_signals()
time.sleep(20)
sys.exit("still serving")
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    assert not tmp_path.exists()
