"""Holds every call to the recorded interface."""

import argparse
import functools
import inspect
from pathlib import Path

import yaml

HERE = Path(__file__).parent
LINE = "1.2" if (HERE / "_tensorrt_engine.py").exists() else "1.3"
INTERFACE = yaml.load((HERE / "interface.yaml").read_text(), yaml.CSafeLoader)[LINE]


def names(target, kind):
    return INTERFACE["calls"][target].get(kind, "").split()


def check(target, given):
    if unknown := set(given) - {*names(target, "required"), *names(target, "optional")}:
        raise ValueError(f"{target} got invalid argument: {sorted(unknown)}")
    if missing := set(names(target, "required")) - set(given):
        raise TypeError(f"{target} is missing {len(missing)} required arguments: {sorted(missing)}")
    for name, choices in INTERFACE["calls"][target].get("choices", {}).items():
        if given.get(name) is not None and given[name] not in choices:
            raise ValueError(f"{name} must be one of {choices}")


def flag_parser(program, known):
    flags = argparse.ArgumentParser(program, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for flag, kind in known.items():
        words = kind.removesuffix(" ...").split()
        how = {"nargs": "+"} if kind.endswith("...") else {}
        if words == ["switch"]:
            flags.add_argument(flag, action="store_true")
        else:
            flags.add_argument(
                flag, **how, **{"choices": words} if len(words) > 1 else {"type": {"int": int}.get(words[0])}
            )
    return flags


def signature(target):
    every = names(target, "required") + names(target, "optional")
    return inspect.Signature([inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in every])


def recorded(target):
    """Decorates a function that takes keywords."""

    def decorate(function):
        @functools.wraps(function)
        def checked(*owner, **given):
            check(target, given)
            return function(*owner, **given)

        checked.__signature__ = signature(target)
        return checked

    return decorate


def record(target, **defaults):
    """A class of plain fields, which are None unless given."""

    class Record:
        __signature__ = signature(target)

        def __init__(self, **given):
            check(target, given)
            self.__dict__ = dict.fromkeys(names(target, "optional")) | defaults | given

    return Record
