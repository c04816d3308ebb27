"""Named sets of random generators, whose states are cheap enough to take at every step. NumPy is not imported."""

import base64
import collections
import ctypes
import functools
import importlib
import itertools
import json
import random
import struct
import sys
import types
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

# Plain values that `==` compares: bytes for torch, a tuple for Python, and a dict for NumPy.
State = Any
States = dict[str, State]
# A generator, by each of the names under which it was found. The first names its state.
Generators = dict[tuple[str, ...], Any]

_MOST_OBJECTS, _MOST_DEPTH, _MOST_ITEMS, _MOST_GENERATORS, _MOST_NAMES = 5000, 6, 100, 32, 4
_MOST_STATE_BYTES, _MOST_GPU_STATE_BYTES = 2**16, 1024
# A Mersenne Twister's state is these words, and its position among them.
_TWISTER_WORDS = 624
_TWISTER_BYTES = 4 * (_TWISTER_WORDS + 1)
BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_ARRAY = "array of"
_OPAQUE = (type, types.ModuleType, types.FunctionType, torch.Tensor, torch.optim.Optimizer, str, bytes, int, float)


def capture(generators: Generators, with_cuda: bool = False) -> States:
    """Of these, and of the global ones."""
    states = {"python": random.getstate(), "torch": _state_of(torch.default_generator)}
    if numpy_random := sys.modules.get("numpy.random"):
        states["numpy"] = _numpys_state(numpy_random)
    on_gpus = with_cuda and torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing()
    for number, generator in enumerate(torch.cuda.default_generators if on_gpus else ()):
        states[f"cuda:{number}"] = _state_of(generator)
    for names, generator in generators.items():
        states[names[0]] = _state_of(generator)
    return states


def _numpys_state(numpy_random: Any) -> State:
    """NumPy takes longer to give it than all the others together, and most steps leave it as it was."""
    generator = numpy_random.mtrand._rand
    if type(twister := generator._bit_generator) is not numpy_random.MT19937:
        return _state_of(generator)
    # A normal deviate that is kept for the next call lies in the generator itself, after the object's header.
    header = object.__basicsize__
    own = ctypes.string_at(id(generator) + header, type(generator).__basicsize__ - header)
    return _cached_state(generator, own + ctypes.string_at(twister.ctypes.state_address, _TWISTER_BYTES))


@functools.lru_cache(maxsize=1)
def _cached_state(generator: Any, memory: bytes) -> State:
    return _state_of(generator)


def restore(states: States, generators: Generators) -> None:
    """A state for which there is no generator, or one of another kind, is passed over."""
    known = {name: generator for names, generator in generators.items() for name in names}
    for name, state in states.items():
        generator = known[name] if name in known else global_generator(name)
        if generator is not None and _kind(state) == _kind(_state_of(generator)):
            set_state(generator, _as_given(state))


def is_global(name: str) -> bool:
    return name in ("python", "numpy", "torch") or name.startswith("cuda:")


def is_just_seeded(state: State) -> bool:
    """Whether nothing has been drawn since a seed was set. It can be told only of the Mersenne Twisters."""
    if isinstance(state, bytes):
        seeded = torch.Generator().manual_seed(int.from_bytes(state[:8], sys.byteorder))
        return bool(state == _state_of(seeded))
    return bool((state[1][-1] if isinstance(state, tuple) else state["state"].get("pos")) == _TWISTER_WORDS)


def global_generator(name: str) -> Any:
    if name == "numpy":
        return importlib.import_module("numpy.random").mtrand._rand
    gpus = {f"cuda:{number}": generator for number, generator in enumerate(torch.cuda.default_generators)}
    return {"python": vars(random)["_inst"], "torch": torch.default_generator, **gpus}.get(name)


def _kind(state: State) -> object:
    return state["bit_generator"] if isinstance(state, dict) else (type(state), len(state))


def generator_classes() -> tuple[type, ...]:
    numpy_random = sys.modules.get("numpy.random")
    of_numpy = (numpy_random.Generator, numpy_random.RandomState) if numpy_random else ()
    return (torch.Generator, random.Random, *of_numpy)


def get_state(generator: Any) -> Any:
    """As its own library gives it."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.bit_generator.state if hasattr(generator, "bit_generator") else generator.get_state(legacy=False)


def set_state(generator: Any, state: Any) -> Any:
    """Returns the generator."""
    if isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)
    return generator


def _state_of(generator: Any) -> State:
    state = get_state(generator)
    if isinstance(state, torch.Tensor):
        return ctypes.string_at(state.data_ptr(), state.numel())
    return _without_arrays(state)


def _as_given(state: State) -> Any:
    """As `get_state` gave it."""
    return torch.frombuffer(bytearray(state), dtype=torch.uint8) if isinstance(state, bytes) else _with_arrays(state)


def _without_arrays(state: Any) -> State:
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return {_ARRAY: state.itemsize, "bytes": state.tobytes()} if getattr(state, "ndim", 0) else state


def _with_arrays(state: State) -> Any:
    if not isinstance(state, dict):
        return state
    if _ARRAY in state:
        return sys.modules["numpy"].frombuffer(state["bytes"], f"u{int(state[_ARRAY])}")
    return {key: _with_arrays(value) for key, value in state.items()}


def find(roots: Iterable[tuple[str, object]]) -> Generators:
    """The generator objects that are near these, by their paths. It runs none of the objects' code."""
    kinds, has_numpy = generator_classes(), "numpy.random" in sys.modules
    globals_ = [torch.default_generator, *torch.cuda.default_generators, global_generator("python")]
    left_out = {id(item) for item in (*globals_, *([global_generator("numpy")] if has_numpy else ()))}
    found: dict[int, tuple[Any, list[str]]] = {}
    queue = collections.deque((name, value, 0) for name, value in roots)
    seen: set[int] = set()
    while queue and len(found) < _MOST_GENERATORS:
        name, value, depth = queue.popleft()
        cls = type(value)
        if issubclass(cls, kinds):
            if id(value) not in left_out and not issubclass(cls, random.SystemRandom):
                found.setdefault(id(value), (value, []))[1].append(name)
        elif id(value) not in seen and len(seen) < _MOST_OBJECTS and depth < _MOST_DEPTH:
            seen.add(id(value))
            inside = ((key, item) for key, item in _inside(value) if item is not None)
            queue.extend((f"{name}.{key}", item, depth + 1) for key, item in inside if not _is_opaque(item))
    return {tuple(names[:_MOST_NAMES]): generator for generator, names in found.values()}


def _is_opaque(value: object) -> bool:
    return issubclass(type(value), _OPAQUE)


def _inside(value: Any) -> Iterator[tuple[object, object]]:
    cls = type(value)
    if issubclass(cls, dict):
        yield from ((key, item) for key, item in _first(dict.items(value)) if type(key) in (str, int))
    elif cls in (list, tuple):
        yield from enumerate(_first(value))
    elif not _is_opaque(value) and not issubclass(cls, torch.utils.data.dataloader._BaseDataLoaderIter):
        for key, item in list(attributes_of(value).items()):
            # A module's tables of hooks and tensors would use up the search.
            if not (issubclass(type(item), dict) and (not dict.__len__(item) or key in ("_parameters", "_buffers"))):
                yield key, item


def _first(items: Iterable[Any]) -> list[Any]:
    return list(itertools.islice(items, _MOST_ITEMS))


def attributes_of(value: object) -> Mapping[str, Any]:
    try:
        table = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return table if type(table) is dict else {}


class StateTable:
    """States as text, for a file. Each is stored once, and referred to by its number."""

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self.texts = list(texts)
        self._states = [_from_text(text) for text in self.texts]

    def pack(self, states: States | None) -> dict[str, int] | None:
        return None if states is None else {name: self._number_of(state) for name, state in states.items()}

    def unpack(self, numbers: Mapping[str, int] | None) -> States:
        return {str(name): self._states[number] for name, number in (numbers or {}).items()}

    def _number_of(self, state: State) -> int:
        if state not in self._states:
            self._states.append(state)
            self.texts.append(_to_text(state))
        return self._states.index(state)


def _to_text(state: State) -> str:
    if isinstance(state, tuple):
        state = [state[0], struct.pack(f"<{len(state[1])}I", *state[1]), state[2]]
    return json.dumps(state, default=lambda raw: {"zlib": base64.b64encode(zlib.compress(raw, 1)).decode()})


def _from_text(text: str) -> State:
    """Raises ValueError, TypeError, LookupError or RuntimeError for anything that is not a state."""
    state = json.loads(text, object_hook=_with_bytes)
    if isinstance(state, list):
        state = (state[0], tuple(word for (word,) in struct.iter_unpack("<I", state[1])), state[2])
        random.Random().setstate(state)
    elif isinstance(state, bytes):
        if len(state) > _MOST_GPU_STATE_BYTES:
            set_state(torch.Generator(), _as_given(state))
    elif (kind := state["bit_generator"]) in BIT_GENERATORS:
        if not 0 <= state["state"].get("pos", 0) <= _TWISTER_WORDS:
            raise ValueError("not a generator's state")
        getattr(importlib.import_module("numpy.random"), kind)(0).state = _with_arrays(state)
    return state


def _with_bytes(table: dict[str, Any]) -> object:
    if "zlib" not in table:
        return table
    try:
        raw = zlib.decompressobj().decompress(base64.b64decode(table["zlib"]), _MOST_STATE_BYTES)
    except zlib.error as error:
        raise ValueError(str(error)) from None
    if len(raw) % 4:
        raise ValueError("not a generator's state")
    return raw
