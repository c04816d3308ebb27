"""Coverage-guided fuzzing of the readers. Any exception other than CheckpointError is a bug.

    pip install atheris
    python fuzz/fuzz_reader.py --seed-corpus corpus
    python fuzz/fuzz_reader.py corpus -max_total_time=600 -timeout=20 -rss_limit_mb=2048

An input's first byte chooses what the rest is, so that a mutated pickle is not stopped by its zip's checksum.
"""

import contextlib
import io
import json
import pickle
import sys
import tempfile
import zipfile
from pathlib import Path

WHOLE_FILE, PICKLE_IN_ZIP, DISTRIBUTED_METADATA, SHARD_INDEX, DEEPSPEED_PICKLE = KINDS = range(5)


def zip_with_pickle(path: Path, body: bytes) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a/data.pkl", body)
        for key in range(24):
            archive.writestr(f"a/data/{key}", bytes(256))


def place(data: bytes, folder: Path) -> Path:
    kind, body = (data[0] if data else 0) % len(KINDS), data[1:]
    folder = folder / str(kind)
    folder.mkdir(exist_ok=True)
    if kind == WHOLE_FILE:
        (folder / "file").write_bytes(body)
        return folder / "file"
    if kind == PICKLE_IN_ZIP:
        zip_with_pickle(folder / "file", body)
        return folder / "file"
    if kind == DEEPSPEED_PICKLE:
        for name in ("mp_rank_00_model", "zero_pp_rank_0_mp_rank_00_optim", "layer_00-model"):
            zip_with_pickle(folder / f"{name}_states.pt", body)
        return folder
    (folder / "__0_0.distcp").write_bytes(bytes(64))
    (folder / (".metadata" if kind == DISTRIBUTED_METADATA else "model.safetensors.index.json")).write_bytes(body)
    return folder


def check(data: bytes, folder: Path) -> bool:
    """Whether it was read."""
    from checkpoint_doctor import CheckpointError, inspect_checkpoint
    from checkpoint_doctor.commands.inspect.report import inspection_document
    from checkpoint_doctor.render.terminal import render_text

    with contextlib.suppress(CheckpointError):
        result = inspect_checkpoint(place(data, folder), verify=True)
        json.dumps(result.to_dict())
        render_text(inspection_document(result))
        return True
    return False


def seeds() -> list[bytes]:
    import safetensors.torch
    import torch
    import torch.distributed.checkpoint as dcp

    from checkpoint_doctor import save_checkpoint

    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model.weight.sum().backward()
    optimizer.step()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    trees = [
        {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": torch.tensor(1), "tags": {1, b"a"}},
        {"ema": model, "optimizer": optimizer, "scheduler": scheduler},
        [torch.ones(2).to_sparse(), torch.ones(1, device="meta"), torch.ones(2).to(torch.float8_e5m2)],
    ]
    found = [
        bytes([WHOLE_FILE]) + safetensors.torch.save(model.state_dict()),
        b'\3{"weight_map": {"a": "__0_0.distcp"}}',
    ]
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "file")
        save_checkpoint(path, model, optimizer, scheduler=scheduler)
        files = [path.read_bytes()]
        for tree, is_zip, protocol in ((tree, *way) for tree in trees for way in ((True, 2), (True, 5), (False, 2))):
            torch.save(tree, path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
            files.append(path.read_bytes())
        dcp.save({"model": model.state_dict(), "list": [torch.ones(1)]}, checkpoint_id=Path(scratch, "dcp"))
        found.append(bytes([DISTRIBUTED_METADATA]) + Path(scratch, "dcp", ".metadata").read_bytes())
        found += nested_seeds(files[0], trees[0])
    for file in files:
        found.append(bytes([WHOLE_FILE]) + file)
        if file.startswith(b"PK"):
            with zipfile.ZipFile(io.BytesIO(file)) as archive:
                found.append(bytes([PICKLE_IN_ZIP]) + archive.read(archive.namelist()[0]))
    return found


def nested_seeds(file: bytes, tree: dict) -> list[bytes]:
    """Plain pickles, zips that hold checkpoints, and what DeepSpeed records about its ranks."""
    import torch

    found = [bytes([WHOLE_FILE]) + pickle.dumps(tree, protocol) for protocol in (2, 4)]
    for names in (["run/last.pt"], ["policy.pth", "policy.optimizer.pth"], ["model.pt", "optimizer.pt"]):
        for compression in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            buffer = io.BytesIO()
            with zipfile.ZipFile(buffer, "w", compression) as archive:
                archive.writestr("data", '{"num_timesteps": 3}')
                for name in names:
                    archive.writestr(name, file)
            found.append(bytes([WHOLE_FILE]) + buffer.getvalue())
    partition = {"zero_stage": 1, "partition_count": [1], "base_optimizer_state": tree["optimizer"]}
    stage = {"module": None, "mp_world_size": 1, "param_shapes": [{"0.weight": torch.Size([2, 2])}]}
    buffer = io.BytesIO()
    torch.save({**stage, "optimizer_state_dict": partition}, buffer)
    with zipfile.ZipFile(buffer) as archive:
        found.append(bytes([DEEPSPEED_PICKLE]) + archive.read(archive.namelist()[0]))
    return found


def main() -> None:
    if sys.argv[1:2] == ["--seed-corpus"]:
        Path(sys.argv[2]).mkdir(exist_ok=True)
        for number, seed in enumerate(seeds()):
            Path(sys.argv[2], f"seed-{number}").write_bytes(seed)
        return
    import atheris

    with atheris.instrument_imports(include=["checkpoint_doctor"]):
        import checkpoint_doctor.analysis.checkpoint.inspection  # noqa: F401
    with tempfile.TemporaryDirectory() as scratch:
        atheris.Setup(sys.argv, lambda data: check(data, Path(scratch)))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
