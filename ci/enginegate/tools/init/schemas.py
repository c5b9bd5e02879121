"""JSON Schemas of the YAML files, for editors, made from the records that read those files."""

import ast
import inspect
import itertools
import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from enginegate.plan.records import Record
from enginegate.plan.schema import FORMAT_VERSION, Catalogue, SuiteFile
from enginegate.plan.settings import Settings
from enginegate.plan.suite import AUTO
from enginegate.run.native.schema import NativeFile
from enginegate.run.select.runners import CiFile

Schema = dict[str, Any]
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_RECORDS: dict[str, type[Record]] = {"models": Catalogue, "suite": SuiteFile, "native": NativeFile, "ci": CiFile}


def schema_files() -> dict[str, str]:
    """The text of each, under its file name."""
    return {f"{name}.schema.json": json.dumps(_schema(name), indent=1) + "\n" for name in _RECORDS}


def _schema(name: str) -> Schema:
    schema = _RECORDS[name].model_json_schema(schema_generator=_AsWritten)
    fields = schema["properties"]
    fields["version"] = {"const": FORMAT_VERSION}
    if name in ("suite", "native"):
        fields["kind"] = {"const": "native" if name == "native" else "models"}
    if name == "suite":
        _name_the_axes(schema)
    return {"$schema": _AsWritten.schema_dialect, **schema, "title": f"enginegate: {name}"}


def _name_the_axes(schema: Schema) -> None:
    """The records take any mapping in these places, and the planner checks it against Settings."""
    settings = Settings.model_json_schema(schema_generator=_AsWritten)["properties"]
    axes = {"model": {"type": "string"}, **settings, "tp": {"anyOf": [settings["tp"], {"const": AUTO}]}}
    definitions = schema["$defs"]
    definitions |= {f"axis.{name}": axis for name, axis in axes.items()}
    one = {name: {"$ref": f"#/$defs/axis.{name}"} for name in axes}

    def mapping(fields: Schema) -> Schema:
        return {"type": "object", "properties": fields, "additionalProperties": False}

    definitions["Match"] = mapping({name: _one_or_several(axis) for name, axis in one.items()})
    matrix, rule = (definitions[name]["properties"] for name in ("Matrix", "Rule"))
    matrix["axes"] = matrix["exclude"]["items"] = rule["when"] = {"$ref": "#/$defs/Match"}
    rule["set"] = mapping(one)
    schema["properties"]["smoke"]["items"] = mapping(one | {"backends": matrix["backends"]}) | {"required": ["model"]}


def _one_or_several(item: Schema) -> Schema:
    return {"anyOf": [item, {"type": "array", "items": item}]}


class _AsWritten(GenerateJsonSchema):
    """Describes what users may write, which is more than the records hold once they have read it."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def generate_inner(self, schema: Any) -> Schema:
        # pydantic leaves a bound under its own name when a validator comes before it.
        return {_BOUNDS.get(key, key): value for key, value in super().generate_inner(schema).items()}

    def str_schema(self, schema: Any) -> Schema:
        return super().str_schema(schema) | {"type": ["string", "number"]}

    def function_before_schema(self, schema: Any) -> Schema:
        inner, function = super().function_before_schema(schema), schema["function"]["function"]
        if function.__name__ == "_listed" and inner.get("items"):
            return _one_or_several(inner["items"])
        if aliases := list(inspect.getclosurevars(function).nonlocals.get("aliases", ())):
            return {"anyOf": [inner, {"enum": aliases + [json.loads(a) for a in aliases if a in ("true", "false")]}]}
        return inner

    def model_schema(self, schema: Any) -> Schema:
        """Editors show the string that follows a field. pydantic could read those, but at every start."""
        made = super().model_schema(schema)
        (record,) = ast.parse(inspect.getsource(schema["cls"])).body
        assert isinstance(record, ast.ClassDef)
        for field, after in itertools.pairwise(record.body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                made["properties"][ast.unparse(field.target)]["description"] = ast.literal_eval(after.value)
        return made
