"""ckpt-doctor run --exact, with ranks of which only the first knows that it saves."""

import pytest
from support import doctor
from watching import warm_python

TRAINER = """
import os, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, stop = dist.get_rank(), int(sys.argv[2])
torch.manual_seed(rank)
layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
model = torch.nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.Adam(model.parameters())
loader, step = torch.utils.data.DataLoader(torch.randn(16, 4), 4, shuffle=True), 0
if os.path.exists(sys.argv[1]):
    saved = torch.load(sys.argv[1])
    model.load_state_dict(saved["model"]); optimizer.load_state_dict(saved["optimizer"]); step = saved["step"]
batches = (batch for _ in range(99) for batch in loader)
while step < stop:
    optimizer.zero_grad(); model(next(batches)).square().mean().backward(); optimizer.step(); step += 1
    if rank == 0 and step in (3, 6):
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, sys.argv[1])
if rank == 0:
    print(layers[0].weight.tolist())
dist.destroy_process_group()
"""


def test_two_ranks_go_on_from_a_save_in_mid_run_and_from_one_at_the_end(tmp_path, monkeypatch):
    pytest.importorskip("fcntl")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "train.py").write_text(TRAINER)

    def train(*arguments, options=("--exact",)):
        torchrun = [*warm_python(), "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        done = doctor("run", *options, "--", *torchrun, "--nproc-per-node", "2", "train.py", *arguments, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done.stdout, [line for line in done.stderr.splitlines() if "ckpt-doctor" in line or "c10d" in line]

    assert train("last.pt", "4")[1] == []
    assert train("last.pt", "6")[1] == [
        "ckpt-doctor: last.pt: the random numbers and the data go on as in the saved run."
    ]
    weights, (line,) = train("last.pt", "10")
    assert weights == train("whole.pt", "10", options=())[0] and "from where the saved run ended." in line
