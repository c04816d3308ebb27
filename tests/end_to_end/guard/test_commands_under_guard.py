"""A trial's file changes reach none of the user's files."""

import json
import os
import pty
import subprocess
import sys
import textwrap

import pytest
from support import SCRIPTS, command, doctor, doctor_json, run, script
from watching import python_for_trials, warm_python

from checkpoint_doctor.base.errors import RunError
from checkpoint_doctor.launch.guard.trials import Guard

NAMES = (
    "last.pt best.pt model.safetensors script.pt array.npy log.txt config.json old/1.pt old/2.pt old/3.pt tree/a/b.pt "
    "trace.json mapped.bin storage.bin mode.txt own-path.txt bare.txt inherited.txt shell.txt"
)


@pytest.fixture
def project(tmp_path):
    for name in NAMES.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "link.pt").symlink_to("old/1.pt")
    return tmp_path


def contents(folder):
    return {
        path: (path.is_file() and path.read_bytes(), path.lstat().st_mtime_ns, path.lstat().st_mode)
        for path in folder.rglob("*")
    }


def python_at(level):
    return python_for_trials() if level == "view" else [sys.executable]


def test_the_script_is_really_careless(project):
    before = contents(project)
    assert "all seemed to work" in run(*warm_python(), SCRIPTS / "careless.py", cwd=project).stdout
    assert not [path for path, state in contents(project).items() if before.get(path) == state]


@pytest.mark.parametrize("level", ["view", "restricted", "python"])
def test_under_the_guard_it_works_and_changes_nothing(project, level):
    before = contents(project)
    words = ["--steps", "1", "--allow-writes", "--", *python_at(level), SCRIPTS / "careless.py", "guarded"]
    done = doctor("watch", *words, cwd=project, env={"CKPT_DOCTOR_MAX_GUARD": level})
    assert "all seemed to work" in done.stdout, done.stderr
    assert contents(project) == before


def run_wrapped(folder, wrapper):
    """A trainer that forks, as a loader does, and then saves over last.pt."""
    body = """
    import os, time
    if not os.fork():
        time.sleep(0.6)
        os._exit(0)
    os.wait()
    step()
    save()
    """
    script(folder, body)
    (folder / "train.sh").write_text(wrapper)
    variables = {"PYTHON": sys.executable, "BIN": os.path.dirname(sys.executable)}
    return doctor("watch", "--try-fixes", "--", "sh", "train.sh", cwd=folder, env=variables)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize(
    "wrapper",
    [
        'PYTHONPATH=. "$PYTHON" train.py',
        '"$PYTHON" -c pass; export PATH="$BIN:$PATH" PYTHONPATH=.; python train.py; true',
        'exec "$PYTHON" -I train.py',
    ],
)
def test_a_command_that_drops_the_guard_is_stopped_before_it_saves(project, wrapper):
    done = run_wrapped(project, wrapper)
    assert done.returncode == 2
    assert "a Python that ckpt-doctor cannot follow" in done.stderr
    assert (project / "last.pt").read_text() == "last.pt"


def test_the_advice_for_such_a_wrapper_works(project):
    done = run_wrapped(project, 'PYTHONPATH=$PYTHONPATH:src "$PYTHON" train.py')
    assert done.returncode == 0, done.stderr
    assert (project / "last.pt").read_text() == "last.pt"


RESUMABLE = """
    import os
    start = 0
    if "resume" in sys.argv:
        saved = torch.load("out/last.pt")
        model.load_state_dict(saved["model"]), optimizer.load_state_dict(saved["optimizer"])
        start = saved["step"]
    for done in range(start + 1, 9):
        optimizer.zero_grad(), model(torch.ones(2, model.in_features)).sum().backward(), optimizer.step()
        if done == 2:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": done}, "out/new.pt")
            %s
"""


def check_launched(folder, level, publish):
    """By a launcher that empties the output folder, as many do."""
    (folder / "out").mkdir()
    (folder / "out/last.pt").write_text("step 200")
    head = "import sys, torch\nmodel = torch.nn.Linear(4, 4)\noptimizer = torch.optim.Adam(model.parameters())"
    (folder / "train.py").write_text(head + textwrap.dedent(RESUMABLE % publish))
    before, train = contents(folder), command("train.py", python=python_at(level))
    commands = ["--fresh", f"rm -rf out; mkdir -p out; {train} | tee log", "--resume", f"{train} resume"]
    options = ["--json", "--steps", "2", "--max-trials", "2"]
    done = doctor("check-resume", *options, *commands, cwd=folder, env={"CKPT_DOCTOR_MAX_GUARD": level})
    assert contents(folder) == before
    if f'"guard": "{level}"' not in done.stdout and done.returncode != 2:
        pytest.skip(f"this host does not allow the level {level}")
    return done


def test_in_a_view_a_resume_gets_what_another_program_wrote(tmp_path):
    result = json.loads(check_launched(tmp_path, "view", "os.system('cp out/new.pt out/last.pt')").stdout)
    assert (result["exact"], result["start_ups"]) == (True, 2)


def test_a_refused_write_that_does_no_harm_is_a_note(tmp_path):
    result = json.loads(check_launched(tmp_path, "restricted", "os.replace('out/new.pt', 'out/last.pt')").stdout)
    assert result["exact"]
    assert "ckpt-doctor's guard refused a write to out/last.pt" in result["notes"][-1]


def test_a_refused_write_that_breaks_the_resume_is_ours_and_no_finding(tmp_path):
    done = check_launched(tmp_path, "restricted", "os.system('echo > out/last.pt')")
    assert (done.returncode, done.stdout) == (2, "")
    assert "ckpt-doctor's guard refused a write to out/last.pt" in done.stderr


def test_without_the_kernel_nothing_runs_unless_the_user_agrees(tmp_path):
    words = [sys.executable, "-m", "checkpoint_doctor", "watch", "--steps", "1", "--", "touch", "ran"]
    refused = doctor(*words[3:], cwd=tmp_path, env={"CKPT_DOCTOR_MAX_GUARD": "python"})
    assert refused.returncode == 2
    assert "could overwrite or delete" in refused.stderr and "--allow-writes" in refused.stderr
    for answer in "ny":
        keyboard, terminal = pty.openpty()
        os.write(keyboard, f"{answer}\n".encode())
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
        subprocess.run(words, cwd=tmp_path, env={**os.environ, "CKPT_DOCTOR_MAX_GUARD": "python"}, **streams)
        os.close(keyboard), os.close(terminal)
        assert (tmp_path / "ran").exists() == (answer == "y")


def test_a_launcher_is_refused_with_the_way_to_start_inside_it():
    done = doctor("compare-resume", "--fresh", "srun python a.py", "--resume", "srun python a.py resume")
    assert done.returncode == 2
    assert "srun ckpt-doctor" in done.stderr


@pytest.mark.parametrize("passed_on", ["PYTHON", ""])
def test_a_python_that_a_daemon_starts_for_a_trial_does_not_run(tmp_path, passed_on):
    guard = Guard.strongest(tmp_path)
    (tmp_path / "run").mkdir()
    with guard.trial(str(tmp_path / "run"), ["true"]) as trial:
        variables = {name: value for name, value in trial.environment.items() if name.startswith(passed_on)}
        done = subprocess.run([sys.executable, "-c", "print('ran')"], env=variables, capture_output=True)
    assert (done.returncode, done.stdout) == (70, b"")
    with pytest.raises(RunError, match="Start ckpt-doctor where the training runs"):
        guard.judge(trial.plan, "", "exit status 70")


def test_a_timeout_waits_for_a_save(tmp_path):
    body = """if True:
        import time
        with open("log.txt", "w", 1) as log, open("last.pt", "wb", 0) as file:
            for number in range(14):
                file.write(b"PK\\0"), print(number, file=log), time.sleep(0.5)
            file.close()
            while True:
                print("evaluating", file=log), time.sleep(0.05)
    """
    result = doctor_json("watch", "--timeout", "0.2", "--", sys.executable, "-c", body, cwd=tmp_path, status=124)
    assert result["guard"] == "none"
    assert (tmp_path / "last.pt").read_bytes() == b"PK\0" * 14


def test_a_fork_servers_workers_are_followed(tmp_path):
    """Python 3.14 starts them so by default. With -m, the server itself never imports torch."""
    (tmp_path / "train.py").write_text("""if __name__ == "__main__":
        import torch
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters())
        for batch in torch.utils.data.DataLoader(torch.ones(4, 4), num_workers=1, multiprocessing_context="forkserver"):
            model(batch).sum().backward(), optimizer.step()
    """)
    result = doctor_json("watch", "--steps", "2", "--", sys.executable, "-m", "train", cwd=tmp_path)
    assert result["ranks"][0]["steps"] == 2
