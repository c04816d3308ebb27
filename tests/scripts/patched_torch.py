"""The private interfaces that cannot be tried without changing torch for the rest of the process."""

import contextlib

import torch

from checkpoint_doctor.probe import torch_internals as internals
from checkpoint_doctor.probe.memory.allocator_history import History

calls = []
internals.on_compile(lambda *_: calls.append("compile"))


def skipped(tensor):
    return tensor + torch.compiler.is_compiling()


internals.never_compile(skipped.__code__)
assert torch.compile(skipped, backend="eager")(torch.zeros(1)) == 0
compiled = torch.compile(torch.nn.Linear(1, 1), backend="eager")
compiled(torch.ones(1))
assert calls
assert type(compiled) is torch._dynamo.eval_frame.OptimizedModule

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
