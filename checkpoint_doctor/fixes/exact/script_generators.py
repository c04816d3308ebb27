"""The generator objects that a script holds, by the paths of its variables."""

import functools
import sys
from collections.abc import Iterator

from ...base.frames import frames, variables_of
from ...checkpoints.live.generator_states import Generators, States, attributes_of, capture, find, restore
from ...recording.places import is_users

_CAPTURES_OF_A_STEP = 5
_ONLY_IN_A_TABLE = (lambda table: sys.getrefcount(table[0]))({0: object()})


class ScriptGenerators:
    def __init__(self) -> None:
        self._found: Generators | None = None
        # Those that the script makes anew in each step, which therefore carry nothing over.
        self._short_lived: set[str] = set()
        self._replaced_at: dict[str, int] = {}
        self._captures = 0

    def search(self) -> Generators:
        found = find(_roots())
        self._found = {names: item for names, item in found.items() if names[0] not in self._short_lived}
        return self._found

    def capture(self) -> States:
        """With the global ones."""
        self._captures += 1
        if self._found is None or (self._found and self._were_some_replaced(self._found)):
            self.search()
        return capture(self._found or {}, with_cuda=True)

    def capture_last(self) -> States:
        """Also of those that the script has dropped, as it does when its functions return."""
        return capture(self._found or {}) | self.capture()

    def restore(self, states: States, more: Generators | None = None) -> None:
        restore(states, (self._found or {}) | (more or {}))

    def _were_some_replaced(self, found: Generators) -> bool:
        """Generators take no weak references. One that the script has dropped is held by the table alone."""
        dropped = [names[0] for names in found if sys.getrefcount(found[names]) <= _ONLY_IN_A_TABLE]
        for name in dropped:
            if self._captures - self._replaced_at.get(name, -_CAPTURES_OF_A_STEP) < _CAPTURES_OF_A_STEP:
                self._short_lived.add(name)
            self._replaced_at[name] = self._captures
        return bool(dropped)


def _roots() -> Iterator[tuple[str, object]]:
    """The outermost first, since their names are the same at the load as in the loop."""
    running = [frame for frame in frames() if is_users(frame.f_code.co_filename)][::-1]
    tables = {"": attributes_of(sys.modules.get("__main__"))}
    for name in _users_modules(len(sys.modules)):
        if (table := attributes_of(sys.modules.get(name))) is not tables[""]:
            tables[f"{name}."] = table
    for frame in running:
        if not any(frame.f_globals is table for table in tables.values()):
            tables.setdefault(f"{frame.f_globals.get('__name__')}.", frame.f_globals)
        if frame.f_code.co_name != "<module>":
            tables.setdefault(f"{frame.f_code.co_name}().", variables_of(frame))
    for prefix, table in tables.items():
        yield from ((prefix + name, value) for name, value in list(table.items()) if not name.startswith("__"))


@functools.lru_cache(maxsize=1)
def _users_modules(how_many_there_are: int) -> list[str]:
    files = {name: attributes_of(module).get("__file__") for name, module in list(sys.modules.items())}
    return sorted(name for name, file in files.items() if type(file) is str and is_users(file))
