"""check-resume tells other batches and random numbers from lost state, and says what decides them."""

import re
import sys
import textwrap

import pytest
from small_loops import check_script
from support import ROOT, codes, doctor


@pytest.mark.parametrize(
    ("rows", "kinds"), [("(number + resuming * (number > 3)) % 12", ["data"]), ("order(number)", ["rng", "data"])]
)
def test_a_generator_is_blamed_only_if_it_changes_a_step(replayed, rows, kinds):
    body = f"""
    def order(number):
        return int(torch.randperm(12)[0]) if number > 3 else number
    if resuming:
        load()
        torch.rand(1)
    for number in range(3 * resuming, 9):
        step(data[{rows}])
        torch.rand(1)
        if number == 2: save()
    """
    result, _ = check_script(replayed, body, steps=3)
    assert [item.kind for item in result.lost] == kinds


def test_a_restored_cursor_that_is_ahead_of_a_buffered_item(python):
    body = """
    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            held = None
            while True:
                self.cursor += 1
                if held is not None: yield held
                held = data[self.cursor % 12]
    rows = Rows()
    rows.cursor = load()["cursor"] if resuming else 0
    for number, row in zip(range(3 * resuming, 9), rows):
        step(row)
        if number == 2: save(cursor=rows.cursor)
    """
    result, _ = check_script(python, body)
    assert [(item.name, item.cause) for item in result.lost] == [("rows.cursor", "resumes-elsewhere")]


LOADERS = """
from torch.utils.data import DataLoader, Subset
class Shifted(torch.utils.data.Dataset):
    def __getitem__(self, row): return data[row] + self.epoch
if resuming:
    load()
shifted = Shifted()
an_evaluation = DataLoader(data, batch_size=6)
training = DataLoader(Subset(shifted, INDICES), batch_size=2, **OPTIONS)
for shifted.epoch in range(resuming, 3):
    for batch in training: step(batch)
    if shifted.epoch == 0: save()
"""


@pytest.mark.parametrize(
    ("indices", "options", "words"),
    [
        ("list(range(resuming, 12, 2))", {}, "Training never changes `training.dataset.indices`"),
        ("range(6)", {"num_workers": 1, "persistent_workers": True}, "Persistent workers keep"),
    ],
)
def test_other_batches_at_the_right_position(replayed, indices, options, words):
    result, _ = check_script(replayed, LOADERS.replace("INDICES", indices).replace("OPTIONS", str(options)))
    assert [(item.name, item.cause) for item in result.lost] == [("training", "resumes-elsewhere")]
    assert words in result.findings[0].message


def test_batches_that_are_skipped_again_in_the_next_epoch(replayed):
    body = """
    skipped = load()["done"] if resuming else 0
    for epoch in range(2):
        for number in range(skipped, 12):
            step(data[number])
            if (epoch, number) == (0, 2): save(done=3)
    """
    result, _ = check_script(replayed, body, steps=None)
    assert [(item.kind, item.cause) for item in result.lost] == [("data", "resumes-elsewhere")]
    assert result.first_divergent_step == 13


def test_random_masks_on_the_right_batches_are_no_fault_of_the_data(replayed):
    body = """
    earlier = torch.Generator().manual_seed(1).get_state()
    if resuming:
        torch.set_rng_state(load()["earlier"])
    for number in range(3 * resuming, 9):
        batch = data[number : number + 2]
        step(batch * torch.rand(2, 4))
        if number == 2: save(earlier=earlier, rng=earlier)
    """
    result, _ = check_script(replayed, body)
    assert [(item.kind, item.cause) for item in result.lost] == [("rng", "loaded-wrongly")]


def check_with_real_hash_seeds(monkeypatch, body):
    """Forks of one Python would share its seed."""
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    return check_script([sys.executable], "names = {f'name {n}' for n in range(300)}\n" + textwrap.dedent(body))[0]


def test_a_vocabulary_that_is_numbered_in_the_order_of_a_set(monkeypatch):
    body = """
    vocabulary = {name: number for number, name in enumerate(names)}
    if resuming:
        load()
    for number in range(3 * resuming, 9):
        step(data * vocabulary[f"name {number}"])
        if number == 2: save()
    """
    result = check_with_real_hash_seeds(monkeypatch, body)
    assert [(item.name, item.kind, item.cause) for item in result.lost] == [("vocabulary", "attribute", "hash-order")]
    assert result.first_divergent_step == 4


@pytest.mark.usefixtures("replayed")
def test_the_order_of_a_set_matters_also_where_no_loss_is_a_scalar(monkeypatch):
    body = """
    weights = torch.tensor([float(name[5:]) for name in names][:48]).view(12, 4)
    if resuming:
        load()
    for number in range(3 * resuming, 9):
        model(data).backward(weights); optimizer.step(); optimizer.zero_grad()
        if number == 2: save()
    """
    result = check_with_real_hash_seeds(monkeypatch, body)
    assert [item.cause for item in result.lost] == ["hash-order"]


@pytest.mark.usefixtures("replayed")
def test_files_in_the_order_of_a_set_are_only_other_batches(monkeypatch):
    body = """
    files = list(names)
    if resuming:
        load()
    for number in range(3 * resuming, 9):
        step(data * int(files[number][5:]))
        if number == 2: save()
    """
    result = check_with_real_hash_seeds(monkeypatch, body)
    assert [(item.name, item.kind, item.cause) for item in result.lost] == [("files", "data", "hash-order")]
    assert codes(result) == {"runs-diverge"}


def test_other_labels_for_the_same_inputs_are_no_state_to_save(replayed):
    body = """
    def batches(first):
        for number in range(first, 9):
            yield number, data + number, (torch.arange(12) + number + resuming) % 4
    def epoch(first, last):
        for number, inputs, target in batches(first):
            torch.nn.functional.cross_entropy(model(inputs), target).backward()
            optimizer.step(); optimizer.zero_grad()
            if number == last: return
    if resuming:
        load()
    else:
        epoch(0, 2); save()
    epoch(3, 9)
    """
    result, _ = check_script(replayed, body)
    assert result.lost == []
    assert "`target`, which comes with each batch, differs" in result.findings[0].message


def test_the_manuals_loader_recipe_is_exact_with_dropout(python, tmp_path):
    guide = (ROOT / "docs/guides/save-and-resume.md").read_text()
    (recipe,) = re.findall(r"```python\n(others = .*?)```", guide, re.DOTALL)
    set_up = """
import os, torch
torch.multiprocessing.set_start_method("fork", force=True)
from checkpoint_doctor import latest_checkpoint, safe_resume, save_checkpoint
torch.manual_seed(0)
os.makedirs("runs", exist_ok=True)
loader, epochs = torch.utils.data.DataLoader(torch.randn(96, 4), 32, shuffle=True, num_workers=1), 9
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
optimizer = torch.optim.Adam(model.parameters())
def train_step(batch):
    model(batch).square().mean().backward(); optimizer.step(); optimizer.zero_grad()
"""
    (tmp_path / "train.py").write_text(set_up + recipe)
    command = " ".join([*python, "train.py"])
    done = doctor("check-resume", "--fresh", command, "--resume", command, "--fail-on", "warning", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "The resume is exact" in done.stdout
