"""Keeps passwords, tokens and signatures out of whatever a user may attach to a bug."""

import copy
import dataclasses
import functools
import os
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar

from .errors import CheckpointError

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")

HIDDEN = "***"
LEFT_OUT = f"# A secret was left out. Put it back in place of {HIDDEN}."

# One link of fsspec's chains, such as `zip://last.pt::s3://bucket/all.zip`, ends where the next begins.
NEXT_LINK = re.compile(r"::(?=[a-z][\w+.-]+://)", re.IGNORECASE)
# `user:password@` or `token@`. People paste passwords as they are, with slashes and at signs in them.
_USER_INFO = re.compile(r"://([^/@:]*:.*|[^/]*)@", re.DOTALL)
_URL_IN_TEXT = re.compile(r"[a-z][\w+.-]{1,30}://[^\s'\"]+", re.IGNORECASE)

# By its last word, so that `--max-tokens`, `--tokenizer` and `HF_TOKEN_PATH` name none.
_SECRET_NAME = re.compile(
    r"(?i:(^|[-_.])(api|access|auth|hf|secret|private)?(token|key|key[-_]id|pass|passwd|passphrase|secret))$"
    r"|(?i:password$)|[a-z](Token|Key|Secret)$"
)
_OF_A_MODEL = re.compile(r"(?i)(^|[-_.])(pad|eos|bos|unk|sep|cls|mask|per|forward|backward)[-_](token|pass)$")
_NAME = r"[A-Za-z_][\w.-]*"
# A long line may have been cut inside it.
_QUOTED = r"""(?:"[^"\n]+(?:"|$)|'[^'\n]+(?:'|$))"""
# As in `token="a"`, `token: str = "a"`, `environ["TOKEN"] = "a"`, `{"token": "a"}` and `get("TOKEN", "a")`.
_GIVES = r"""["']?\]?(?:: *\w+)? *[=:] *[rbf]?|["'], *(?:type=str, *)?(?:default *= *)?"""
# In source code only a literal is a secret, and in a shell's line any word is.
_IN_CODE = re.compile(rf"(?<![\w.-])(-*{_NAME})(?=({_GIVES})({_QUOTED}))")
_IN_SHELL = re.compile(rf"""(?<![^\s"';&|(])(--?{_NAME}(?:=| +(?!-))|[+]*{_NAME}=)({_QUOTED}|[^\s"';&|()]+)""")
_BEARER = re.compile(r"(?<=Bearer )[\w.~+/=-]{8,}")
_MAY_HOLD_ONE = re.compile(r"(?i)://|token|key|pass|secret|bearer")
_SHORTEST_KNOWN = 8

# The values that commands gave under a secret's name.
_of_commands: set[str] = set()


def is_secret_name(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None and _OF_A_MODEL.search(name) is None


def url_without_credentials(url: str) -> str:
    return "::".join(map(_link_without_credentials, NEXT_LINK.split(url)))


def _link_without_credentials(link: str) -> str:
    address, question_mark, _ = link.partition("?")
    query = f"?{HIDDEN}" if question_mark else ""
    user = _USER_INFO.search(link)
    if user is None:
        return address + query
    # Where a question mark comes before the at sign, either may be inside a secret, and nothing after is shown.
    return f"{link[: user.start()]}://{HIDDEN}@{address[user.end() :]}{query}"


def hide_secrets(text: str) -> str:
    """In a message, a path or a line of source."""
    for value in _known_values():
        text = text.replace(value, HIDDEN)
    if not _MAY_HOLD_ONE.search(text):
        return text
    text = _URL_IN_TEXT.sub(lambda found: url_without_credentials(found[0]), text)
    for found in reversed(list(_IN_CODE.finditer(text))):
        if is_secret(found[1], value := found[3].strip("\"'")):
            text = text[: found.start(3)] + text[found.start(3) :].replace(value, HIDDEN, 1)
    return _BEARER.sub(HIDDEN, text)


def is_secret(name: str, value: str) -> bool:
    """Of a value in a program, where `key="model"` and `state_key="ema"` are everywhere."""
    is_lookup = name.lower().endswith("key") and not re.search(r"(?i)api|secret|access", name) and _is_a_word(value)
    return is_secret_name(name) and not is_lookup


def hide_in_log(text: str) -> str:
    """Programs print their command lines and their environments."""
    return hide_secrets(_IN_SHELL.sub(_hide_word, text))


def _hide_word(found: re.Match[str]) -> str:
    if not is_secret_name(found[1].rstrip("= ")):
        # Its value may be a command line in quotes.
        return found[1] + _IN_SHELL.sub(_hide_word, found[2])
    # The shell fills it in, so it can be shown and pasted.
    if found[2].strip('"').startswith("$"):
        return found[0]
    return found[1] + _remembered(found[2].strip("\"'"))


def hide_in_command(words: Sequence[str]) -> list[str]:
    """Its secrets are remembered, and hidden in any later text too."""
    hidden = []
    for before, word in zip(["", *words], words, strict=False):
        name, _, value = word.partition("=")
        if re.fullmatch(f"--?{_NAME}", before) and is_secret_name(before) and not word.startswith("--"):
            hidden.append(_remembered(word))
        elif value and re.fullmatch(f"[-+]*{_NAME}", name) and is_secret_name(name) and before != "-c":
            hidden.append(f"{name}={_remembered(value)}")
        else:
            hidden.append(hide_in_log(word))
    return hidden


def command_text(words: Sequence[str]) -> str:
    return shlex.join(hide_in_command(words))


def may_hold_secrets(json_text: str) -> bool:
    """A quick test, which misses none."""
    known = _known_values()
    return bool(_MAY_HOLD_ONE.search(json_text) or (known and "\\" in json_text) or any(map(json_text.count, known)))


def without_secrets(value: Value) -> Value:
    """A copy of plain data, or of a result."""
    data: Any = value
    if isinstance(data, str):
        data = hide_secrets(data)
    elif type(data) in (list, tuple):
        data = type(data)(map(without_secrets, data))
    elif isinstance(data, dict):
        data = {without_secrets(key): _hide_entry(key, item) for key, item in data.items()}
    elif dataclasses.is_dataclass(data):
        data = copy.copy(data)
        vars(data).update({name: without_secrets(item) for name, item in vars(data).items()})
    return data  # type: ignore[no-any-return]


def _hide_entry(key: object, item: object) -> object:
    is_named = isinstance(key, str) and isinstance(item, str) and key != "key" and is_secret(key, item)
    return HIDDEN if is_named else without_secrets(item)


def hiding_secrets(command: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """For a command's function: its result and its errors have none."""

    @functools.wraps(command)
    def run(*args: Arguments.args, **options: Arguments.kwargs) -> Value:
        try:
            return without_secrets(command(*args, **options))
        except CheckpointError as error:
            error.args = without_secrets(error.args)
            raise

    return run


def _remembered(value: str) -> str:
    _of_commands.update(_worth_searching_for([value]))
    return HIDDEN


def _is_a_word(value: str) -> bool:
    return re.fullmatch(r"[a-z_./-]+\d?", value) is not None


def _worth_searching_for(values: Iterable[str]) -> set[str]:
    """To replace `1`, `state_dict` or a path wherever it stands would garble a report."""
    long = (value for value in values if len(value) >= _SHORTEST_KNOWN)
    return {value for value in long if not _is_a_word(value) and not os.path.exists(value)}


@functools.cache
def _of_environment() -> set[str]:
    return _worth_searching_for(value for name, value in os.environ.items() if is_secret_name(name))


def _known_values() -> list[str]:
    return sorted(_of_commands | _of_environment(), key=len, reverse=True)
