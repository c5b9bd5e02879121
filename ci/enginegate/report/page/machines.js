// The run records. What they all share is told once; for the rest, runs that are alike share a column.
function environment(run) {
  const gpus = [...groupBy(run.gpus, (gpu) => `${gpu.name} (${gpu.memory_gb} GB, SM ${gpu.sm})`)].map(([name, own]) => `${own.length} × ${name}`);
  return {
    GPUs: gpus.join(", ") || "none", driver: run.driver, CUDA: run.cuda, CPU: `${run.cpu}, ${plural(run.cores, "core")}`,
    system: run.system, image: run.image, ...run.ngc, commit: run.commit && run.commit + (run.modified ? ", with changes" : ""),
    enginegate: run.enginegate, Python: run.python, ...run.packages,
  };
}

const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`);
const runName = (run) => (run.suites.join(", ") || "all suites") + (run.shard ? ` ${run.shard.join("/")}` : "");

function machines(runs) {
  if (!runs.length) return null;
  const columns = [...groupBy(runs, (run) => JSON.stringify(environment(run))).values()].map((own) => ({ own, values: environment(own[0]) }));
  const names = [...new Set(columns.flatMap(({ values }) => Object.keys(values).filter((name) => values[name])))];
  const valuesOf = (name) => columns.map(({ values }) => values[name] || null);
  const isCommon = (name) => new Set(valuesOf(name)).size === 1;
  const common = names.filter(isCommon).map((name) => el("div", el("dt.quiet", name), el("dd", valuesOf(name)[0])));
  const rows = names.filter((name) => !isCommon(name)).map((name) =>
    el(new Set(valuesOf(name).filter(Boolean)).size > 1 ? "tr.differs" : "tr", el("th.narrow", name), valuesOf(name).map((value) => el("td", value ?? "–"))));
  const head = el("tr", el("th"), columns.map(({ own }) => el("th", runName(own[0]), own.length > 1 && ` and ${own.length - 1} more`)));
  const commands = el("div.stack");
  const more = paged(commands, runs, 10, (run) => {
    const length = run.ended === null ? "never finished" : duration(Math.max(0, run.ended - run.started));
    return el("div", el("p.quiet", dotted([runName(run), run.tier && `${run.tier} tier`, commitOf(run), when(run.started), length])), copyable(run.command.map(quoted).join(" ")));
  });
  return el("div.stack", el("div.card", el("dl.common", common)),
    rows.length > 0 && el("div.card.scroll", titled("Where the runs differ", el("table.list.runs", head, rows))),
    el("div.card", titled("Commands", commands, more)));
}
