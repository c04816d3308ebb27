"""Inspecting, finding and resuming checkpoints at a URL."""

# ruff: noqa: F811

import io
import json
import pickle
import socket
import sys
import traceback
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from stores import Server, memory_url, s3, store_url, website  # noqa: F401
from support import assert_same, codes, doctor, flip_byte, plain_save, python, rezip, train, trained, untrained
from torch import nn
from watching import python_for_trials

from checkpoint_doctor import (
    CheckpointError,
    compare_resume,
    inspect_checkpoint,
    latest_checkpoint,
    safe_resume,
    save_checkpoint,
)
from checkpoint_doctor.base.errors import DamagedError, StorageError
from checkpoint_doctor.checkpoints.formats.local_copy import local_copy
from checkpoint_doctor.checkpoints.formats.reader import read_index
from checkpoint_doctor.checkpoints.storage import fetched
from checkpoint_doctor.checkpoints.tree import storages

fsspec = pytest.importorskip("fsspec")
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


def copy_to(url, path):
    """The URL of a local file or folder, once it is in the folder `url`."""
    fs, root = fsspec.core.url_to_fs(url)
    for file in [path] if path.is_file() else path.rglob("*"):
        if file.is_file():
            fs.pipe_file(f"{root}/{file.relative_to(path.parent).as_posix()}", file.read_bytes())
    return f"{url}/{path.name}"


def saved_bytes(content):
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getvalue()


def write_checkpoint(kind, folder, model, optimizer):
    path = folder / "checkpoint"
    content = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    if kind == "ours":
        save_checkpoint(path, model, optimizer)
    elif kind == "legacy":
        torch.save(content, path, _use_new_zipfile_serialization=False)
    elif kind == "pickle":
        path.write_bytes(pickle.dumps(content))
    elif kind == "deflated":
        torch.save(content, path)
        rezip(path, zipfile.ZIP_DEFLATED)
    elif kind == "dcp":
        dcp.save(content, checkpoint_id=path)
    elif kind == "trainer":
        path.mkdir()
        items = list(model.state_dict().items())
        shards = {"model-1.safetensors": dict(items[:3]), "model-2.safetensors": dict(items[3:])}
        for name, shard in shards.items():
            save_file(shard, path / name)
        weight_map = {key: name for name, shard in shards.items() for key in shard}
        (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
        (path / "trainer_state.json").write_text('{"global_step": 2}')
        torch.save(optimizer.state_dict(), path / "optimizer.pt")
    return path


def described(path):
    return json.dumps(inspect_checkpoint(path, verify=True, tensors=True).to_dict()).replace(str(path), "PATH")


def deep_net(seed):
    """Many tensors, each larger than any gap that is read through."""
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(40)))
    return model, torch.optim.AdamW(model.parameters())


@pytest.fixture(scope="module")
def deep():
    model, optimizer = deep_net(0)
    train(model, optimizer, shape=(2, 128))
    return model, optimizer, saved_bytes({"model": model.state_dict(), "optimizer": optimizer.state_dict()})


@pytest.mark.parametrize("kind", ["ours", "legacy", "pickle", "deflated", "dcp", "trainer"])
def test_a_url_gives_what_the_local_checkpoint_gives(store_url, tmp_path, kind):
    model, optimizer = trained()
    path = write_checkpoint(kind, tmp_path, model, optimizer)
    url = copy_to(store_url, path)
    assert described(url) == described(path)
    assert described(local_copy(url, str(tmp_path))) == described(path)
    assert latest_checkpoint(store_url) == url
    restored = untrained()
    safe_resume(url, *restored)
    assert_same(restored, (model, optimizer))


def test_late_state_outlives_the_remote_file(s3, device):
    model, optimizer = trained(device)
    url = s3.put("last.pt", saved_bytes({"model": model.state_dict(), "optimizer": optimizer.state_dict()}))
    restored = untrained(device)
    assert safe_resume(url, *restored, placement="late").placement == "late"
    s3.put("last.pt", b"gone")
    s3.server.reset()
    for pair in (restored, (model, optimizer)):
        torch.manual_seed(3)
        train(*pair)
    assert_same(restored, (model, optimizer))
    assert s3.server.requests == []


def test_inspect_fetches_only_the_index(s3, deep):
    url = s3.put("last.pt", deep[2])
    s3.server.reset()
    assert inspect_checkpoint(url).tensor_count == 320
    assert len(s3.server.requests) <= 12
    assert s3.server.sent_bytes < len(deep[2]) / 50


@pytest.mark.parametrize("rezipped", [False, True])
def test_offsets_are_those_that_the_headers_give(memory_url, path, rezipped):
    sizes = [0, 1, 7, 8, 16, 24, 40, 48, 63, 64, 65, 0, 70000]
    torch.save([torch.ones(size, dtype=torch.uint8) for size in sizes * 9], path)
    if rezipped:
        rezip(path)
    local, remote = (storages(read_index(where).root) for where in (path, copy_to(memory_url, path)))
    assert [storage.offset for storage in remote] == [storage.offset for storage in local]


def test_an_empty_tensor_costs_no_more_requests(s3):
    url = s3.put("last.pt", saved_bytes([torch.ones(size) for size in [0, 9000] * 50]))
    s3.server.reset()
    inspect_checkpoint(url)
    assert len(s3.server.requests) <= 12


@pytest.mark.parametrize("placement", ["now", "late"])
def test_a_resume_fetches_each_byte_about_once_in_few_requests(s3, deep, placement, device):
    url = s3.put("last.pt", deep[2])
    model = deep_net(1)[0].to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    s3.server.reset()
    safe_resume(url, model, optimizer, placement=placement)
    # Older releases of torch sort the storages as text, which mixes the weights with the optimizer's state.
    is_mixed = deep[2].index(b"/data/10") < deep[2].index(b"/data/2")
    assert len(s3.server.requests) <= (50 if is_mixed else 25)
    assert s3.server.sent_bytes < 1.1 * len(deep[2])
    assert_same((model, optimizer), deep[:2], devices=False)


def test_verifying_fetches_neighbours_together(s3, deep):
    url = s3.put("last.pt", deep[2])
    s3.server.reset()
    assert codes(inspect_checkpoint(url, verify=True), "error") == set()
    assert len(s3.server.requests) <= 15


@pytest.mark.parametrize("placement", ["now", "late"])
def test_no_request_is_larger_than_a_chunk(memory_url, path, monkeypatch, placement):
    from checkpoint_doctor.checkpoints.storage.remote.source import RemoteSource

    layers = [nn.Linear(1500, 1500) for _ in range(2)]
    optimizers = [torch.optim.SGD(layer.parameters(), lr=0.1, momentum=0.9) for layer in layers]
    train(layers[0], optimizers[0], steps=1, shape=(1, 1500))
    plain_save(path, layers[0], optimizers[0])
    sizes, fetch = [], RemoteSource.fetch

    def counting(source, start, end):
        sizes.append(end - start)
        return fetch(source, start, end)

    monkeypatch.setattr(RemoteSource, "fetch", counting)
    safe_resume(copy_to(memory_url, path), layers[1], optimizers[1], placement=placement)
    assert max(sizes) == fetched.CHUNK_BYTES
    assert_same((layers[1], optimizers[1]), (layers[0], optimizers[0]))


@pytest.mark.parametrize("store", ["s3", "website"])
def test_a_file_that_is_replaced_during_a_resume_is_noticed(request, store):
    store = request.getfixturevalue(store)
    old, new = (saved_bytes(nn.Linear(300, 300).state_dict()) for _ in range(2))
    url = store.put("last.pt", old)
    model = nn.Linear(300, 300)

    def replace_before_the_data(asked):
        start, end = map(int, (asked.range or "bytes=0-0")[6:].split("-"))
        if end - start > 300_000:
            store.server.before = None
            store.put("last.pt", new)

    store.server.before = replace_before_the_data
    with pytest.raises(DamagedError, match="changed while it was being read"):
        safe_resume(url, model, verify=False)


def test_remote_damage_is_found(store_url, path):
    model, optimizer = trained()
    plain_save(path, model, optimizer)
    flip_byte(path, model[0].weight)
    with pytest.raises(DamagedError, match=r"0\.weight"):
        safe_resume(copy_to(store_url, path), *untrained())
    path.write_bytes(path.read_bytes()[:-2000])
    assert codes(inspect_checkpoint(copy_to(store_url, path)), "error") == {"truncated"}


def test_latest_passes_over_a_cut_file(s3):
    saves = [saved_bytes({"model": trained()[0].state_dict(), "step": step}) for step in (9, 10, 11)]
    # A console marks a folder with an empty object.
    s3.fs.call_s3("put_object", Bucket=s3.name, Key="run/")
    s3.put("run/b.pt", saves[0])
    s3.put("run/a.pt", saves[1])
    s3.put("run/c.pt", saves[2][:-500])
    with pytest.warns(UserWarning, match=f"Passing over {s3.url}/run/c.pt"):
        assert latest_checkpoint(f"{s3.url}/run/") == f"{s3.url}/run/a.pt"


def test_a_folder_that_is_not_there_yet_has_no_checkpoint(store_url):
    assert latest_checkpoint(f"{store_url}/later") is None
    with pytest.raises(CheckpointError, match="no such file"):
        safe_resume(f"{store_url}/last.pt")


@pytest.mark.parametrize("kind", ["ours", "trainer"])
def test_whichever_file_is_refused_latest_never_passes_over_it(s3, tmp_path, kind):
    path = write_checkpoint(kind, tmp_path, *trained())
    copy_to(s3.url, path)
    for name in [file.name for file in path.glob("*")] or [path.name]:
        s3.server.before = lambda asked, name=name: 403 if asked.range and asked.path.endswith(name) else None
        with pytest.raises(StorageError, match=f"{name} could not be read"):
            latest_checkpoint(s3.url)


def test_a_failure_in_the_data_says_what_was_overwritten(s3, deep):
    url = s3.put("last.pt", deep[2])

    def refuse_the_data(asked):
        start, end = map(int, (asked.range or "bytes=0-0")[6:].split("-"))
        return 403 if end - start > 2**20 else None

    s3.server.before = refuse_the_data
    with pytest.raises(StorageError, match=r"Access Denied.* Weights were already overwritten"):
        safe_resume(url, deep_net(1)[0])


def test_a_signed_url_resumes_and_is_shown_without_its_signature(website, path):
    model, optimizer = trained()
    plain_save(path, model, optimizer)
    url = website.put("last.pt", path.read_bytes())
    website.server.before = lambda asked: None if asked.query == "signature=SECRET%2F%7E" else 403
    restored = untrained()
    assert "SECRET" not in repr(safe_resume(f"{url}?signature=SECRET%2F%7E", *restored))
    assert_same(restored, (model, optimizer))
    done = doctor("inspect", f"{url}?signature=SECRET%2F%7E", "--json")
    assert json.loads(done.stdout)["path"] == f"{url}?***"
    assert "SECRET" not in done.stdout + done.stderr


def test_compare_resume_downloads_a_url_and_names_it_without_its_signature(website, path, monkeypatch):
    monkeypatch.setattr(sys, "executable", *python_for_trials())
    save_checkpoint(path, *trained())
    url = website.put("last.pt", path.read_bytes())
    result = compare_resume(f"{url}?signature=SECRET", strategies=["safe-resume"], device="cpu")
    assert result.trials[1].state_matches
    assert result.workload == f"stand-ins for {url}?***"
    assert "SECRET" not in str(result.to_dict())


def test_a_shard_index_is_read_over_http(website, tmp_path):
    model, optimizer = trained()
    for file in write_checkpoint("trainer", tmp_path, model, optimizer).iterdir():
        website.put(file.name, file.read_bytes())
    url = f"{website.server.endpoint}/model.safetensors.index.json?token=SECRET"
    for where in (url, local_copy(url, str(tmp_path))):
        restored = untrained()[0]
        safe_resume(where, restored)
        assert_same(restored, model)
    assert {asked.query for asked in website.server.requests} == {"token=SECRET"}


def test_a_file_in_a_remote_zip_is_reached_by_a_chained_url(s3):
    model, archive = trained()[0], io.BytesIO()
    with zipfile.ZipFile(archive, "w") as zipped:
        zipped.writestr("last.pt", saved_bytes(model.state_dict()))
    restored = untrained()[0]
    safe_resume(f"zip://last.pt::{s3.put('all.zip', archive.getvalue())}", restored)
    assert_same(restored, model)


def whole_story(error):
    """The text of an error and of all that it is chained to, even where a traceback would leave that out."""
    story = ""
    while error is not None:
        story += "".join(traceback.format_exception_only(error)) + repr(vars(error))
        error = error.__cause__ or error.__context__
    return story


@pytest.mark.parametrize(("status", "said"), [(403, "status 403"), (500, "status 500"), (404, "no such file")])
@pytest.mark.parametrize("call", [safe_resume, inspect_checkpoint])
def test_an_http_failure_is_named_without_the_credentials(website, call, status, said):
    website.server.before = lambda asked: status
    url = website.server.endpoint.replace("//", "//me:SECRET@")
    with pytest.raises(CheckpointError, match=said) as raised:
        call(f"{url}/last.pt?signature=SECRET")
    assert "SECRET" not in whole_story(raised.value)


@pytest.mark.parametrize("call", [safe_resume, inspect_checkpoint, latest_checkpoint])
def test_keys_in_an_s3_url_reach_no_error(s3, call):
    with pytest.raises(StorageError) as raised:
        call(f"simplecache::s3://key:SECRET/SECRET@{s3.name}/last.pt")
    assert "SECRET" not in whole_story(raised.value)


def test_a_server_that_is_down_is_not_a_missing_file(website):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(StorageError, match="the connection"):
            safe_resume(f"http://127.0.0.1:{unused.getsockname()[1]}/last.pt")


def test_a_server_without_range_requests_is_named(website, deep):
    def send_it_all(environ, start_response):
        start_response("200 OK", [("Content-Length", "200000")])
        return [] if environ["REQUEST_METHOD"] == "HEAD" else [deep[2][:200_000]]

    with pytest.raises(StorageError, match="does not answer range requests"):
        inspect_checkpoint(f"{Server(send_it_all).endpoint}/last.pt")


def test_http_has_no_folders(website):
    with pytest.raises(CheckpointError, match="HTTP has no folders"):
        latest_checkpoint(f"{website.server.endpoint}/run")


def test_a_local_copy_leaves_out_the_other_checkpoints_of_a_folder(memory_url, tmp_path):
    path = write_checkpoint("trainer", tmp_path, *trained())
    names = sorted(file.name for file in path.iterdir())
    (path / "checkpoint-1").mkdir()
    (path / "checkpoint-1" / "optimizer.pt").write_bytes(b"earlier")
    (path / "predictions.bin").write_bytes(bytes(2**21))
    local_copy(copy_to(memory_url, path), str(tmp_path))
    assert sorted(file.name for file in (tmp_path / "downloaded").iterdir()) == names


def test_a_local_path_never_imports_fsspec(path):
    plain_save(path, *trained())
    code = (
        "import sys, checkpoint_doctor as doctor; "
        "doctor.inspect_checkpoint(doctor.latest_checkpoint(sys.argv[1])); print('fsspec' in sys.modules)"
    )
    assert python("-c", code, str(path.parent)).stdout.strip() == "False"
