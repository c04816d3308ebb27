"""ckpt-doctor run, where the process is the point."""

import os
import signal
import subprocess
import sys

import pytest
import torch
from support import ROOT, assert_same, doctor, python, script, torchrun

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses a shell and signals")

RESUME = """
checkpoint = torch.load("last.pt", weights_only=True)
model.load_state_dict(checkpoint["model"])
optimizer.load_state_dict(checkpoint["optimizer"])
torch.save(checkpoint, "last.pt")
print([step().item() for _ in range(3)])
"""
CURED = "ckpt-doctor: last.pt: 6.0 MiB waits on disk until it is used."
HOOKED = "import sys; print('_ckpt_doctor_probe' in sys.modules, 'torch' in sys.modules)"


def run(*command, env=None, **options):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    return doctor("run", *command, env={"PATH": path, **(env or {})}, **options)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def our_lines(done):
    return [line for line in done.stderr.splitlines() if "ckpt-doctor" in line]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has a checkpoint, and a script that resumes from it."""
    folder = tmp_path_factory.mktemp("run")
    done = python(script(folder, "step(); save(); torch.manual_seed(1)" + RESUME, "first.py"), cwd=folder)
    (folder / "losses").write_text(done.stdout)
    script(folder, "torch.manual_seed(1)" + RESUME)
    return folder


def test_a_resume_has_its_own_losses_and_one_line_more(folder):
    done = run("--", sys.executable, "train.py", cwd=folder)
    assert done.stdout == (folder / "losses").read_text()
    assert our_lines(done) == [CURED]


def test_it_follows_torchrun_and_then_spawn(folder):
    (folder / "spawner.py").write_text(
        "import multiprocessing, runpy\n"
        "if __name__ == '__main__':\n"
        "    child = multiprocessing.get_context('spawn').Process(target=runpy.run_path, args=['train.py'])\n"
        "    child.start()\n"
        "    child.join()\n"
    )
    done = run("--", sys.executable, *torchrun(1), "spawner.py", cwd=folder)
    assert done.stdout == (folder / "losses").read_text()
    assert our_lines(done) == [CURED]


def test_a_script_that_also_enables_it_is_cured_once(folder):
    body = "import checkpoint_doctor\nwith checkpoint_doctor.enable_safe_resume(): pass\nimport safetensors.torch"
    done = run("--", sys.executable, script(folder, body + RESUME, "both.py"), cwd=folder)
    assert done.returncode == 0
    assert our_lines(done) == [CURED]


def test_our_own_saves_take_tensors_that_wait(folder, tmp_path, device):
    body = f"""
    from checkpoint_doctor import save_checkpoint
    waiting = sys.modules["_ckpt_doctor_probe.fixes.cure.tensor"]
    waiting.DEVICE_TYPES = (device,)
    def load():
        checkpoint = torch.load({str(folder / "last.pt")!r}, device, weights_only=True)
        optimizer.load_state_dict(checkpoint["optimizer"])
        assert waiting.is_waiting(optimizer.state[model[0].weight]["exp_avg"])
        return dict(best=checkpoint["model"]["0.bias"])
    save_checkpoint("a.pt", model, optimizer, extras=load())
    save_checkpoint("b.pt", model, optimizer, extras=load(), background=True).result()
    """
    done = run("--", sys.executable, script(tmp_path, body), cwd=tmp_path, env={"DEVICE": device})
    assert done.returncode == 0, done.stderr
    expected = torch.load(folder / "last.pt", "cpu", weights_only=True)
    for name in ("a.pt", "b.pt"):
        saved = torch.load(tmp_path / name, weights_only=True)
        assert saved["best"].device.type == device
        assert_same(saved["best"], expected["model"]["0.bias"], devices=False)
        assert_same(saved["optimizer"]["state"], expected["optimizer"]["state"], devices=False)


def test_small_loads_get_one_line_at_the_end(tmp_path):
    body = "import torch; torch.save(torch.ones(3), 'a.pt'); [torch.load('a.pt', weights_only=True) for _ in range(3)]"
    assert our_lines(run("--", sys.executable, "-c", body, cwd=tmp_path)) == ["ckpt-doctor: no load needed a cure."]


def test_a_load_that_fails_is_not_called_healthy(folder):
    done = run("--", sys.executable, "-c", "import torch; torch.load('last.pt', map_location='nowhere')", cwd=folder)
    assert (done.returncode, our_lines(done)) == (1, [])


@pytest.mark.parametrize("name", ["python", f"python3.{sys.version_info.minor}"])
def test_it_follows_a_wrapper_that_replaces_pythonpath_and_imports_no_torch(name):
    assert run("--", "sh", "-c", f'PYTHONPATH=. {name} -c "{HOOKED}"').stdout == "True False\n"


def test_run_inside_run_finds_the_real_python():
    inner = [sys.executable, "-m", "checkpoint_doctor", "run", "--", "env", "python", "-c", HOOKED]
    assert run("--", "env", *inner, timeout=60).stdout == "True False\n"


def test_without_a_cache_folder_it_warns_and_still_runs(tmp_path):
    (tmp_path / "file").touch()
    done = run("--", "env", "python", "-c", HOOKED, env={"XDG_CACHE_HOME": str(tmp_path / "file")})
    assert done.stdout == "True False\n"
    assert "XDG_CACHE_HOME" in done.stderr


@pytest.mark.parametrize(
    ("flags", "named"), [(["-X", "utf8", "-uI"], "-I"), (["-Wignore", "-E"], "-E"), (["-u"], None)]
)
def test_it_says_so_where_a_flag_of_python_drops_the_cure(flags, named):
    done = run("--", sys.executable, *flags, "-c", HOOKED, "-S")
    assert done.stdout == f"{named is None} False\n"
    assert [f"Python's {named}" in line for line in our_lines(done)] == ([True] if named else [])


def test_input_output_and_status_pass_through():
    done = run("sh", "-c", "cat; echo warned >&2; exit 7", input="typed")
    assert done.stdout == "typed"
    assert done.stderr == "warned\n"
    assert done.returncode == 7


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGPIPE])
def test_a_signal_reaches_the_command_itself(number):
    command = [sys.executable, "-m", "checkpoint_doctor", "run", "--", "sh", "-c", "echo; read line"]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(60) == -number


@pytest.mark.parametrize(("flags", "added"), [([], ""), (["--expandable-segments"], ",expandable_segments:True")])
def test_expandable_segments_are_added_only_when_asked(flags, added):
    done = run(*flags, "--", "printenv", "PYTORCH_CUDA_ALLOC_CONF", env={"PYTORCH_CUDA_ALLOC_CONF": "backend:native"})
    assert done.stdout == f"backend:native{added}\n"


def test_a_command_that_does_not_exist_is_named():
    done = run("--", "no-such-trainer")
    assert done.returncode == 2
    assert "'no-such-trainer': no such program" in done.stderr
