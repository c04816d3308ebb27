"""Stands in for `python script.py`, without the seconds that importing torch takes.

python warm_python.py serve SOCKET MODULE...      imports the modules once, and forks for each request
python -S warm_python.py run SOCKET SCRIPT...     has a fork run the script, with this environment and output
"""

import atexit
import ctypes
import fcntl
import gc
import importlib.util
import json
import os
import runpy
import signal
import socket
import sys
import traceback


def serve(address, *modules):
    for name in modules:
        importlib.import_module(name)
    _import_the_probe()
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.create_server(address, family=socket.AF_UNIX) as server:
        print("ready", flush=True)
        while True:
            with server.accept()[0] as client:
                if not os.fork():
                    _become_python(client)
                    client.send(bytes([_run_script()]))
                    os._exit(0)


def _import_the_probe():
    """Under the name that the start-up hook gives it. Nothing starts until a fork runs that hook."""
    package = importlib.util.find_spec("checkpoint_doctor").submodule_search_locations[0]
    our_module = runpy.run_path(f"{package}/probe/site/sitecustomize.py")["_our_module"]
    for name in ("probe.start", "probe.install"):
        our_module(name)


def _become_python(client):
    request, outputs, _, _ = socket.recv_fds(client, 2**20, 2)
    request = json.loads(request)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # The fork ends when its client is killed.
    signal.signal(signal.SIGIO, lambda *_: os._exit(1))
    fcntl.fcntl(client, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(client, fcntl.F_SETFL, os.O_ASYNC)
    for number, output in enumerate(outputs, 1):
        os.dup2(output, number)
    _join_namespaces(request["pid"])
    os.chdir(request["cwd"])
    os.environ.update(request["environment"])
    sys.argv, sys.path[0] = request["arguments"], os.path.dirname(os.path.abspath(request["arguments"][0]))
    sys.modules.pop("sitecustomize", None)
    # It remembers the server's TMPDIR.
    sys.modules["tempfile"].tempdir = None
    sys.path.insert(0, os.environ["PYTHONPATH"].split(os.pathsep)[0])
    importlib.import_module("sitecustomize")


def _join_namespaces(pid):
    """The client is in a trial's view."""
    theirs = {kind: os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in ("user", "mnt")}
    for kind, descriptor in theirs.items():
        if not os.path.samestat(os.fstat(descriptor), os.stat(f"/proc/self/ns/{kind}")):
            assert ctypes.CDLL(None).setns(descriptor, 0) == 0


def _run_script():
    status = 0
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except Exception as error:
        traceback.print_exc()
        sys.last_value, status = error, 1
    atexit._run_exitfuncs()
    sys.stdout.flush()
    return status


def run(address, *arguments):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        request = {"arguments": arguments, "cwd": os.getcwd(), "pid": os.getpid(), "environment": dict(os.environ)}
        socket.send_fds(server, [json.dumps(request).encode()], [1, 2])
        sys.exit((server.recv(1) or b"\1")[0])


{"serve": serve, "run": run}[sys.argv[1]](*sys.argv[2:])
