"""Explains saved state that does not have the structure of the live object: its keys, shapes or parameter groups."""

import collections
import shlex
from collections.abc import Iterator

from ..base.findings import Finding, finding
from ..base.text import counted, quoted
from ..checkpoints.keys import unwrapped
from ..recording.events import StateLoad, Step
from ..recording.places import short_path
from ..recording.reader import Process
from ..recording.resume_events import LASTING, SEEN, Misfit
from .arrivals.outcomes import IGNORED, Outcome
from .names import shared_ending, shared_start

_WRAPPERS = {"module.": "DataParallel or DistributedDataParallel", "_orig_mod.": "torch.compile"}
_MOST_RULES = 3


def misfit_findings(process: Process, baseline: Process | None = None, is_declared: bool = True) -> list[Finding]:
    """What `baseline` has too is how the script always begins. `is_declared` says that the command is a resume."""
    shared = {(event.location, event.path, *event.missing) for event in baseline.all(Misfit)} if baseline else set()
    is_resume = is_declared or any(event.target == "optimizer" for event in process.all(StateLoad))
    latest = {event.number: event for event in process.all(Misfit)}.values()
    found: list[Finding] = []
    for event in latest:
        if (event.location, event.path, *event.missing) not in shared and _matters(event, process, is_resume):
            found += _of_optimizer(event) if event.live_groups is not None else _of_model(event)
    return list({(item.code, item.location, item.message): item for item in found}.values())


def is_explained(lost: Outcome, findings: list[Finding]) -> bool:
    """Whether one of these findings already says why the state is not as it was saved."""
    if lost.kind == "structure":
        return any(item.code == "model-changed" for item in findings)
    if lost.kind == "optimizer-state" and any(item.code == "state-lost" for item in findings):
        return True
    code = {"weights": "keys-unmatched", "buffers": "keys-unmatched", "optimizer-state": "groups-differ"}.get(lost.kind)
    return lost.fate == IGNORED and any(item.code == code for item in findings)


def _matters(event: Misfit, process: Process, is_resume: bool) -> bool:
    if event.live_groups is not None and not event.raised:
        # An optimizer may keep state in a shape of its own. Otherwise its first step raises.
        return (
            event.status == LASTING
            and not process.all(Step)
            and bool(event.missing_settings or _is_reordered_or_resized(event))
        )
    if event.status != LASTING:
        return event.status == SEEN and bool(event.raised)
    renamed = _renamed(event, _rules(event))
    is_mostly_unused = 2 * len(renamed) > len(event.saved) or len(event.unexpected) == len(event.saved)
    return event.live_groups is not None or is_mostly_unused or (is_resume and event.misses_trained)


def _outcome(event: Misfit) -> str:
    if not event.raised:
        return "The call does not raise, since strict=False hides this, and training begins without them."
    return f"The call raises {event.raised}" + (
        ", and the script goes on without that state." if event.status == LASTING else "."
    )


# Keys.


def _of_model(event: Misfit) -> Iterator[Finding]:
    at = f"The saved keys do not fit {event.class_name} at {event.location}"
    if event.nested_in:
        message = f"{at}: the call is given a dict that has the weights under `{event.nested_in}`. {_outcome(event)}"
        yield finding("keys-unmatched", message, f"Give it the entry `{event.nested_in}`.", None, event.location)
        return
    rules = _rules(event)
    renamed = _renamed(event, rules)
    missing = [key for key in event.missing if key not in renamed.values()]
    unexpected = [key for key in event.unexpected if key not in renamed and not event.is_distributed]
    sentences = [_rule_in_words(old, new, renamed) for old, new in rules.items()]
    lacks = [f"lacks {_keys(missing)}"] if missing else []
    has = [f"has {_keys(unexpected)}, for which the model has no place"] if unexpected else []
    if lacks or has:
        sentences.append(f"The saved state {', and '.join(lacks + has)}.")
    if event.live_shapes:
        key, live = next(iter(event.live_shapes.items()))
        others = f", and {len(event.live_shapes) - 1:,} more differ" if len(event.live_shapes) > 1 else ""
        sentences.append(f"`{key}` is saved with the shape {event.saved[key]}, and is {live} now{others}.")
    message = f"{at}: {_lowered(' '.join(sentences))}"
    is_whole = not (missing or unexpected or event.live_shapes)
    yield finding(
        "keys-unmatched", f"{message} {_outcome(event)}", _key_fix(event, rules, is_whole), None, event.location
    )


def _lowered(text: str) -> str:
    return text[0].lower() + text[1:]


def _keys(keys: list[str]) -> str:
    prefix = ".".join(shared_start(key.split(".")[:-1] for key in keys))
    if len(keys) > 3 and prefix:
        return f"{counted(len(keys), 'key')} under `{prefix}.`"
    return quoted(keys, 3)


def _rule_in_words(old: str, new: str, renamed: dict[str, str]) -> str:
    count = counted(sum(key.startswith(old) for key in renamed), "key")
    if old and new:
        return f"The prefix is `{old}` in {count} of the saved state, and `{new}` in the live one."
    source = f", which {_WRAPPERS[old or new]} adds," if (old or new) in _WRAPPERS else ""
    has, lacks = ("saved state", "live one") if old else ("live state", "saved one")
    return f"The prefix `{old or new}`{source} is on {count} of the {has}, and not in the {lacks}."


def _key_fix(event: Misfit, rules: dict[str, str], is_whole: bool) -> str:
    if event.is_distributed:
        return (
            "Ask for the keys and shapes that were saved: build the objects and the state dict as the save did. "
            "DefaultLoadPlanner(allow_partial_load=True) would only leave what is missing as it is new."
        )
    if rules and is_whole:
        if set(rules.items()) <= {(name, "") for name in _WRAPPERS} | {("", name) for name in _WRAPPERS}:
            fix = "Load into the model as it was wrapped at the save, or change the prefix before the call."
        else:
            fix = "Change the prefix before the call, or load into the module that was saved."
        if event.path and len(event.unexpected) == sum(key.startswith(tuple(rules)) for key in event.saved):
            options = [word for old, new in rules.items() for word in ("--rename", f"{old}={new}")]
            command = shlex.join(["ckpt-doctor", "convert", short_path(event.path), "renamed.pt", *options])
            return f"{fix} `{command}` writes a copy with the live keys."
        return fix
    if event.missing and set(map(unwrapped, event.missing)) == set(map(unwrapped, event.unexpected)):
        return "Only wrappers differ. Wrap the same parts before the load as at the save, or use safe_resume()."
    return (
        "Build the model as it was at the save: with the same settings, and with every change that training had made "
        "by then, such as an adapter, pruning or a resized layer. strict=False would only leave these as they are new."
    )


def _rules(event: Misfit) -> dict[str, str]:
    """The changes of prefix that turn most unexpected keys into missing ones of the same shape."""
    by_last_word = collections.defaultdict(list)
    for key in event.missing:
        by_last_word[key.rpartition(".")[2]].append(key)
    rules: dict[str, str] = {}
    for _ in range(_MOST_RULES):
        done = _renamed(event, rules)
        left = [key for key in event.unexpected if key not in done]
        # The longest keys leave the least room for chance.
        tried = sorted(left, key=lambda key: -key.count("."))[:1] + left[:1]
        pairs = [(key, other) for key in tried for other in by_last_word[key.rpartition(".")[2]]]
        options = sorted({_prefixes(*pair) for pair in pairs}, key=lambda rule: len("".join(rule)))[:50]
        counts = {rule: len(_renamed(event, rules | dict([rule]))) for rule in options if rule[0] not in rules}
        best = max(counts, key=counts.__getitem__, default=None)
        # One key alone may fit another by chance.
        if best is None or counts[best] < len(done) + min(2, len(event.saved)):
            break
        rules[best[0]] = best[1]
    return rules


def _prefixes(key: str, other: str) -> tuple[str, str]:
    words = key.split("."), other.split(".")
    shared = shared_ending(*words)
    old, new = ("".join(f"{word}." for word in each[:-shared]) for each in words)
    return old, new


def _renamed(event: Misfit, rules: dict[str, str]) -> dict[str, str]:
    """The missing key that each becomes, by the first rule that fits it, as convert has it."""
    found = {}
    for key in event.unexpected:
        old = next((old for old in rules if key.startswith(old)), None)
        new = key if old is None else rules[old] + key.removeprefix(old)
        # BatchNorm does not miss its count.
        is_count = old is not None and key.endswith(".num_batches_tracked")
        if is_count or (new in event.missing and event.missing[new] in (None, event.saved.get(key))):
            found[key] = new
    return found


# Parameter groups.


def _is_reordered_or_resized(event: Misfit) -> bool:
    live = [own for group in event.live_groups or () for own in group]
    return any(shape in live or len(shape or ()) == len(own) for _, _, shape, own in _other_shapes(event))


def _other_shapes(event: Misfit) -> Iterator[tuple[int, int, list[int] | None, list[int]]]:
    for number, (saved, live) in enumerate(zip(event.saved_groups or (), event.live_groups or (), strict=False)):
        for position, (shape, own) in enumerate(zip(saved, live, strict=False)):
            if shape not in (None, own):
                yield number, position, shape, own


def _of_optimizer(event: Misfit) -> Iterator[Finding]:
    saved, live = ([len(group) for group in groups or ()] for groups in (event.saved_groups, event.live_groups))
    at = f"The saved optimizer does not fit the live {event.class_name} at {event.location}"
    fix = "Build the optimizer as it was at the save, from the same parameters in the same groups and the same order."
    if event.saved_groups is None:
        keys = quoted(event.unexpected)
        message = f"What {event.class_name} is given at {event.location} is no optimizer's state: "
        message += f"it has no `param_groups`, but {keys}. {_outcome(event)}"
        fix = "Give it the entry that optimizer.state_dict() made, and check what the save puts under that key."
    elif event.missing_settings:
        keys = quoted(event.missing_settings)
        message = f"{at}: its groups lack {keys}. They replace the live ones, and the first step did not finish."
        fix = "Another class or release of optimizer saved it. Resume with that one, or set those after the load."
    elif len(saved) != len(live):
        message = f"{at}: it has {counted(len(saved), 'parameter group')}, and the live one has {len(live)}."
        message += f" Their sizes are {saved} and {live}. {_outcome(event)}"
        if saved[: len(live)] == live:
            fix = "If training calls add_param_group, as when it unfreezes layers, repeat those calls before the load."
    elif saved != live:
        number = next(number for number, sizes in enumerate(zip(saved, live, strict=True)) if len(set(sizes)) > 1)
        message = f"{at}: group {number} was saved with {counted(saved[number], 'parameter')}"
        message += f", and has {live[number]:,} now. {_outcome(event)}"
        fix += " A filter on requires_grad gives others once layers have been frozen or unfrozen."
    else:
        number, position, shape, own = next(_other_shapes(event))
        message = (
            f"{at}: parameter {position} of group {number} has the shape {own}, and its saved state {shape}. "
            "load_state_dict pairs them by position and does not raise, and the first step did not finish."
        )
        others = list(_other_shapes(event))
        if sorted(shape or [] for _, _, shape, _ in others) == sorted(own for *_, own in others):
            fix = "They are the same parameters in another order, as a set gives. List them in the order of the save."
    yield finding("groups-differ", message, fix, None, event.location)
