// One grid for each suite. Models go across, because there are fewer of them and their names are shorter.
const GRID_CELLS = 500;
const UPRIGHT_FROM = 11; // models, whose names then stand upright

/** Gives each check of a model its row. A configuration that was tried in several places has a row for each. */
function assignRows() {
  for (const own of groupBy(CHECKS.filter((check) => check.facts.model), (check) => check.suite).values()) {
    const placeOfRun = new Map(own.filter((check) => check.facts.device).map((check) => [check.facts.run, placeOf(check)]));
    const several = new Set(placeOfRun.values()).size > 1;
    for (const check of own) check.row = dotted([check.facts.configuration ?? "default", several && placeOfRun.get(check.facts.run)]);
  }
}

/** How the address names a cell, by its suite, model and row, or a whole suite. */
const cellName = (...names) => names.join(" / ");

function checksOfCell(name) {
  const isNamed = ({ suite, facts, row }) => name === suite || name === cellName(suite, facts.model, row);
  return [name, CHECKS.filter(isNamed)];
}

/** The checks in groups, those with a failure or an error first, so that they are in sight without scrolling. */
function redFirst(checks, key) {
  const groups = [...groupBy(checks, key)].map(([name, own]) => ({ name, own, look: worstOf(own) }));
  return groups.sort((a, b) => isRed(b.look) - isRed(a.look) || natural(a.name, b.name));
}

function grids(checks) {
  const suites = redFirst(checks, (check) => check.suite), holder = el("div.flow");
  const more = paged(holder, suites, 24, ({ name, own, look }) => {
    const placed = own.filter((check) => check.row);
    const title = drawerLink("a.link.tile", { cell: name }, mark(look), el("div", el("b", name), el("div.quiet.small", tallyOf(own))));
    return el("div.card", title, placed.length > 0 && grid(name, placed));
  });
  const absent = REPORT.counts.tests - CHECKS.length;
  const note = absent > 0 && el("p.quiet", `The grids and their counts leave out ${plural(absent, "check")}, to keep the page small.`);
  return suites.length > 0 && [note, holder, more, gridKey(holder)];
}

function gridKey(holder) {
  const looks = LOOKS.filter((look) => holder.querySelector(`.${look}`));
  const meaning = (look) => (look === "partial" ? "passed in part: something was not reached or was skipped" : look);
  return el("div.flow.key.quiet.small", looks.map((look) => el("span", mark(look), " ", meaning(look))),
    holder.querySelector(".waived") && el("span", el("b", "w"), " has a waiver"));
}

function grid(suite, checks) {
  const models = redFirst(checks, (check) => check.facts.model).map(({ name }) => name);
  const body = el("tbody");
  const more = paged(body, redFirst(checks, (check) => check.row), Math.ceil(GRID_CELLS / models.length), ({ name, own }) => {
    const cells = groupBy(own, (check) => check.facts.model);
    return el("tr", el("th", { scope: "row" }, el("span", name)),
      models.map((model) => el("td", cells.has(model) && cell(cellName(suite, model, name), cells.get(model)))));
  });
  const head = el("thead", el("tr", el("th"), models.map((model) => el("th", { scope: "col", title: model }, el("span", model)))));
  return [el("div.scroll", el(models.length >= UPRIGHT_FROM ? "table.grid.wide" : "table.grid", head, body)), more];
}

/** A red cell counts its checks of the worst outcome, and any other those that passed. */
function cell(name, checks) {
  const look = worstOf(checks), counted = look === "partial" ? "passed" : look;
  const share = checks.filter((check) => check.outcome === counted).length;
  const waived = checks.some((check) => check.facts.waiver);
  let text = GLYPHS[look];
  if (checks.length > 1) text += share === checks.length ? ` ${share}` : ` ${share}/${checks.length}`;
  if (waived) text += " w";
  const target = checks.length === 1 ? { check: checks[0].key } : { cell: name };
  const link = drawerLink(`a.cell.${look}${waived ? ".waived" : ""}`, target, text);
  link.title = link.ariaLabel = `${name}: ${tallyOf(checks)}${waived ? "; has a waiver" : ""}`;
  return link;
}
