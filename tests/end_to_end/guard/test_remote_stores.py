"""A trial changes nothing in a remote store, and reads back what it wrote through fsspec."""

import json

import pytest
from guarding import hosts
from stores import Server, s3  # noqa: F401
from support import command, doctor_json
from watching import python_for_trials

USES_OF_FSSPEC = """
    import asyncio, os, subprocess, sys, fsspec, s3fs
    fs, run = fsspec.core.url_to_fs(os.environ["URL"] + "/run")
    assert type(fs) is s3fs.S3FileSystem
    def show():
        print([(name[len(run):], fs.cat_file(name)) for name in fs.find(run)], len(fs.glob(f"{run}/*.pt")))
    show()
    with fsspec.open(f"s3://{run}/last.pt", "w") as file:
        file.write("step 2")
    with fs.open(f"{run}/log", "ab") as file:
        file.write(b" more")
    fs.put_file("last.pt", f"{run}/new/1.pt")
    fs.mv(f"{run}/best.pt", f"{run}/moved.pt")
    fs.copy(f"{run}/old", f"{run}/copy", recursive=True)
    fs.rm(f"{run}/old", recursive=True)
    fsspec.get_mapper(f"s3://{run}/map")["key"] = b"value"
    with fsspec.open(f"simplecache::s3://{run}/cached", "wb") as file:
        file.write(b"cached")
    with fs.transaction:
        fs.pipe_file(f"{run}/piped", b"piped")
    fsspec.asyn.sync(fs.loop, fs._pipe_file, f"{run}/async", b"async")
    show()
    print(fs.exists(f"{run}/old"), fs.isdir(f"{run}/new"), fs.size(f"{run}/last.pt"))
    print(fs.cat_file(f"{run}/log", start=1, end=5))
    print(sorted(name[len(run):] for name in fs.ls(run)))
    subprocess.run([sys.executable, "-c", f"import fsspec; print(fsspec.open('s3://{run}/last.pt').open().read())"])
"""
# What that prints, found once for all levels.
ON_THE_REAL_STORE = []


def fill(bucket):
    for name in ("last.pt", "best.pt", "log", "old/1.pt", "old/deep/2.pt"):
        bucket.put(f"run/{name}", name.encode())
    bucket.server.reset()


def changes(server):
    return [request.path for request in server.requests if request.method not in ("GET", "HEAD")]


@hosts("view", "restricted", ordinary=False)
def test_fsspec_gives_what_it_gives_on_the_real_store(host, s3):  # noqa: F811
    fill(s3)
    run = host.passes(USES_OF_FSSPEC, env={"URL": s3.url})
    assert not changes(s3.server) and not run.refusals
    if not ON_THE_REAL_STORE:
        ON_THE_REAL_STORE.append(host.unguarded(*host.code(USES_OF_FSSPEC), env={"URL": s3.url}))
    assert [run.stdout] == ON_THE_REAL_STORE


@hosts("view", ordinary=False)
def test_boto3_may_read_and_not_write(host, s3):  # noqa: F811
    fill(s3)
    run = host.passes(f"""
        import boto3, pytest
        client = boto3.client("s3")
        assert client.get_object(Bucket="{s3.name}", Key="run/log")["Body"].read() == b"log"
        with pytest.raises(PermissionError, match="ckpt-doctor"):
            client.upload_file("last.pt", "{s3.name}", "run/last.pt")
        with pytest.raises(PermissionError, match="ckpt-doctor"):
            client.delete_object(Bucket="{s3.name}", Key="run/best.pt")
    """)
    assert not changes(s3.server)
    assert run.refusals == [["upload", f"{s3.url}/run/{name}.pt"] for name in ("last", "best")]


@hosts("view", ordinary=False)
def test_the_hub_may_be_read_and_not_written(host):
    pytest.importorskip("huggingface_hub")

    def hub(environ, start_response):
        start_response("200 OK", [("Content-Type", "application/json")])
        return [json.dumps({"id": "me/model"}).encode()]

    server = Server(hub)
    code = """
        import huggingface_hub as hub, pytest
        assert hub.model_info("me/model").id == "me/model"
        for change in (
            lambda: hub.upload_file(path_or_fileobj="last.pt", path_in_repo="last.pt", repo_id="me/model"),
            lambda: hub.delete_file("last.pt", "me/model"),
            lambda: hub.delete_repo("me/model"),
        ):
            with pytest.raises(PermissionError, match="ckpt-doctor"):
                change()
    """
    variables = {"HF_ENDPOINT": server.endpoint, "HF_HUB_OFFLINE": "0", "HF_TOKEN": "dummy", "NO_PROXY": "127.0.0.1"}
    run = host.passes(code, env=variables)
    assert not changes(server)
    assert len(run.refusals) == 3


@hosts("view", ordinary=False)
def test_a_save_to_azure_goes_to_scratch_and_its_own_client_is_refused(host):
    pytest.importorskip("adlfs")

    def empty_store(environ, start_response):
        is_container = environ["PATH_INFO"] == "/account/box"
        start_response("200 OK" if is_container else "404 Not Found", [("Content-Type", "application/xml")])
        return [b"<EnumerationResults><Blobs/><NextMarker/></EnumerationResults>" * is_container]

    server = Server(empty_store)
    endpoint = f"{server.endpoint}/account"
    connection = f"DefaultEndpointsProtocol=http;AccountName=account;AccountKey=a2V5;BlobEndpoint={endpoint}"
    code = f"""
        import contextlib, fsspec, pytest
        from checkpoint_doctor.checkpoints.storage.atomic import replace_file
        from checkpoint_doctor.checkpoints.storage.paths import location
        fsspec.config.conf["abfs"] = {{"connection_string": "{connection}"}}
        def interrupted(file):
            file.write(b"cut")
            raise KeyboardInterrupt
        for write in (lambda file: file.write(b"whole"), interrupted):
            with contextlib.suppress(KeyboardInterrupt):
                replace_file(location("abfs://box/last.pt"), write)
        fs = fsspec.filesystem("abfs")
        assert fs.cat_file("box/last.pt") == b"whole"
        with pytest.raises(PermissionError, match="ckpt-doctor"):
            fsspec.asyn.sync(fs.loop, fs.service_client.get_blob_client("box", "last.pt").delete_blob)
    """
    host.passes(code, env={"NO_PROXY": "127.0.0.1"})
    assert not changes(server)


def test_check_resume_follows_a_save_to_a_store(tmp_path, s3):  # noqa: F811
    url = s3.put("last.pt", b"step 200")
    (tmp_path / "train.py").write_text(f"""if True:
        import sys, torch
        from checkpoint_doctor import safe_resume, save_checkpoint
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.Adam(model.parameters())
        start = safe_resume("{url}", model, optimizer).extras["step"] if "resume" in sys.argv else 0
        for step in range(start + 1, 9):
            optimizer.zero_grad(), model(torch.randn(2, 4)).sum().backward(), optimizer.step()
            if step == 2:
                save_checkpoint("{url}", model, optimizer, extras={{"step": step}})
    """)
    train = command("train.py", python=python_for_trials())
    result = doctor_json("check-resume", "--steps", "2", "--fresh", train, "--resume", f"{train} resume", cwd=tmp_path)
    assert (result["exact"], result["saved_files"]) == (True, [url])
    assert s3.get("last.pt") == b"step 200"
