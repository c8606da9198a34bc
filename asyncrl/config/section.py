"""What every table of settings has in common, and the kinds of value."""

import re
import shlex
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
)


def _matching(pattern: str, advice: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(advice)
        return value

    return AfterValidator(check)


def _address(value: str) -> str:
    match = re.fullmatch(r"tcp://[^\s/]+:(\d+|\*)", value)
    if not match or (match[1] != "*" and not 0 < int(match[1]) < 65536):
        raise ValueError("write it as tcp://HOST:PORT, such as tcp://127.0.0.1:5555")
    return value


def _words(value: str) -> str:
    for word in shlex.split(value):
        if (flag := word.partition("=")[0]) in ("--host", "--port", "--api-key", "--admin-api-key", "--config"):
            raise ValueError(f"the worker sets {flag} itself. Remove it, or run your own server and set rollout.url")
    return value.strip()


Text = Annotated[str, Field(min_length=1)]
Address = Annotated[str, AfterValidator(_address)]
Words = Annotated[str, AfterValidator(_words)]
Url = Annotated[str, _matching(r"https?://[^\s@/?#]+(/[^\s?#]*)?", "write it as http://HOST:PORT, with no key in it")]
EnvName = Annotated[str, _matching(r"[A-Za-z0-9_-]+", "name an environment with letters, digits, _ and -")]
Variable = Annotated[str, _matching(r"[A-Za-z_]\w*", "give a variable's name, never its value")]
Capitals = Annotated[str, _matching(r"[A-Z_][A-Z0-9_]*", "give a variable's name, in capitals, never its value")]
Code = Annotated[str, _matching(r".+:\w+", 'write it as "file.py:name" or "package.module:name"')]
HostAndPort = Annotated[str, _matching(r"([\w.-]{1,253}|\[[0-9a-fA-F:.]+\]):\d{1,5}", "write it as HOST:PORT")]
Port = Annotated[int, Field(ge=0, lt=65536)]
Device = Literal["auto", "cpu", "cuda"]
Beta = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_not_one(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and not {bool, Any} & {annotation, *get_args(annotation)}:
            raise ValueError("it does not take true or false")
        return value


class OpenSection(Section):
    """A table whose other keys are options that the function or class it names declares."""

    model_config = ConfigDict(extra="allow")

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})
