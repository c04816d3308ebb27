"""A ZeroRedundancyOptimizer is restored through its local optimizer, from this rank's entries alone.

Its own load_state_dict reads every rank's entries, and keeps a second copy of this rank's.
"""

from ....base.errors import MismatchError
from ...formats.sections.state_dicts import optimizer_state
from ...index import Section
from ...live.parallel_internals import follow_local_loads, is_zero, zero_local_optimizer
from ...live.targets import Target
from ..choose import choose, named_paths
from ..job import Job
from ..optimizers.match import match_state


def use_local_optimizers(job: Job, targets: list[Target]) -> None:
    wrappers = [target for target in targets if is_zero(target.live)]
    if not wrappers:
        return
    taken = named_paths(job, targets)
    for target in wrappers:
        zero_local_optimizer(target.live)
        try:
            chosen = choose(job, target, taken)
        except MismatchError:
            # Planning comes to the same refusal, and knows what strict=False makes of it.
            continue
        if chosen:
            taken.add(chosen[0].path)
            _keep_own_part(job, target, chosen[0])


def _keep_own_part(job: Job, target: Target, section: Section) -> None:
    zero, index = target.live, job.index
    local = zero_local_optimizer(zero)
    saved = optimizer_state(section.state)
    if saved is None:
        raise MismatchError(f"{section.key!r} is not an optimizer's state dict, so it cannot restore {target.name}.")
    match = job.matches[id(zero)] = job.matches[id(local)] = match_state(job, zero, saved, section)

    state, groups, number = dict(match.loose), [], 0
    for settings, group in zip(match.groups, local.param_groups, strict=True):
        own_group = {key: value for key, value in settings.items() if key != "param_names"}
        own_group["params"] = list(range(number, number + len(group["params"])))
        groups.append(own_group)
        for param in group["params"]:
            if param in match.entries:
                state[number] = match.entries[param][2]
            number += 1

    own = Section("optimizer", section.path, section.node, {"state": state, "param_groups": groups})
    places = [at for at, other in enumerate(index.sections) if other.path == section.path]
    if places:
        index.sections[places[0]] = own
    else:
        index.sections.append(own)
    if index.parameter_names(section):
        del index.header["parameter_names"][section.key]
    follow_local_loads(zero)
    target.live, target.key = local, section.key
