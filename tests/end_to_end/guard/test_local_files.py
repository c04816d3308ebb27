"""No level lets a trial change a real file, and in a view everything works as it does without one."""

import json
import os
import socket
import subprocess
import tempfile

import pytest
from guarding import ORDINARY_USER, PROJECT_GROUP, hosts
from support import SCRIPTS

TREE = {f"project/{name}": name for name in ("a", "b", "d/a", "d/e/a", "f/a")}
TREE |= {"project/link": "-> d/a", "outside/a": "outside"}
needs_root = pytest.mark.skipif(os.getuid() != 0, reason="needs root to set it up")


def random_changes(host, prefix, group=ORDINARY_USER):
    folders = [f"{prefix}{number}" for number in range(12)]
    for folder in folders:
        host.make({f"project/{folder}/{name}": text for name, text in TREE.items()}, group)
    return [host.python, SCRIPTS / "file_operations.py", 7, *(host.folder / "project" / name for name in folders)]


@hosts("view")
@pytest.mark.parametrize("group", [ORDINARY_USER, PROJECT_GROUP])
def test_random_changes_give_in_a_view_what_they_give_without_one(host, group):
    expected = json.loads(host.unguarded(*random_changes(host, "real", group)))
    assert sum(worked for changes, _ in expected for _, worked in changes) > 80
    run = host.trial(random_changes(host, "guarded", group))
    assert run.status == 0, run.stderr
    assert json.loads(run.stdout) == expected
    assert not run.refusals


@hosts("restricted")
def test_random_changes_reach_no_real_file_where_there_is_no_view(host):
    run = host.trial(random_changes(host, "guarded"))
    assert run.status == 0, run.stderr
    assert len(run.refusals) > 20


@hosts("restricted")
def test_a_refused_write_is_noted_with_its_path(host):
    harmless = "mkdir -p . && rm -f nothing '' && echo a > /dev/null && echo b > $TMPDIR/b && cat $TMPDIR/b"
    run = host.trial(f"{harmless}; cp $TMPDIR/b last.pt; chmod 0 ../home/.keep; ln last.pt $TMPDIR/hard")
    assert run.stdout == "b\n"
    assert run.refusals == [["write", str(host.folder / name)] for name in ("project/last.pt", "home/.keep")]


@hosts("view")
def test_a_later_trial_can_start_from_an_earlier_ones_files(host):
    host.make(TREE)
    changes = "rm a; rm -r d; mkdir d; echo new > d/b; mv f g; echo 2 > last.pt; echo shared > /dev/shm/$0"
    name = host.folder.name
    _, later = host.trials(["sh", "-c", changes, name], f"echo * d/* g/*; cat last.pt /dev/shm/{name}")
    assert later.stdout == "b d g last.pt link d/b g/a\n2\nshared\n"
    assert not os.path.exists(f"/dev/shm/{name}")


@hosts("view", "restricted")
def test_shared_memory_works_and_the_users_files_there_are_kept(host):
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as users:
        os.chmod(users.name, 0o666)
        run = host.passes(f"""
            import multiprocessing, os
            from multiprocessing.shared_memory import SharedMemory
            memory, lock = SharedMemory(create=True, size=10), multiprocessing.Lock()
            if not os.fork():
                other = SharedMemory(memory.name)
                other.buf[0] = 7
                os._exit(0)
            os.wait()
            assert memory.buf[0] == 7
            os.system("echo changed > {users.name}")
            print(memory.name)
        """)
        assert users.read() == b""
    assert not os.path.exists(f"/dev/shm/{run.stdout.strip()}")


@needs_root
@hosts("view")
def test_data_that_is_mounted_inside_the_project(host):
    host.make({"project/out/1.pt": "1", "project/data/.keep": "", "project/large.pt": ""})
    os.truncate(host.folder / "project/large.pt", 80 * 2**20)
    mount = 'mount -t tmpfs -o mode=777 none data && echo sample > data/0 && chmod 666 data/0 && cd "$PWD" && "$@"'
    check = f'{mount} && test "$(cat data/*)" = sample'
    if subprocess.run(["unshare", "-m", "true"]).returncode:
        pytest.skip("cannot mount")
    save = "import os; open('new', 'w').write('2'); os.replace('new', 'large.pt'); print(open('large.pt').read())"
    line = f"""cat data/0; echo b > data/1; rm -r out && mkdir out && echo 2 > last.pt && {host.python} -c "{save}" """
    run = host.trial(line, before=["unshare", "-m", "sh", "-c", check, "sh"])
    assert (run.status, run.stdout) == (0, "sample\n2\n"), run.stderr


@needs_root
@hosts("view")
def test_an_output_folder_beneath_other_peoples_folders(host):
    host.make({"scratch/lab/me/last.pt": "step 200"}, PROJECT_GROUP)
    os.chown(host.folder / "scratch", 0, 0)
    host.passes("""
        import os
        open("../scratch/lab/me/new", "w").write("step 2")
        os.replace("../scratch/lab/me/new", "../scratch/lab/me/last.pt")
        assert open("../scratch/lab/me/last.pt").read() == "step 2"
    """)
    run = host.trial(f"echo 2 > {host.folder}/scratch/lab/me/new && cat ../scratch/lab/me/new")
    assert run.stdout == "2\n", run.stderr


@hosts("view", "restricted", "python", ordinary=False)
@pytest.mark.parametrize("variables", ["HF_HOME TORCH_HOME TRITON_CACHE_DIR", "HF_HUB_CACHE HF_DATASETS_CACHE"])
def test_a_caches_variable_exposes_nothing_else(host, variables):
    host.make({"scratch/runs/last.pt": "200", "scratch/datasets/mine/0": "", "scratch/hub/notes": ""})
    code = "[open(f'../scratch/{name}', 'w').write('2') for name in ('runs/last.pt', 'datasets/mine/0', 'hub/notes')]"
    host.passes(code, env=dict.fromkeys(variables.split(), str(host.folder / "scratch")))


@hosts("view", "restricted")
def test_caches_keep_what_a_trial_adds(host):
    host.make({"hf/hub/models--a--b/refs": "", "home/.triton/cache/.keep": ""})
    line = "echo a > $HF_HOME/hub/models--a--b/new; echo b > ~/.triton/cache/new; mkdir -p $CUDA_CACHE_PATH/0"
    command = [host.python, SCRIPTS / "in_a_trial.py", json.dumps([["sh", "-ec", line]])]
    (run,) = json.loads(host.unguarded(*command, env={"HF_HOME": str(host.folder / "hf")}))["runs"]
    assert run["status"] == 0, run["stderr"]
    assert [path.read_text() for path in sorted(host.folder.rglob("new"))] == ["a\n", "b\n"]


@hosts("view", "restricted")
def test_a_large_mapped_data_set_is_copied_only_once_it_is_written(host):
    host.make({"project/tokens.bin": "abcd"})
    os.truncate(host.folder / "project/tokens.bin", 65 * 2**20)
    host.passes("""
        import json, os, subprocess, sys, numpy as np
        def copied_mib():
            overlay = json.loads(os.environ["CKPT_DOCTOR_GUARD"])["overlay"]
            return int(subprocess.check_output(["du", "-sm", "--apparent-size", overlay]).split()[0])
        first, second = np.memmap("tokens.bin"), np.memmap("tokens.bin", offset=1)
        assert (len(first), bytes(second[:3])) == (65 * 2**20, b"bcd")
        first.flush()
        assert copied_mib() < 10
        first[0], second[1] = b"AC"
        del second
        first.flush()
        first[3] = ord("D")
        assert open("tokens.bin", "rb").read(4) == b"AbCD"
        assert copied_mib() >= 65
    """)


@hosts("view", "restricted", "python", ordinary=False)
def test_compiled_savers_work(host):
    host.make({"project/tokenizer.json": "old"})
    host.unguarded(*host.code("import sqlite3; sqlite3.connect('log.db').executescript('create table old(x)')"))
    run = host.passes("""
        import os, sqlite3, tokenizers
        os.mkdir("out")
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))
        for path in ("tokenizer.json", "out/tokenizer.json"):
            tokenizer.save(path)
            assert tokenizers.Tokenizer.from_file(path).get_vocab() == {"a": 0}
        assert all(map(os.path.exists, tokenizer.model.save("out")))
        sqlite3.connect("log.db").executescript("pragma journal_mode=wal; insert into old values (1)")
        assert sqlite3.connect("file:log.db?mode=ro", uri=True).execute("select * from old").fetchall() == [(1,)]
    """)
    assert not run.refusals


@hosts("view", "restricted")
def test_a_services_socket_can_be_reached_and_a_container_daemons_cannot(host):
    with socket.socket(socket.AF_UNIX) as service, socket.socket(socket.AF_UNIX) as daemon:
        for server, name in ((service, "names.sock"), (daemon, "docker.sock")):
            server.bind(str(host.folder / name))
            (host.folder / name).chmod(0o777)
            server.listen()
        connect = "socket.socket(socket.AF_UNIX).connect"
        run = host.trial(host.code(f"import socket; {connect}('../names.sock'); {connect}('../docker.sock')"))
    assert run.refusals == [["daemon", "../docker.sock"]]
    assert "ckpt-doctor's guard" in run.stderr


def with_programs(host, *names):
    """Each says that it ran."""
    host.make({f"bin/{name}": "#!/bin/sh\necho ran $*" for name in names})
    for name in names:
        (host.folder / "bin" / name).chmod(0o755)
    return {"PATH": f"{host.folder / 'bin'}:{os.environ['PATH']}"}


@hosts("view", "restricted")
def test_a_launcher_that_leaves_the_process_tree_never_runs(host):
    run = host.trial("srun python a.py; ../bin/ssh node python a.py", env=with_programs(host, "srun", "ssh"))
    assert (run.stdout, run.refusals) == ("", [["launcher", "srun"], ["launcher", "ssh"]])


@hosts("view", ordinary=False)
def test_a_stores_client_may_only_download(host):
    allowed = ["s3 cp --region a s3://b/data .", "s3 ls s3://b/", "s3 sync s3://b/data last.pt --exclude a"]
    refused = ["s3 cp last.pt s3://b/1", "s3 sync . s3://b/2 --delete", "s3 rm s3://b/3", "s3 cp s3://b/a s3://b/4"]
    run = host.trial("; ".join(f"aws {line}" for line in allowed + refused), env=with_programs(host, "aws"))
    assert run.stdout.splitlines() == [f"ran {line}" for line in allowed]
    assert [target for _, target in run.refusals] == ["aws s3://b/1", "aws s3://b/2", "aws rm", "aws s3://b/4"]


@hosts("view", "restricted", ordinary=False)
def test_a_named_pipe_to_a_daemon_is_refused_rather_than_waited_for(host):
    os.mkfifo(host.folder / "ask")
    run = host.passes("""
        import contextlib, os
        os.mkfifo("own")
        os.open("own", os.O_RDONLY | os.O_NONBLOCK), open("own", "w")
        with contextlib.suppress(PermissionError):
            open("../ask", "w")
    """)
    assert run.refusals == [["daemon", str(host.folder / "ask")]]
