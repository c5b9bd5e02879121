"""Describes the public interface of whichever enginegate is imported, as data that two releases can compare."""

import argparse
import enum
import importlib
import inspect

NAMES = {
    "enginegate.cli": ["main"],
    "enginegate.backends": ["Backend", "BackendSpec", "Engine", "Settings", "Shape", "Stage", "choose_backend"],
    "enginegate.helpers": ["case_name"],
    "enginegate.sessions": ["Pipeline", "RUN_ENVIRONMENT"],
    "enginegate.speed": ["Workload"],
}
WHOLE_MODULES = ("enginegate.contract", "enginegate.errors", "enginegate.gates.probes", "enginegate.runtime")


def public_names():
    """Every public name as `module:name`."""
    found = [f"{module}:{name}" for module, names in NAMES.items() for name in names]
    for name in WHOLE_MODULES:
        module = importlib.import_module(name)
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == name]
        found += [f"{name}:{key}" for key in getattr(module, "__all__", own) if not key.startswith("_")]
    return sorted(found)


def parameters(function):
    """As a caller may pass them: `name`, `name=` where it has a default, and `*name` where it must be named."""
    described = []
    for one in inspect.signature(function).parameters.values():
        if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            prefix = "*" if one.kind == one.KEYWORD_ONLY else ""
            suffix = "" if one.default is one.empty else "="
            described.append(f"{prefix}{one.name}{suffix}")
    return described


def describe(value):
    """Each way to use a value, with its parameters. "()" stands for calling the value itself."""
    if inspect.isfunction(value):
        return {"()": parameters(value)}
    if not inspect.isclass(value):
        return {}
    if issubclass(value, enum.Enum):
        return {f"{member.name}={member.value}": [] for member in value}
    uses = {}
    if hasattr(value, "model_fields"):
        uses["()"] = [f"*{name}" if field.is_required() else f"*{name}=" for name, field in value.model_fields.items()]
    elif inspect.isfunction(value.__init__):
        uses["()"] = parameters(value)
    for owner in reversed(value.__mro__):
        if owner.__module__.startswith("enginegate"):
            for name, member in vars(owner).items():
                if not name.startswith(("_", "model_")):
                    uses[name] = parameters(member) if inspect.isfunction(member) else []
    return uses


def commands(parser, path="enginegate"):
    """For each command, its flags with their defaults and choices."""
    found = {path: {}}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                found |= commands(command, f"{path} {name}")
            continue
        for flag in action.option_strings or [action.metavar]:
            found[path][flag] = [str(action.default), str(action.nargs), *(action.choices or ())]
    return found
