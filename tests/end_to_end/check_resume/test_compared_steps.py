"""check-resume finds the step that a save is of, and how far to compare after it."""

import pytest
import torch
from small_loops import check_script
from support import codes

from checkpoint_doctor import RunError

LATE_SAVE = """
def state(number):
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "next": number + 1}
first = 0
if resuming:
    saved = torch.load("last.pt")
    model.load_state_dict(saved["model"]); optimizer.load_state_dict(saved["optimizer"]); first = saved["next"]
for number in range(first, 12):
    step(data[number])
    if number == 2: copied = copy.deepcopy(state(number))
    if number == WRITTEN and not resuming: torch.save(SAVED, "last.pt")
"""


@pytest.mark.parametrize(
    ("saved", "written", "step", "lost"),
    [
        ("copied", 3, 3, []),
        ("copied", 11, 3, []),
        ("copied | {'optimizer': optimizer.state_dict()}", 4, 3, [("optimizer.state", "saved-wrongly")]),
        ("state(number) | {'model': copied['model']}", 4, 5, [("model", "saved-wrongly")]),
    ],
)
def test_a_copy_of_the_state_that_is_written_some_steps_later(replayed, saved, written, step, lost):
    result, _ = check_script(replayed, LATE_SAVE.replace("SAVED", saved).replace("WRITTEN", str(written)))
    assert [(item.name, item.cause) for item in result.lost] == lost
    assert (result.exact, result.saved_at_step) == (not lost, step)
    assert f"The save holds the weights of step 3, and was written after step {written + 1}." in result.notes


def test_the_probe_knows_the_weights_of_an_earlier_step_in_a_save(python):
    result, _ = check_script(python, LATE_SAVE.replace("SAVED", "copied").replace("WRITTEN", "8"))
    assert (result.exact, result.saved_at_step) == (True, 3)


def test_a_save_by_a_worker_that_serves_a_queue(python):
    body = """
    import os, queue, threading, time
    jobs, has_begun = queue.Queue(), threading.Event()
    class Slow:
        def __reduce__(self):
            has_begun.set(); time.sleep(0.3)
            return int, ()
    def serve():
        while True:
            torch.save(jobs.get() | {"slow": Slow()}, "last.tmp"); os.replace("last.tmp", "last.pt"); jobs.task_done()
    threading.Thread(target=serve, daemon=True).start()
    if resuming:
        load()
    for number in range(3 * resuming, 9):
        step(data[number])
        if number == 2:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "rng": torch.get_rng_state()}
            jobs.put(copy.deepcopy(state)); has_begun.wait()
    jobs.join()
    """
    assert check_script(python, body)[0].exact is True


@pytest.mark.parametrize(
    ("fails", "exact"),
    [("number == 10", True), ("resuming and number == 11", True), ("resuming and number == 10", False)],
)
def test_a_late_failure_counts_only_where_the_fresh_run_trained_on(replayed, fails, exact):
    body = f"""
    if resuming:
        load()
    for number in range(3 * resuming, 12):
        step(data[number])
        if number == 2: save()
        assert not ({fails})
    """
    result, _ = check_script(replayed, body, steps=None)
    assert (result.exact, codes(result)) == (exact, set() if exact else {"state-lost"})


def test_a_fresh_command_that_resumes_a_finished_run(replayed):
    torch.save({"weight": torch.ones(2)}, "done.pt")
    with pytest.raises(RunError, match=r"loaded .*done.pt.*a folder that has no checkpoint"):
        check_script(replayed, "torch.load('done.pt')")
