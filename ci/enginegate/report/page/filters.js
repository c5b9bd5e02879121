// The bar of filters, what they let through, and how a match is shown.
const EXCERPT = { before: 40, length: 160 };
const TOGGLES = { failed: "failed", errored: "errored", passed: "passed", partial: "of them in part", skipped: "skipped" };

const searchWords = () => view.q.toLowerCase().split(/\s+/).filter(Boolean);
const chosenLooks = () => view.outcome.split(",").filter(Boolean);
const isFiltered = () => Object.keys(NO_FILTERS).some((name) => view[name].trim());
const lacking = (words, text) => words.filter((word) => !text.includes(word));
const untestedLine = ({ kind, what }) => `${kind}: ${what}`;

/** What a row of the list shows of a check without being asked. */
const labelOf = (check) => (check.label ??= dotted([check.name, check.suite, placeOf(check)]).toLowerCase());

/** Every other text of a check that a search reads. */
function textsOf(check) {
  const { facts } = check, cause = REPORT.causes[check.cause];
  const findings = (facts.findings ?? []).flatMap(({ gate, summary, details = [] }) => [...details, summary].map((text) => `${gate}: ${text}`));
  return [
    check.message, ...check.untested.map((one) => `not tested, ${untestedLine(one)}`), ...findings,
    ...(facts.suspects ?? []).map(({ sentence }) => `suspect: ${sentence}`), ...(facts.differences ?? []).map((text) => `differs: ${text}`),
    ...(facts.emulated ?? []).map((what) => `emulated: ${what}`), facts.waiver && `waived: ${facts.waiver}`,
    ...(facts.retries ?? []).map((error) => `retried: ${error}`), cause?.headline, check.output,
    facts.model, facts.configuration, sourceOf(check), commitOf(RUNS.get(facts.run)), check.key, wordFor(check.look),
  ].filter(Boolean);
}

function inMenus(check) {
  if (view.suite && check.suite !== view.suite) return false;
  return !view.model || check.facts.model === view.model;
}

/** A test for every filter but the search. */
function chosenTest() {
  const looks = chosenLooks();
  return (check) => inMenus(check) && (!looks.length || looks.includes(check.outcome) || looks.includes(check.look));
}

function matchingChecks() {
  const words = searchWords(), chosen = CHECKS.filter(chosenTest());
  if (!words.length) return chosen;
  return chosen.filter((check) => {
    check.text ??= [labelOf(check), ...textsOf(check)].join("\n").toLowerCase();
    return words.every((word) => check.text.includes(word));
  });
}

/** The things not tested that match by their own words or by their checks' names, each with only those checks. */
function matchingUntested() {
  const words = searchWords(), isChosen = chosenTest();
  return UNTESTED.flatMap((one) => {
    const rest = lacking(words, `not tested, ${untestedLine(one)}`.toLowerCase());
    const checks = one.checks.filter((check) => isChosen(check) && !lacking(rest, labelOf(check)).length);
    if (one.checks.length) return checks.length ? [{ ...one, checks }] : [];
    // What was left out has no check, and only its words tell its suite and its model.
    const named = one.what.includes(view.suite) && one.what.includes(view.model);
    return named && !rest.length && !view.outcome ? [one] : [];
  });
}

/** The text, with the words of the search marked. */
function highlighted(text) {
  const words = searchWords().map((word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
  if (!words.length) return text;
  const pieces = text.split(new RegExp(`(${words.join("|")})`, "i"));
  return pieces.map((piece, n) => (n % 2 ? el("mark", piece) : piece));
}

/** Why a check matches, if its row does not show that: a piece of the line with the most words of the search. */
function excerpt(check) {
  const words = lacking(searchWords(), labelOf(check));
  if (!words.length) return "";
  const missed = (line) => lacking(words, line.toLowerCase()).length;
  const lines = textsOf(check).flatMap((text) => text.split("\n"));
  const line = lines.reduce((best, other) => (missed(other) < missed(best) ? other : best));
  const places = words.map((word) => line.toLowerCase().indexOf(word)).filter((place) => place >= 0);
  const start = line.length > EXCERPT.length ? Math.max(0, Math.min(...places) - EXCERPT.before) : 0;
  const end = start + EXCERPT.length;
  return `${start ? "…" : ""}${line.slice(start, end)}${end < line.length ? "…" : ""}`;
}

/** Applies a filter, and scrolls to the first match unless it is in sight. */
function filterBy(changes, options) {
  go(changes, options);
  const main = document.querySelector("main"), bar = document.getElementById("filters");
  const first = main.querySelector("section:not([hidden]) :is(tr, .gap)")?.getBoundingClientRect();
  if (!first || first.top < bar.getBoundingClientRect().bottom || first.bottom > innerHeight) {
    scrollTo(0, main.offsetTop);
  }
}

function toggleLook(look) {
  const looks = new Set(chosenLooks());
  if (!looks.delete(look)) looks.add(look);
  filterBy({ outcome: [...looks].join(",") });
}

function menu(name, values) {
  const choices = [...new Set(values.filter(Boolean))].sort(natural);
  return choices.length > 1 && el("select", { name, "aria-label": name, onchange: ({ target }) => filterBy({ [name]: target.value }) },
    el("option", { value: "" }, `Every ${name}`), choices.map((choice) => el("option", { value: choice }, choice)));
}

function startFilters() {
  const bar = document.getElementById("filters"), hint = "Search checks and findings";
  const search = el("input", {
    type: "search", name: "q", placeholder: hint, "aria-label": hint,
    oninput: () => filterBy({ q: search.value }, { amend: view.q !== "" }),
  });
  const toggles = Object.entries(TOGGLES).filter(([look]) => REPORT.counts[look]).map(([look, words]) =>
    el(`button.${look}`, { value: look, onclick: () => toggleLook(look) }, `${count(REPORT.counts[look])} ${words}`));
  const slowest = el("button.skipped", { id: "slowest", onclick: () => filterBy({ order: view.order ? "" : "slowest" }) }, "Slowest first");
  const reset = el("button", { id: "reset", onclick: () => go(NO_FILTERS) }, "Reset");
  bar.append(
    el("div.flow", search, reset, el("p.quiet", { id: "found", role: "status" })),
    el("div.flow", toggles, menu("suite", CHECKS.map((check) => check.suite)), menu("model", CHECKS.map((check) => check.facts.model)), slowest));
  bar.hidden = !CHECKS.length && !UNTESTED.length;
  // The bar stays on screen, so whatever is scrolled to must stop below it.
  new ResizeObserver(() => document.documentElement.style.setProperty("--bar", `${bar.offsetHeight}px`)).observe(bar);
}

/** Makes the bar show the view, and how much the filters found. */
function drawFilters(checks, untested) {
  const bar = document.getElementById("filters"), looks = chosenLooks();
  for (const field of bar.querySelectorAll("[name]")) {
    if (field.value !== view[field.name]) field.value = view[field.name];
  }
  for (const toggle of bar.querySelectorAll("button[value]")) toggle.ariaPressed = looks.includes(toggle.value);
  document.getElementById("slowest").ariaPressed = Boolean(view.order);
  document.getElementById("reset").disabled = !isFiltered();

  function share(section, found, all) {
    const text = isFiltered() ? `${count(found.length)} of ${all}` : all;
    return found.length ? el("a", { href: `#${section}` }, text) : text;
  }
  const parts = [share("checks", checks, plural(REPORT.counts.tests, "check"))];
  if (UNTESTED.length) parts.push(" · ", share("untested", untested, `${plural(REPORT.counts.untested, "thing")} not tested`));
  document.getElementById("found").replaceChildren(...parts);
}
