"""Nothing of a child outlives the call that ran it."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from checkpoint_doctor.base.errors import UsageError
from checkpoint_doctor.launch.children import Start, run_child


@pytest.mark.parametrize("foreground", [False, True])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupt_while_the_child_is_starting(monkeypatch, number, foreground):
    popen, started = subprocess.Popen, []

    def interrupted_start(*args, **options):
        started.append(popen(*args, **options))
        signal.raise_signal(number)
        return started[0]

    monkeypatch.setattr(subprocess, "Popen", interrupted_start)
    earlier = signal.signal(number, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        run_child(Start(["sleep", "5"], dict(os.environ)), lambda _: None, foreground=foreground)
    assert signal.signal(number, earlier) is signal.default_int_handler
    assert started[0].poll() == -signal.SIGKILL


def test_a_child_can_be_run_from_another_thread():
    with ThreadPoolExecutor() as pool:
        assert pool.submit(run_child, Start(["true"], dict(os.environ)), lambda _: None).result().status == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_real_run_gets_a_schedulers_signal_and_the_time_to_save(tmp_path, number):
    job = f"trap 'sleep 0.2; touch saved; exit 7' {number:d}; touch ready; while :; do sleep 0.05; done"

    def signal_once(_):
        if (tmp_path / "ready").exists():
            (tmp_path / "ready").unlink()
            signal.raise_signal(number)

    start = Start(["sh", "-c", job], dict(os.environ), cwd=str(tmp_path))
    earlier = signal.getsignal(number)
    assert run_child(start, signal_once, foreground=True, is_real_run=True).status == 7
    assert (tmp_path / "saved").exists()
    assert signal.getsignal(number) is earlier


@pytest.mark.parametrize(("program", "said"), [("go.sh", "a file, not a command.*: bash go.sh"), ("og.sh", "no such")])
def test_a_script_given_without_its_interpreter(tmp_path, program, said):
    (tmp_path / "go.sh").touch()
    with pytest.raises(UsageError, match=said):
        run_child(Start([program], dict(os.environ), cwd=str(tmp_path)), lambda _: None)
