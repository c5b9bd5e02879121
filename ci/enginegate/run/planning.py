"""From a command's options to its backend, its machine and its plan."""

from dataclasses import replace

from enginegate.artifacts.references import check_references
from enginegate.backends import BackendSpec, choose_backend, choose_line
from enginegate.errors import InputError, unknown
from enginegate.harness.speed.baselines import Baselines
from enginegate.plan.case import Case
from enginegate.plan.listing import is_native, suite_names
from enginegate.plan.machine import Machine, described_machine
from enginegate.plan.planner import Plan
from enginegate.plan.shards import Durations
from enginegate.run.named_files import check_data, check_models
from enginegate.run.native.planner import NativePlan, NativeSelection, plan_native
from enginegate.run.options import PlanOptions, RunOptions
from enginegate.run.select.runners import CiFile, Runner
from enginegate.run.select.selection import Selection


def declared_backend(options: PlanOptions) -> BackendSpec:
    """The backend to plan for. What --runner and --line declare comes before what is installed."""
    if runner := _runner(options):
        return runner.backend_spec()
    if options.line:
        return choose_line(options.backend, options.line)
    return choose_backend(options.backend)


def declared_machine(options: PlanOptions) -> Machine | None:
    """The machine that --runner or --machine describes."""
    if runner := _runner(options):
        return runner.described()
    return described_machine(options.machine) if options.machine else None


def make_plan(options: PlanOptions, backend: BackendSpec, machine: Machine) -> Plan:
    """The cases of the suites. `machine` runs them, and chooses them too unless another is declared."""
    selection = Selection(
        suites=options.suites_folder,
        names=options.names,
        tier=options.tier,
        backend=backend,
        machine=declared_machine(options) or machine,
        runner=options.runner,
        any_sm=options.any_sm,
    )
    plan = selection.whole()
    check_references(plan.cases, options.suites_folder, weights=not _is_recording(options))
    if options.shard:
        plan = selection.shard(plan, *options.shard)
    if options.changed_since is not None:
        out = options.out if isinstance(options, RunOptions) else None
        plan = selection.changed(plan, options.changed_since, out)
    notes = [*plan.notes, *_check_files(plan, options, backend, machine)]
    return replace(plan, notes=notes, passed_over=[*_native_passed_over(options), *plan.passed_over])


def _check_files(plan: Plan, options: PlanOptions, backend: BackendSpec, machine: Machine) -> list[str]:
    """Read what the cases name. -k chooses among them later, and a shard may be planned here for another machine."""
    for settings_file in (CiFile, Durations, Baselines):
        settings_file.read(options.suites_folder)
    runs_all = isinstance(options, RunOptions) and options.command == "run" and not (options.keyword or options.shard)

    def must_run(case: Case) -> bool:
        return runs_all and not backend.place(case, machine).skip

    return [*check_models(plan.cases, options.suites_folder, must_run, _is_recording(options)), *check_data(plan.cases)]


def _is_recording(options: PlanOptions) -> bool:
    return isinstance(options, RunOptions) and options.record is not None


def native_plans(options: PlanOptions, line: str | None = None) -> list[NativePlan]:
    """The native suites that are named, or with --source and no name, all. Given a `line`, they need no checkout."""
    folder = options.suites_folder
    known = suite_names(folder)
    asked = options.names
    if options.source and not asked:
        asked = known
    names = [name for name in dict.fromkeys(asked) if name in known and is_native(folder / name)]
    if names and not options.source and not line:
        raise InputError(f"the {names[0]} suite builds a source checkout of TensorRT-LLM. Name it with --source DIR.")
    if not names and (options.source or options.variables or options.build_only):
        raise InputError(
            "--source, --set and --build-only are for a native suite, as in `enginegate run native --source DIR`."
        )
    selection = NativeSelection(
        source=options.source,
        line=line or "",
        tier=options.tier,
        keyword=options.keyword,
        shard=options.shard,
        build_only=options.build_only,
        variables=options.variables,
    )
    return [plan_native(folder / name, selection) for name in names]


def _native_passed_over(options: PlanOptions) -> list[str]:
    """A command that names no suite says which it did not take, so that green is not read as covering them."""
    if options.names or options.source:
        return []
    folder = options.suites_folder
    native = [name for name in suite_names(folder) if is_native(folder / name)]
    return [f"the {name} suite is not included: it needs --source DIR" for name in native]


def _runner(options: PlanOptions) -> Runner | None:
    name = options.runner
    if name is None:
        return None
    runners = CiFile.read(options.suites_folder).runners
    if name not in runners:
        raise InputError(f"--runner: {unknown('runner', name, runners)} See ci.yaml in the suites folder.")
    if options.machine or options.line or options.any_sm:
        raise InputError("--runner declares the machine. Leave out --machine, --line and --any-sm.")
    if options.backend not in (None, runners[name].backend):
        raise InputError(f"the runner {name} has the {runners[name].backend} backend, not {options.backend}.")
    return runners[name]
