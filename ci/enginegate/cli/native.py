"""Which native suites a command line asks for."""

from argparse import Namespace

from enginegate.errors import InputError
from enginegate.native import NativePlan, Selection, plan_native
from enginegate.plan.suite import is_native, suite_names, suites_folder


def native_plans(arguments: Namespace, line: str | None = None) -> list[NativePlan]:
    """Those named, or with --source and no name, all. Given a `line`, a named one is planned without a checkout."""
    folder, source = suites_folder(arguments.suites), arguments.source
    known = suite_names(folder)
    asked = dict.fromkeys(arguments.names or (known if source else ()))
    names = [name for name in asked if name in known and is_native(folder / name)]
    if names and not source and not line:
        raise InputError(f"the {names[0]} suite builds a source checkout of TensorRT-LLM. Name it with --source DIR.")
    if not names and (source or arguments.variables or arguments.build_only):
        raise InputError(
            "--source, --set and --build-only are for a native suite, as in `enginegate run native --source DIR`."
        )
    selection = Selection(
        source=source,
        line=line or "",
        tier=arguments.tier,
        keyword=getattr(arguments, "keyword", None),
        shard=arguments.shard,
        build_only=arguments.build_only,
        variables=dict(arguments.variables),
    )
    return [plan_native(folder / name, selection) for name in names]


def passed_over(arguments: Namespace) -> list[str]:
    """A command that names no suite says which it did not take, so that green is not read as covering them."""
    folder = suites_folder(arguments.suites)
    names = [] if arguments.names or arguments.source else suite_names(folder)
    return [f"the {name} suite is not included: it needs --source DIR" for name in names if is_native(folder / name)]
