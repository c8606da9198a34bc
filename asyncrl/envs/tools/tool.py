"""A typed Python function as a tool: described to the model, and run on what the model asks."""

import inspect
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from asyncrl.config.validation import parameters
from asyncrl.images.messages import is_image_part
from asyncrl.images.reading import is_image
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.tasks import call_user_function
from asyncrl.types import Message

_MODELS_FAULTS = (ValueError, LookupError, ArithmeticError)  # any other exception is the tool's own


class Misuse(Exception):
    """The model's call was wrong, and it is told why."""


class Tool:
    """The model gives the ordinary parameters. Those after `*` are taken from `supplied`."""

    def __init__(self, function: Callable[..., Any], supplied: Mapping[str, Any]) -> None:
        self._function = function
        self._arguments, self.schema, own = _declared(
            getattr(function, "__func__", function), inspect.ismethod(function)
        )
        self._supplied = {name: supplied[name] for name in own & supplied.keys()}
        self.name: str = self.schema["function"]["name"]

    async def __call__(self, arguments: Mapping[str, Any]) -> str | list[Any]:
        """Text, or the parts of a result that holds images."""
        checked = self._checked(arguments)
        try:
            result = await call_user_function(self._function, **checked, **self._supplied)
        except (json.JSONDecodeError, UnicodeError):  # as when a service answers with an error page
            raise
        except _MODELS_FAULTS as error:
            raise Misuse(f"not found: {error}" if isinstance(error, KeyError) else str(error) or repr(error)) from None
        if isinstance(result, str):
            return result
        parts = list(result) if isinstance(result, list | tuple) else [result]
        if any(_shows_image(part) for part in parts):
            return list(map(_as_part, parts))
        return json.dumps(to_jsonable_python(result, fallback=self._as_text), ensure_ascii=False)

    def _as_text(self, value: Any) -> str:
        if is_image(value):
            raise UserError(f"{self.name}() returns an image within other data. Return a list of images and text.")
        return str(value)

    def _checked(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        try:
            try:
                checked = self._arguments.model_validate(arguments)
            except ValidationError as error:  # some families write every argument as text
                refused = {str(fault["loc"][0]) for fault in error.errors() if fault["loc"]} & arguments.keys()
                checked = self._arguments.model_validate({**arguments, **{k: _read(arguments[k]) for k in refused}})
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()[:5])
            raise Misuse(f"wrong arguments. {'; '.join(faults)}.") from None
        return {name.removeprefix("a_"): getattr(checked, name) for name in type(checked).model_fields}


def own_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return {name: each for name, each in parameters(function).items() if each.kind is each.KEYWORD_ONLY}


def _shows_image(part: Any) -> bool:
    """Bytes that are no text are taken for one. A record whose type is "image" may be only data."""
    if isinstance(part, bytes):
        return not part.isascii()
    return is_image(part) or (is_image_part(part) and bool(part.keys() & {"image", "image_url"}))


def _as_part(part: Any) -> Any:
    if isinstance(part, bytes):
        return {"type": "image", "image": part}
    return part if is_image(part) or (isinstance(part, dict) and "type" in part) else str(part)


def _read(value: Any) -> Any:
    with suppress(ValueError, TypeError, RecursionError):
        return json.loads(value)
    return value


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


@lru_cache(maxsize=1024)
def _declared(function: Callable[..., Any], is_method: bool) -> tuple[type[BaseModel], Message, set[str]]:
    from transformers.utils.chat_template_utils import parse_google_format_docstring

    name = getattr(function, "__name__", "")
    if not inspect.isroutine(function) or not re.fullmatch(r"\w+", name):
        raise UserError(f"a tool is {function!r:.80}. Write it with def, so that it has a name.")
    description, notes, _ = parse_google_format_docstring(inspect.getdoc(function) or "")
    own, fields = set(own_parameters(function)), dict[str, Any]()
    for key, each in list(parameters(function).items())[is_method:]:
        if key in own:
            continue
        if key == "self":
            raise UserError(f"the tool {name}() is a method. In the constructor, set self.tools = [self.{name}].")
        if each.annotation is each.empty or isinstance(each.annotation, str) or each.kind is each.POSITIONAL_ONLY:
            raise UserError(f'the tool {name}() does not say what "{key}" is. Give it a type, such as "{key}: str".')
        # The prefix frees names such as "schema" and "json", which are pydantic's own.
        note: dict[str, Any] = {"description": notes[key]} if key in (notes or {}) else {}
        given = (
            each.default
            if isinstance(each.default, FieldInfo)
            else Field(... if each.default is each.empty else each.default)
        )
        fields[f"a_{key}"] = Annotated[each.annotation, Field(alias=key, **note)], given
    try:
        model = create_model(
            name, __config__=ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True), **fields
        )
        schema = model.model_json_schema(schema_generator=_Untitled)
    except PydanticUserError:
        raise UserError(f"the tool {name}() takes a type that JSON cannot hold. Move that parameter after *.") from None
    shown = {"type": "object"} | {key: schema[key] for key in ("properties", "required", "$defs") if key in schema}
    described = {"name": name, "description": description or "", "parameters": shown}
    return model, {"type": "function", "function": described}, own
