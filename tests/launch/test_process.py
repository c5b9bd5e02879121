"""What all our processes share: how they are ended, notice a parent's death, and handle stop signals."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest

from enginegate.launch.process import parent, signals
from enginegate.launch.process.ending import end_all

IGNORES_TERM = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); print(flush=True); time.sleep(60)"


def in_thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def ends_within(thread, seconds):
    thread.join(seconds)
    return not thread.is_alive()


def test_only_what_outlasts_the_grace_period_is_killed():
    with (
        subprocess.Popen(["sleep", "60"]) as willing,
        subprocess.Popen([sys.executable, "-S", "-c", IGNORES_TERM], stdout=subprocess.PIPE) as stubborn,
    ):
        stubborn.stdout.readline()
        began = time.monotonic()
        end_all([psutil.Process(willing.pid), psutil.Process(stubborn.pid)], grace=1, reap=False)
        assert time.monotonic() - began >= 1
        assert (willing.poll(), stubborn.poll()) == (-signal.SIGTERM, -signal.SIGKILL)


def test_an_ended_child_is_collected():
    with subprocess.Popen(["sleep", "60"]) as child:
        end_all([psutil.Process(child.pid)])
        assert not psutil.pid_exists(child.pid)


def test_a_zombie_has_exited_whatever_its_name(tmp_path):
    program = tmp_path / "a) Z b"
    program.symlink_to(sys.executable)
    with subprocess.Popen([program, "-S", "-c", "input()"], stdin=subprocess.PIPE) as child:
        waiting = in_thread(parent.wait_for_exit, child.pid)
        assert not ends_within(waiting, 0.3)
        child.kill()
        assert ends_within(waiting, 10)


def test_a_later_process_with_the_same_pid_is_not_waited_for(monkeypatch):
    start_times = iter([100, 100])
    monkeypatch.setattr(parent, "_start_time", lambda pid: next(start_times, 200))
    assert ends_within(in_thread(parent.wait_for_exit, os.getpid()), 10)


@pytest.mark.parametrize("kind", ["pipe", "socket"])
def test_a_hangup_is_noticed_and_a_message_is_not(kind):
    ours, theirs = os.pipe() if kind == "pipe" else [end.detach() for end in socket.socketpair()]
    waiting = in_thread(parent.wait_for_hangup, ours)
    os.write(theirs, b"x")
    assert not ends_within(waiting, 0.1)
    os.close(theirs)
    assert ends_within(waiting, 10)
    assert os.read(ours, 1) == b"x"
    os.close(ours)


def test_an_ignored_stop_signal_stays_ignored_unless_it_is_term():
    def handlers():
        return [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]

    original = signals.set_handlers(signals.STOP_SIGNALS, signal.SIG_IGN)
    try:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        previous = signals.handle_stop_signals(print)
        assert handlers() == [print, print, signal.SIG_IGN]
        signals.restore_handlers(previous)
        assert handlers() == [signal.SIG_DFL, signal.SIG_IGN, signal.SIG_IGN]
    finally:
        signals.restore_handlers(original)
