"""The private interfaces that cannot be tried without changing torch for the rest of the process."""

import contextlib
import os

import torch

from checkpoint_doctor.probe import torch_internals as internals
from checkpoint_doctor.probe.memory.allocator_history import History

calls = []
internals.wrap_optimizer_steps(lambda step: lambda optimizer: calls.append("step") or step(optimizer))
torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
internals.on_compile(lambda *_: calls.append("compile"))


def skipped(tensor):
    return tensor + torch.compiler.is_compiling()


internals.never_compile(skipped.__code__)
assert torch.compile(skipped, backend="eager")(torch.zeros(1)) == 0
compiled = torch.compile(torch.nn.Linear(1, 1), backend="eager")
compiled(torch.ones(1))
assert list(dict.fromkeys(calls)) == ["step", "compile"]
assert type(compiled) is internals.compiled_module_class()

internals.redirect_file_access(lambda name: f"{name}.moved", lambda name: f"{name}.moved")
torch.save(1, "a")
torch.jit.save(torch.jit.script(torch.nn.Identity()), "b") if hasattr(torch.jit, "save") else torch.save(1, "b")
assert sorted(os.listdir()) == ["a.moved", "b.moved"]
assert torch.load("a", weights_only=True) == 1

if torch.cuda.is_available():
    stats = internals.AllocatorStats()
    internals.when_cuda_starts(History().start)
    torch.empty(2**20, dtype=torch.uint8, device="cuda")
    assert [stats.take(0)["allocated_bytes"]["all"]["peak"] for _ in range(2)] == [2**20, 0]
    assert torch.cuda.max_memory_allocated() == 2**20
    assert internals.has_context(0)
    assert internals.allocation_snapshot()["device_traces"][0]
    failures = []
    internals.when_a_request_fails(lambda *facts: failures.append(facts))
    with contextlib.suppress(torch.cuda.OutOfMemoryError):
        torch.empty(2**42, dtype=torch.uint8, device="cuda")
    assert [facts[:2] for facts in failures] == [(0, 2**42)]
print("ok")
