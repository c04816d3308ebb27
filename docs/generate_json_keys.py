"""Writes the table of keys in reference/json.md from the result types: python docs/generate_json_keys.py"""

import dataclasses
import types
import typing
from pathlib import Path

from checkpoint_doctor.base import results

PAGE = Path(__file__).parent / "reference" / "json.md"
MARK = "<!-- docs/generate_json_keys.py writes everything below this line. -->\n"


def nested_types(hint):
    if dataclasses.is_dataclass(hint):
        return [hint]
    return [found for argument in typing.get_args(hint) for found in nested_types(argument)]


def keys_of(cls):
    hints = typing.get_type_hints(cls)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def spelled(key, hint):
    choices = typing.get_args(hint) if isinstance(hint, types.UnionType) else [hint]
    is_list = any(typing.get_origin(choice) is list for choice in choices)
    return f"`{key}{'[]' * is_list}`" + "".join(f" ({cls.__name__})" for cls in nested_types(hint))


def table(heading, rows):
    lines = [f"| {name} | {', '.join(spelled(*item) for item in keys.items())} |\n" for name, keys in rows]
    return f"\n| {heading} | keys |\n|---|---|\n{''.join(lines)}"


def page():
    common = keys_of(results.Result)
    documents = [("every one", {"schema": int, "command": str, **common})]
    for cls in vars(results).values():
        if isinstance(cls, type) and hasattr(cls, "command"):
            own = {key: hint for key, hint in keys_of(cls).items() if key not in common}
            documents.append((f"`{cls.command}` ({cls.__name__})", own))

    objects = {}
    pending = [keys for _, keys in documents]
    while pending:
        for cls in (cls for hint in pending.pop().values() for cls in nested_types(hint)):
            if cls.__name__ not in objects:
                objects[cls.__name__] = keys_of(cls)
                pending.append(objects[cls.__name__])

    prose = PAGE.read_text().partition(MARK)[0]
    return prose + MARK + table("document", documents) + table("object", sorted(objects.items()))


if __name__ == "__main__":
    PAGE.write_text(page())
