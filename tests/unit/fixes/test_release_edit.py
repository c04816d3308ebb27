"""Where the edit lets go of a checkpoint. In each script, the lines that end in `# +` are those that it should add."""

import random
import textwrap

import pytest
from edited_scripts import edited, execute, holder, script_of

from checkpoint_doctor.fixes.edits.files import NoEdit

LOCAL = [holder("ckpt", "main")]
SOUND = {
    "after the last read, not the last load_state_dict": """
        ckpt = load()
        use(ckpt["model"])
        use("between")
        use("epoch {}"
            .format(ckpt["epoch"]))
        del ckpt  # +
        use("later")
        train()
    """,
    "bound in one branch, and read in it": """
        if not flag():
            if flag():
                ckpt = load("a")
            else:
                ckpt = load("b")
            use(ckpt["epoch"])
            del ckpt  # +
        train()
    """,
    "only sometimes bound": """
        resume = not flag()
        if resume:
            ckpt = load()
        use("model")
        if resume:
            use(ckpt["epoch"])
        ckpt = None  # +
        train()
    """,
    "in an elif": """
        if flag():
            pass
        elif ckpt := load():
            use(ckpt["epoch"])
        ckpt = None  # +
        train()
    """,
    "given a new value for saving": """
        ckpt = load()
        use(ckpt["epoch"])
        del ckpt  # +
        for epoch in range(2):
            train()
            ckpt = {"epoch": epoch}
            use(ckpt)
    """,
    "in a loop that may be left early": """
        for name in "ab":
            ckpt = load(name)
            if ckpt["epoch"]:
                break
        ckpt = None  # +
        train()
    """,
    "in a loop that also trains": """
        for fold in range(2):
            ckpt = load()
            use(ckpt["epoch"])
            del ckpt  # +
            for step in range(2):
                train()
    """,
    "in a try whose end is not reached": """
        try:
            ckpt = load()
            use(ckpt["optimizer"])
        except KeyError:
            use("no optimizer")
        ckpt = None  # +
        train()
    """,
    "last read inside the block that trains": """
        ckpt = load()
        with contextlib.nullcontext():
            use(ckpt["epoch"])
            del ckpt  # +
            train()
    """,
    "read only by the branch that does not train": """
        ckpt = load()
        if flag():
            use(ckpt)
        else:
            del ckpt  # +
            train()
    """,
    "a comprehension has a variable of the same name": """
        ckpt = load()
        use(sum(len(ckpt) for _ in "a"))
        del ckpt  # +
        train()
        use([ckpt for ckpt in "ab"])
    """,
    "a global that a function reads": """
        def restore():
            use(ckpt["epoch"])
        ckpt = load()
        restore()
        del ckpt  # +
        train()
    """,
    "a global that a function loads": """
        def read():
            global ckpt
            ckpt = load()
        read()
        use(ckpt["epoch"])
        ckpt = None  # +
        train()
    """,
    "a global that the training function reads": """
        def main():
            "Trains."
            global ckpt  # +
            use(ckpt["epoch"])
            ckpt = None  # +
            train()
        ckpt = load()
        main()
    """,
    "a local from a helper": (
        """
        def read():
            ckpt = load()
            return ckpt
        def main():
            ckpt = read()
            use(ckpt["epoch"])
            del ckpt  # +
            train()
        main()
        """,
        LOCAL,
    ),
    "a closure": (
        """
        def main():
            ckpt = load()
            def restore():
                use(ckpt["epoch"])
            use("model")
            restore()
            del ckpt  # +
            train()
        main()
        """,
        LOCAL,
    ),
    "aliases, one of them a loop's variable": (
        """
        ckpt = load()
        use("model")
        weights = ckpt["model"]
        for key, value in ckpt.items():
            use(key)
        del ckpt  # +
        value = None  # +
        use(weights)
        del weights  # +
        train()
        """,
        [holder("ckpt"), holder("weights"), holder("value", nbytes=10), holder("key", nbytes=0)],
    ),
    "an attribute": (
        """
        class Trainer:
            def __init__(self):
                self.ckpt = load()
            def restore(self):
                use(self.ckpt["epoch"])
            def fit(self):
                self.restore()
                self.ckpt = None  # +
                train()
        trainer = Trainer()
        trainer.fit()
        """,
        [holder("trainer.ckpt")],
    ),
    "an attribute that is read from outside": (
        """
        class Trainer:
            def __init__(self):
                self.ckpt = load()
        trainer = Trainer()
        use(trainer.ckpt["epoch"])
        trainer.ckpt = None  # +
        train()
        """,
        [holder("trainer.ckpt")],
    ),
}


@pytest.mark.parametrize("case", SOUND)
def test_the_checkpoint_is_gone_before_training_and_nothing_else_changes(tmp_path, case):
    text, holders = SOUND[case] if isinstance(SOUND[case], tuple) else (SOUND[case], [])
    lines = textwrap.dedent(text).lstrip("\n").splitlines(keepends=True)
    source = "".join(line for line in lines if "# +" not in line)
    new = edited(script_of(tmp_path, source, *holders))
    assert new.decode() == "".join(lines).replace("  # +", "")
    before, after = execute(tmp_path / "train.py", source), execute(tmp_path / "train.py", new)
    assert before.is_kept_in_training
    assert not after.is_kept_in_training
    assert after.printed == before.printed


A_CLASS = "class Trainer{base}:\n  def __init__(self): self.ckpt = load()\n  {method}\ntrainer = Trainer()\n{rest}"
UNSOUND = {
    "read after training": "ckpt = load()\ntrain()\nuse(ckpt)",
    "read in a later epoch": "ckpt = load()\nfor epoch in range(9):\n  train()\n  if epoch == 8: use(ckpt)",
    "only sometimes replaced": "ckpt = load()\ntrain()\nif flag(): ckpt = 1\nuse(ckpt)",
    "read by the next pass": "for n in range(2):\n  if n: use(ckpt)\n  ckpt = load()\n  train()",
    "read by a handler": "ckpt = load()\ntry:\n  train()\n  ckpt = 1\nexcept OSError:\n  use(ckpt)",
    "read by finally": "ckpt = load()\ntry:\n  train()\nfinally:\n  use(ckpt)",
    "read after a suppressed error": "ckpt = load()\nwith contextlib.suppress():\n  train()\n  ckpt = 1\nuse(ckpt)",
    "deleted by the script later": "ckpt = load()\ntrain()\ndel ckpt",
    "updated later": "ckpt = load()\ntrain()\nckpt |= {}",
    "passed to the training": "def fit(state): train()\nckpt = load()\nfit(ckpt)",
    "read by a function called later": "def a(): use(ckpt)\ndef b(): a()\nckpt = load()\ntrain()\nb()",
    "read by a callback": "def hook(): use(ckpt)\nckpt = load()\nhooks = [hook]\ntrain()",
    "read by a decorated function": "@(lambda f: f)\ndef hook(): use(ckpt)\nckpt = load()\ntrain()",
    "read by a lambda": "ckpt = load()\nrate = lambda: ckpt['epoch']\ntrain()",
    "read by a generator": "def g(): yield ckpt\nckpt = load()\nitems = g()\ntrain()",
    "read by a generator expression": "ckpt = load()\nitems = (ckpt for _ in 'ab')\ntrain()",
    "read through globals()": "ckpt = load()\ntrain()\nuse(globals()['ckpt'])",
    "read by a second call": "def fit():\n  use(ckpt)\n  train()\nckpt = load()\nfit()\nfit()",
    "an attribute that saving reads": (
        A_CLASS.format(base="", method="def save(self): use(self.ckpt)", rest="train()\ntrainer.save()"),
        "trainer.ckpt",
    ),
    "an attribute that a library's hook reads": (
        A_CLASS.format(base="(dict)", method="def on_end(self): use(self.ckpt)", rest="trainer.on_end()\ntrain()"),
        "trainer.ckpt",
    ),
    "an attribute kept for a base class": (A_CLASS.format(base="(dict)", method="", rest="train()"), "trainer.ckpt"),
    "an attribute read by name": (
        A_CLASS.format(base="", method="", rest="train()\ngetattr(trainer, 'ckpt')"),
        "trainer.ckpt",
    ),
    "an attribute read with all the others": (
        A_CLASS.format(base="", method="def save(self): use(vars(self))", rest="train()\ntrainer.save()"),
        "trainer.ckpt",
    ),
    "an attribute of a library's object": ("train.ckpt = load()\nuse(train.ckpt)\ntrain()", "train.ckpt"),
    "an entry of a container": ("state = {'ckpt': load()}\ntrain()", "state['ckpt']"),
}


@pytest.mark.parametrize("case", UNSOUND)
def test_no_edit_where_it_may_be_read_again(tmp_path, case):
    source, name = UNSOUND[case] if isinstance(UNSOUND[case], tuple) else (UNSOUND[case], "ckpt")
    script = script_of(tmp_path, source, holder(name))
    with pytest.raises(NoEdit, match=r"may (still )?(be )?(read|called)"):
        edited(script)


def test_no_edit_where_an_alias_that_is_still_needed_keeps_it_all(tmp_path):
    script = script_of(tmp_path, "ckpt = load()\nold = ckpt\ntrain()\nuse(old)", holder("ckpt"), holder("old"))
    with pytest.raises(NoEdit, match="`old`"):
        edited(script)


def test_no_edit_of_a_global_that_another_module_imports(tmp_path):
    script = script_of(tmp_path, "ckpt = load()\ntrain()")
    (other := tmp_path.resolve() / "evaluate.py").write_text("def evaluate():\n    from train import ckpt\n")
    script.training.modules["evaluate"] = str(other)
    with pytest.raises(NoEdit, match="the module evaluate"):
        edited(script)


def random_block(choose, depth, must_have=(), in_loop=False):
    """Lines of code. The statements of `must_have` are in it, in order, at any depth."""
    simple = ["use(ckpt)", "use(ckpt)", "use(0)", "use(0)", "use(0)", "ckpt = 7", "show()", "if flag(): {}[0]"]
    simple += ["if flag(): return", *(["if flag(): break", "if flag(): continue"] if in_loop else [])]
    cut = choose.randint(0, len(must_have))
    lines = []
    for wanted in ([], must_have[:cut], [], must_have[cut:], []):
        if not wanted and choose.random() < 0.5:
            continue
        if not depth or choose.random() < 0.4:
            lines += wanted or [choose.choice(simple)]
            continue
        first, *others = choose.choice(
            [
                ["if not flag():"],
                ["if not flag():", "else:"],
                ["for _ in range(2):", "else:"],
                ["try:", "except KeyError:"],
                ["try:", "finally:"],
                ["with contextlib.suppress(KeyError):"],
            ]
        )
        body = random_block(choose, depth - 1, wanted, in_loop or first.startswith("for"))
        lines += [first, *(f"  {line}" for line in body)]
        for header in others:
            lines += [header, *(f"  {line}" for line in random_block(choose, 0))]
    return lines or ["pass"]


def test_an_edited_random_script_does_the_same_on_every_path(tmp_path):
    choose, edits = random.Random(0), 0
    for _ in range(300):
        body = random_block(choose, 2, ["ckpt = load()", "train()"])
        source = "\n  ".join(["def main():", "def show(): use(ckpt)", *body]) + "\nmain()\n"
        if not execute(tmp_path / "train.py", source).is_kept_in_training:
            continue
        try:
            new = edited(script_of(tmp_path, source, *LOCAL))
        except NoEdit:
            continue
        edits += 1
        assert execute(tmp_path / "train.py", new).is_kept_in_training is False, new.decode()
        for _ in range(20):
            flags = [choose.random() < 0.3 for _ in range(20)]
            before, after = (execute(tmp_path / "train.py", text, flags).printed for text in (source, new))
            # A script that crashed by itself, on an unbound name, is owed nothing from there on.
            if before[-1:] in (["NameError"], ["UnboundLocalError"]):
                continue
            assert after == before, new.decode()
    assert edits > 20
