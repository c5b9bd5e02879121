// One grid for each suite. Models go across, because there are fewer of them and their names are shorter.
const GRID_CELLS = 500;

function grids(checks) {
  const suites = [...groupBy(checks, (check) => check.suite)].map(([name, own]) => ({ name, own, worst: worstOf(own) }));
  suites.sort((a, b) => isRed(b.worst) - isRed(a.worst));
  const holder = el("div.flow");
  const more = paged(holder, suites, 24, ({ name, own, worst }) => {
    const placed = own.filter((check) => check.facts.model);
    const title = el("button.link.tile", { onclick: () => openDrawer(name, own) }, mark(worst), el("b", name), el("span.quiet", tallyOf(own)));
    return el("div.card", title, placed.length > 0 && grid(placed));
  });
  const absent = REPORT.counts.tests - checks.length;
  const note = absent > 0 && el("p.quiet", `The grids and their counts leave out ${plural(absent, "check")}, to keep the page small.`);
  return suites.length > 0 && [note, holder, more];
}

function grid(checks) {
  const models = [...new Set(checks.map((check) => check.facts.model))].sort(natural);
  // Merged runs may have tried one configuration in several places, and each of those deserves its own row.
  const place = ({ facts }) => facts.device ? `${facts.backend} on ${facts.device}` : null;
  const placeOfRun = new Map(checks.filter(place).map((check) => [check.facts.run, place(check)]));
  const several = new Set(placeOfRun.values()).size > 1;
  const label = (check) => [check.facts.configuration ?? "default", several && placeOfRun.get(check.facts.run)].filter(Boolean).join(" · ");
  const rows = [...groupBy(checks, label)].map(([name, own]) => ({ name, own, red: isRed(worstOf(own)) }));
  rows.sort((a, b) => b.red - a.red || natural(a.name, b.name));
  const body = el("tbody");
  const more = paged(body, rows, Math.ceil(GRID_CELLS / models.length), ({ name, own }) => {
    const cells = groupBy(own, (check) => check.facts.model);
    return el("tr", el("th", { scope: "row", title: name }, name),
      models.map((model) => el("td", cells.has(model) && cell(`${model}, ${name}`, cells.get(model)))));
  });
  const head = el("thead", el("tr", el("th"), models.map((model) => el("th", { scope: "col" }, el("span", model)))));
  return [el("div.scroll", el(models.length > 10 ? "table.grid.wide" : "table.grid", head, body)), more];
}

function cell(name, checks) {
  const worst = worstOf(checks), share = checks.filter((check) => check.outcome === worst).length;
  const text = checks.length === 1 ? "" : share === checks.length ? ` ${share}` : ` ${share}/${checks.length}`;
  const label = `${name}: ${tallyOf(checks)}`;
  const waived = checks.some((check) => check.facts.waiver) ? " w" : "";
  return el(`button.cell.${worst}`, { title: label + (waived && "; has a waiver"), "aria-label": label, onclick: () => openDrawer(name, checks) },
    GLYPHS[worst] + text + waived);
}
