"""The options of a request, from its query and its form."""

from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json

import eaves
from service.jobs.folder import ARRAY_OPTIONS
from service.shapes import parse_shapes

_JSON_FIELDS = ("options", "input_shapes", *ARRAY_OPTIONS)


def gather_options(fields: Sequence[tuple[str, str]]) -> dict[str, Any]:
    """Each field is one option, or `options`: any number of them as JSON. None may name a file of the server's."""
    given: list[tuple[str, Any]] = []
    for name, text in fields:
        if not text or name in ("input_shape", "skip_rules"):
            continue
        value = _json_object(name, text) if name in _JSON_FIELDS else text
        given += value.items() if isinstance(value, dict) and name == "options" else [(name, value)]
    if shapes := [text for name, text in fields if name == "input_shape" and text]:
        given.append(("input_shapes", parse_shapes(shapes)))
    if rules := [rule.strip() for name, text in fields if name == "skip_rules" and text for rule in text.split(",")]:
        given.append(("skip_rules", rules))

    options: dict[str, Any] = {}
    for name, value in given:
        if options.setdefault(name, value) is not value and options[name] != value:
            raise eaves.InvalidOptionError(f"option {name} is given twice, with different values")
    profile = eaves.Options.model_validate(options).profile
    builtin = [target.profile for target in eaves.targets() if target.profile]
    if profile is not None and profile not in builtin:
        raise eaves.InvalidOptionError(f"over HTTP, a profile is one of the built-in {builtin}, not {str(profile)!r}")
    return options


def _json_object(name: str, text: str) -> dict[str, Any]:
    try:
        value = from_json(text)
    except ValueError as error:
        remedy = " To send an .npz file, make it a file of a multipart form." if name in ARRAY_OPTIONS else ""
        raise eaves.InvalidOptionError(f"the field {name} is not JSON: {error}.{remedy}") from None
    if not isinstance(value, dict):
        raise eaves.InvalidOptionError(f"the field {name} must be a JSON object, not {text!r:.80}")
    return value
