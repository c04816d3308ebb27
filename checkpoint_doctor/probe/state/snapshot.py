"""Takes an inventory of everything that the script can reach, by the names that its author would type."""

import collections
import functools
import traceback
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ...base.frames import frames
from ...base.text import counted
from ...recording import state_events as events
from ...recording.places import is_users
from ...recording.state_events import Holder, Value
from .. import budgets
from ..objects.edges import (
    ATTRIBUTE,
    attributes_of,
    closure_of,
    container_base,
    edges,
    is_users_class,
    items_of,
    length_of,
)
from ..objects.models import named_parts, parameters_of, settings_of, state_entries, state_items, stepped_by, wholes_of
from ..objects.search import VARIABLE, Slot, roots, walk
from ..tensors import distinct_storages
from ..torch_internals import modules_in
from .roles import attributes_read_by, generator_state, global_generators, public_attributes, reads_its_count, role_of
from .values import Describer, is_plain, is_tensor, numbering_of

_MODULE_TABLES = frozenset(vars(torch.nn.Module())) - {"training"}
_KINDS = {events.SCHEDULER: "scheduler", events.DATA: "data"}
# What a loader's iterator holds is its workers' business, and differs by timing.
_NOT_STATE = ("_BaseDataLoaderIter", "Future", "Queue", "Logger", "SummaryWriter", "Timer")
_WITHOUT_STATE = (types.ModuleType, types.BuiltinFunctionType)
_NOT_SEARCHED = ("concurrent.", "queue.", "pathlib.", "abc.", "torch._", "torch.distributed.")


@dataclass(slots=True)
class Reference:
    """Where a value is held, so that it can be replaced."""

    value: Any
    # A dict, a list, a closure's cell, another object for an attribute, or the Slot of a variable.
    owner: Any
    key: Any


@dataclass(slots=True)
class Found:
    value: Any
    holder: Holder


class StateSnapshot:
    """One inventory. It refers to the script's objects, so it must not be kept."""

    def __init__(self, describer: Describer, ran: set[int], error: BaseException | None = None) -> None:
        """`ran` has the ids of the modules that have run, and of the parameter groups that have been stepped."""
        self.describer, self.ran = describer, ran
        self.holders: dict[str, Holder] = {}
        # Of each incidental value and each generator, by its holder's name and its path.
        self.references: dict[tuple[str, str], Reference] = {}
        self.complete = True
        self._found: dict[int, Found] = {}
        self._variables: set[tuple[object, int]] = set()
        self._queue: collections.deque[Slot] = collections.deque()
        # They are described last, when the names of all parameters are known.
        self._loose: list[tuple[Holder, str, Reference]] = []
        self._tensor_names: dict[int, str] = {}
        self._state_storages: set[int] = set()
        self._search(error)
        self._describe()

    def _search(self, error: BaseException | None) -> None:
        for name, generator in global_generators():
            self._meet(generator, name, 0)
        slots = [*_variables_at(error), *roots(everywhere=False)]
        running = [*frames(), *_frames_left_by(error)]
        users_functions = {"", *(frame.f_code.co_name for frame in running if is_users(frame.f_code.co_filename))}
        del running

        def is_own(slot: Slot) -> bool:
            # A library's method may have the name of the user's that it calls, as `training_step` has.
            is_libraries_self = slot.key == "self" and not is_users_class(type(slot.value))
            return slot.function in users_functions and not is_libraries_self

        for slot in filter(is_own, slots):
            self._variable(slot)
        self._follow_objects()
        # A library's frames lead to what the script never named. Their own variables are its business.
        for slot in slots:
            if not is_own(slot) and not container_base(slot.value):
                self._meet(slot.value, type(slot.value).__name__.lower() if slot.key == "self" else str(slot.key), 0)
        self._follow_objects()

    def _variable(self, slot: Slot) -> None:
        if _is_object(slot.value):
            self._meet(slot.value, str(slot.key), 0)
        # `import random` must not take the name of that module's generator.
        elif type(slot.value) not in _WITHOUT_STATE and (slot.key, id(slot.value)) not in self._variables:
            # A function's argument is often its caller's variable again.
            self._variables.add((slot.key, id(slot.value)))
            holder = self._new_holder(str(slot.key), events.VARIABLE, type(slot.value))
            self._take(holder, "", Reference(slot.value, slot, slot.key), 0, set())

    def _new_holder(self, name: str, role: str, cls: type) -> Holder:
        while name in self.holders:
            name += "'"
        self.holders[name] = Holder(name=name, role=role, class_name=cls.__name__, values={})
        return self.holders[name]

    def _meet(self, value: object, name: str, depth: int) -> None:
        if _is_object(value):
            self._queue.append(Slot(value, name, VARIABLE, depth=depth))

    def _follow_objects(self) -> None:
        seen: dict[int, object] = {key: found.value for key, found in self._found.items()}
        for slot in walk(self._queue, self._follow, seen):
            holder = self._found[id(slot.value)].holder if id(slot.value) in self._found else None
            if holder and len(holder.aliases) < budgets.ALIASES and slot.name != holder.name:
                holder.aliases.append(slot.name)

    def _follow(self, slot: Slot) -> list[Slot]:
        """Makes a holder of an object. What it holds goes straight into the queue."""
        value = slot.value
        cls: type = type(value)
        self.complete &= len(self._found) < budgets.STATE_OBJECTS
        if slot.depth > budgets.STATE_DEPTH or len(self._found) >= budgets.STATE_OBJECTS:
            return []
        holder = self._new_holder(slot.name, role_of(value), cls)
        holder.is_users = holder.role in (events.MODULE, events.OPTIMIZER) or is_users_class(cls)
        self._found[id(value)] = Found(value, holder)
        if holder.role == events.MODULE:
            self._follow_module(value, holder, slot.depth)
        elif holder.role not in (events.GENERATOR, events.SCALER):
            skipped = ("state", "param_groups", "defaults") if holder.role == events.OPTIMIZER else ()
            for reference in _members(value):
                # What a scheduler only writes down, such as the last metric, cannot change a rate.
                is_idle = holder.role == events.SCHEDULER and reference.key not in attributes_read_by(cls)
                if reference.key not in skipped and not is_idle:
                    self._take(holder, f".{reference.key}", reference, slot.depth, set())
        return []

    def _follow_module(self, root: torch.nn.Module, holder: Holder, depth: int) -> None:
        for path, module in _submodules(root):
            for key, value in attributes_of(module).items():
                if key not in _MODULE_TABLES and not is_plain(value):
                    self._take(holder, f"{path}.{key}", Reference(value, module, key), depth, set())
            for table in ("_forward_hooks", "_forward_pre_hooks"):
                for number, hook in enumerate(getattr(module, table).values()):
                    self._meet(hook, f"{holder.name}{path}.{table}[{number}]", depth + 1)

    def _take(self, holder: Holder, path: str, reference: Reference, depth: int, inside: set[int]) -> None:
        """Plain containers belong to their holder. Any other object is a holder itself."""
        value = reference.value
        if _is_object(value):
            self._meet(value, holder.name + path, depth + 1)
            return
        if len(self._loose) >= budgets.LOOSE_VALUES:
            self.complete = False
            return
        self._loose.append((holder, path, reference))
        if container_base(value) and id(value) not in inside and len(inside) < budgets.STATE_DEPTH:
            for position, (key, item) in enumerate(_items_worth_taking(value)):
                label = repr(key)[:80] if type(key) in (str, int, bool, float) else f"<key {position}>"
                self._take(holder, f"{path}[{label}]", Reference(item, value, key), depth, inside | {id(value)})

    def _describe(self) -> None:
        by_role: dict[str, list[Found]] = collections.defaultdict(list)
        for found in self._found.values():
            by_role[found.holder.role].append(found)
        optimizers = list({id(found.value.param_groups): found for found in by_role[events.OPTIMIZER]}.values())
        self._describe_tables(self._outermost(by_role[events.MODULE]), optimizers)
        for found in optimizers:
            self._settings(found)
        for found in by_role[events.SCHEDULER]:
            self._scheduler(found)
        for found in by_role[events.SCALER]:
            for key, value in found.value.state_dict().items():
                self._put(found.holder, f".state_dict()[{key!r}]", value, "scaler")
        for found in by_role[events.GENERATOR]:
            self._put(found.holder, "", generator_state(found.value), "rng")
            self.references[found.holder.name, ""] = Reference(found.value, None, None)
        # A loop over an optimizer's groups or state leaves one of them in a variable.
        tables = {id(table) for found in optimizers for table in _tables_of(found.value)}
        for holder, path, reference in self._loose:
            if holder.name in self.holders and not tables & {id(reference.owner), id(reference.value)}:
                self._loose_value(holder, path, reference)
        self.holders = {name: holder for name, holder in self.holders.items() if holder.values}

    def _describe_tables(self, modules: list[Found], optimizers: list[Found]) -> None:
        """The part that grows with the model."""
        stepped = set(stepped_by(found.value for found in optimizers))
        for found in modules:
            self._module(found, stepped)
        for found in optimizers:
            self._optimizer(found)

    def _outermost(self, modules: list[Found]) -> list[Found]:
        """A module that is part of another is described there. The whole also answers to its names."""
        wholes = wholes_of(found.value for found in modules)
        sizes = {id(found.value): len(modules_in([found.value])) for found in modules}
        kept = []
        for found in sorted(modules, key=lambda found: -sizes[id(found.value)]):
            whole = self._found[id(wholes[id(found.value)])]
            if whole is found:
                kept.append(found)
                continue
            del self.holders[found.holder.name]
            # It is the whole but for a wrapper or two.
            if sizes[id(found.value)] >= sizes[id(whole.value)] - 2:
                whole.holder.aliases += [found.holder.name, *found.holder.aliases]
        return kept

    def _put(self, holder: Holder, path: str, value: object, kind: str) -> Value | None:
        described = self.describer.describe(value, kind)
        if described is not None and holder.values is not None:
            holder.values[path] = described
        return described

    def _put_state(self, holder: Holder, path: str, value: Any, kind: str) -> Value | None:
        if is_tensor(value):
            self._state_storages.update(distinct_storages([value]))
        elif isinstance(value, dict | list | tuple) and self.describer.describe(value, kind) is None:
            for key, item in dict.items(value) if isinstance(value, dict) else enumerate(value):
                self._put_state(holder, f"{path}[{key!r}]", item, kind)
        return self._put(holder, path, value, kind)

    def _module(self, found: Found, stepped: set[int]) -> None:
        holder, first_paths = found.holder, dict[int, str]()
        for path, module in _submodules(found.value):
            holder.ran |= id(module) in self.ran
            for key, param in module._parameters.items():
                own_path = path + _step_to(key)
                if param is not None and (value := self._put_state(holder, own_path, param, "weights")):
                    value.trainable, value.stepped = param.requires_grad, id(param) in stepped
                    value.tied_to = first_paths.get(id(param))
                    first_paths.setdefault(id(param), own_path)
                    self._tensor_names.setdefault(id(param), holder.name + own_path)
            for key, buffer in module._buffers.items():
                value = self._put_state(holder, f"{path}.{key}", buffer, "buffers")
                # It may be a cache.
                if value and key in module._non_persistent_buffers_set:
                    value.incidental = True
                    self.references[holder.name, f"{path}.{key}"] = Reference(buffer, module._buffers, key)
            for key, item in plain_attributes(module).items():
                self._loose_value(holder, f"{path}.{key}", Reference(item, module, key))

    @functools.cached_property
    def _loose_names(self) -> dict[int, str]:
        """Of each tensor's names, the one that says most: `temperature`, not `params[3]` or a loop's `p`."""
        names = [(holder.name + path, item.value) for holder, path, item in self._loose if is_tensor(item.value)]
        names.sort(key=lambda item: (len(item[0]) > 2 and item[0] != "param", not item[0].endswith("]"), -len(item[0])))
        return {id(tensor): name for name, tensor in names}

    def _settings(self, found: Found) -> None:
        for number, group in enumerate(found.value.param_groups):
            found.holder.ran |= id(group) in self.ran
            for key, value in settings_of(group).items():
                self._put_state(found.holder, f".param_groups[{number}][{key!r}]", value, "optimizer-settings")
            self._put(found.holder, f".param_groups[{number}]['params']", len(group["params"]), "structure")

    def _optimizer(self, found: Found) -> None:
        holder, optimizer = found.holder, found.value
        state = {id(param): entry for param, entry in state_items(optimizer)}
        for number, group in enumerate(optimizer.param_groups):
            for position, param in enumerate(group["params"]):
                name = self._tensor_names.get(id(param))
                if name is None:
                    # A master copy, or a tensor that is trained outside any module.
                    name = f".param_groups[{number}]['params'][{position}]"
                    if value := self._put_state(holder, name, param, "weights"):
                        value.known_as = self._loose_names.get(id(param))
                if id(param) in state:
                    self._put_state(holder, f".state[{name.removeprefix('.')}]", state[id(param)], "optimizer-state")
        # DeepSpeed's ZeRO 3 puts its partitions into the groups only for the step.
        if next(parameters_of(optimizer), None) is None:
            for position, (_, entry) in enumerate(state_items(optimizer)):
                self._put_state(holder, f".state[<key {position}>]", entry, "optimizer-state")

    def _scheduler(self, found: Found) -> None:
        driven = self._found.get(id(attributes_of(found.value).get("optimizer")))
        if driven and driven.holder.role == events.OPTIMIZER and found.holder.values is not None:
            drives = any(id(group) in self.ran for group in driven.value.param_groups)
            found.holder.values[".optimizer"] = Value(kind="structure", digest=driven.holder.name, drives=drives)

    def _loose_value(self, holder: Holder, path: str, reference: Reference) -> None:
        value = reference.value
        if is_tensor(value) and any(key in self._state_storages for key in distinct_storages([value])):
            return
        kind = _KINDS.get(holder.role, "attribute")
        owners_class: type = type(reference.owner)
        if kind == "scheduler" and path == ".last_epoch" and not reads_its_count(owners_class):
            kind = "attribute"
        described = self.describer.describe_loose(value, kind)
        if described is None and container_base(value):
            described = Value(kind=kind, digest=counted(length_of(value), "item"), numbering=numbering_of(value))
        if described is not None and holder.values is not None:
            described.incidental = True
            holder.values[path] = described
            self.references[holder.name, path] = reference


def plain_attributes(module: torch.nn.Module) -> dict[str, object]:
    return {key: item for key, item in attributes_of(module).items() if key not in _MODULE_TABLES and is_plain(item)}


def _tables_of(optimizer: torch.optim.Optimizer) -> list[object]:
    return [*optimizer.param_groups, *state_entries(optimizer)]


def _is_object(value: object) -> bool:
    """Whether it is a holder of its own, and not a value or a plain container."""
    cls = type(value)
    if cls.__module__ == "builtins":
        return cls in (types.FunctionType, types.MethodType) or (type(value) is type and is_users_class(value))
    is_value = (
        is_tensor(value) or cls is torch.dtype or hasattr(cls, "__array_interface__") or hasattr(cls, "_member_map_")
    )
    return not is_value and not container_base(value)


def _members(value: Any) -> list[Reference]:
    cls: type = type(value)
    if cls is types.FunctionType:
        return [Reference(item, cell, name) for name, cell, item in closure_of(value)]
    if not _may_hold_state(cls):
        return []
    # First, so that an object goes by the name that the manual has: `trainer.optimizers[0]`.
    public = [(key, item) for key, item in public_attributes(value).items() if _is_or_lists_objects(item)]
    own = [(key, item) for key, kind, item in edges(value, most_items=1, with_scalars=True) if kind == ATTRIBUTE]
    return [
        Reference(item, value, key)
        for key, item in public + own
        if type(key) is str and (key == "__self__" or not key.startswith("__"))
    ]


def _is_or_lists_objects(value: object) -> bool:
    return _is_object(value) or (type(value) is list and bool(value) and _is_object(value[0]))


@functools.lru_cache(maxsize=4096)
def _may_hold_state(cls: type) -> bool:
    is_plumbing = f"{cls.__module__}.".startswith(_NOT_SEARCHED)
    return not is_plumbing and not any(base.__name__ in _NOT_STATE for base in cls.__mro__)


def _items_worth_taking(container: object) -> list[tuple[Any, Any]]:
    base = container_base(container)
    if base in (set, frozenset) or length_of(container) > budgets.TENSOR_CONTAINER_LENGTH:
        return []
    items = items_of(container, budgets.TENSOR_CONTAINER_LENGTH)
    if len(items) > budgets.STATE_CONTAINER_LENGTH and not all(is_tensor(item) and item.dim() for _, item in items[:2]):
        return []
    # A list of numbers is described whole.
    if base is not dict and all(type(item) in (bool, int, float, str) for _, item in items):
        return []
    return items


def _step_to(key: str) -> str:
    if key.isdecimal():
        return f"[{key}]"
    return f".{key}" if key.isidentifier() else f"[{key!r}]"


def _submodules(root: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    """Each once, by its shortest path."""
    found: dict[int, tuple[str, torch.nn.Module]] = {}
    for path, module in sorted(named_parts(root), key=lambda part: len(part[0])):
        found.setdefault(id(module), ("".join(map(_step_to, path)), module))
    return list(found.values())


def _frames_left_by(error: BaseException | None) -> list[types.FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)] if error else []


def _variables_at(error: BaseException | None) -> Iterator[Slot]:
    """The frames that an exception left are no longer running, but still have their variables."""
    for frame in _frames_left_by(error):
        if frame.f_locals is not frame.f_globals:
            for key, value in frame.f_locals.items():
                yield Slot(value, key, VARIABLE, None, frame.f_code.co_name)
