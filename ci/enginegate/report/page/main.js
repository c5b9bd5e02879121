// Starts the page, and draws what the view asks for.

/** By each part of the page, the choices that it was last drawn for. */
const drawnFor = new Map();

/** Draws a part only if its choices have changed, so that opening the drawer leaves the lists as they are. */
function drawIfChanged(part, names) {
  const choices = JSON.stringify(names.map((name) => view[name]));
  if (drawnFor.get(part) === choices) return;
  drawnFor.set(part, choices);
  part();
}

function drawMatches() {
  const checks = matchingChecks(), untested = matchingUntested();
  drawFilters(checks, untested);
  fill("untested", untestedList(untested));
  fill("causes", causeList(checks));
  fill("speed", speeds(checks));
  fill("checks", checkList(checks));
  fill("waivers", waiverList(checks));
  fill("timeline", timeline(checks));
  // What a filter finds comes first, right below the bar.
  const list = document.getElementById("checks"), waivers = document.getElementById("waivers");
  document.getElementById("machines").before(waivers, document.getElementById("timeline"));
  if (isFiltered() && !checks.length) document.getElementById("filters").after(list, waivers);
  else if (isFiltered()) document.getElementById("filters").after(list);
  else waivers.before(list);
}

/** Only the menus narrow the grids. They keep cases whole, where another filter could make a red cell look green. */
function drawGrids() {
  fill("grid", grids(CHECKS.filter(inMenus)));
}

function draw() {
  drawIfChanged(drawMatches, Object.keys(NO_FILTERS));
  drawIfChanged(drawGrids, ["suite", "model"]);
  drawIfChanged(drawDrawer, Object.keys(NO_DRAWER));
}

function finishHeader() {
  const tally = { ...REPORT.counts, passed: REPORT.counts.passed - REPORT.counts.partial };
  for (const look of LOOKS.filter((name) => tally[name])) {
    const part = el(`span.${look}`, { title: `${count(tally[look])} ${wordFor(look)}` });
    part.style.flexGrow = tally[look];
    document.getElementById("tally").append(part);
  }
  const about = document.getElementById("about");
  for (const time of about.querySelectorAll("time")) time.textContent = ` · ${when(Number(time.dataset.started))}`;
  const marked = (name, test) => {
    const own = CHECKS.filter(({ facts }) => test(facts));
    return own.length > 0 && `${plural(own.length, "check")} ${name}`;
  };
  const notes = dotted([
    marked("with a waiver", (facts) => facts.waiver),
    marked("retried", (facts) => facts.retries?.length),
    marked("reused from an earlier run", (facts) => facts.reused),
  ]);
  if (notes) about.append(el("li", notes));
  if (document.querySelector("header.inconclusive")) {
    document.getElementById("sentence").after(el("p", "This run shows neither that the engine is right nor that it is wrong."));
  }
}

document.getElementById("scriptless").remove();
startTheme();
finishHeader();
assignRows();
startFilters();
startDrawer();
startHistory();
fill("machines", machines(REPORT.runs));
fill("terms", el("div.card", termList(TERMS)));
draw();
