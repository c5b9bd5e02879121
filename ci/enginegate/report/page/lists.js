// The sections that list checks: by what they did not test, by cause, by waiver, and one by one.
const KINDS = {
  "switched off": "The pipeline did not start these jobs.",
  "skipped": "These checks gave no result, or a waiver excused their failure.",
  "not reached": "These checks ran, but their requests did not get to this.",
  "left out": "This was never planned, so it has no check.",
};

const someOf = (shown, size) => (shown < size ? `${count(shown)} of ${plural(size, "check")}` : plural(size, "check"));

/** A row that opens to a note and a link to each of its checks. */
function withChecks(label, text, size, note, checks) {
  const summary = [el("span.what", label, highlighted(text)), size > 0 && el("span.quiet.number", someOf(checks.length, size))];
  return unfolding(".gap", summary, false, () => {
    const links = el("div");
    const more = paged(links, checks, 20, (check) => el("p", mark(check.look), " ", checkLink(check)));
    return el("div.links", el("p.quiet", note), links, more);
  });
}

function untestedList(untested) {
  const holder = el("div");
  const more = paged(holder, untested, isFiltered() ? 50 : 6, ({ kind, what, size, checks }) =>
    withChecks(el("span.badge.partial", highlighted(kind)), what, size, KINDS[kind], checks));
  const absent = REPORT.counts.untested - UNTESTED.length;
  const note = absent > 0 && el("p.quiet", `${count(absent)} more are only in summary.json, to keep the page small.`);
  return untested.length > 0 && el("div.card", holder, more, note);
}

function causeList(checks) {
  const red = checks.filter((check) => check.cause !== undefined);
  const groups = [...groupBy(red, (check) => check.cause)].sort((a, b) => a[0] - b[0]);
  const holder = el("div");
  const more = paged(holder, groups, 20, ([number, own], n) => {
    const { headline, first, size } = REPORT.causes[number];
    own.sort((a, b) => (b.key === first) - (a.key === first));
    const heading = [el("h3", highlighted(headline)), el("span.quiet.number", someOf(own.length, size))];
    return folded(own[0].look, heading, n === 0, () => members(own));
  });
  return groups.length > 0 && [holder, more];
}

/** One check of a cause in full, and a link to each of the others. */
function members(checks) {
  const [shown, ...others] = checks, id = shown.facts.case;
  const sameCase = id && others.every((check) => check.facts.case === id);
  const label = (check) => (sameCase ? check.name.replace(`[${id}]`, "") : check.name);
  const names = el("div.flow.members");
  const more = paged(names, others, 12, (check) => checkLink(check, label(check)));
  const title = sameCase ? "With the same cause, on the same case" : "With the same cause";
  return el("div.stack", detail(shown, checkLink(shown)), others.length > 0 && titled(title, names, more));
}

function checkRow(check) {
  const reason = excerpt(check);
  return el("tr", el("td.narrow", mark(check.look)),
    el("td", checkLink(check, highlighted(check.name)), badges(check),
      el("p.quiet.small", highlighted(dotted([check.suite, placeOf(check)]))),
      reason && el("p.small.excerpt", highlighted(reason))),
    el("td.narrow.quiet.number", duration(check.seconds)));
}

function checkList(checks) {
  const absent = REPORT.counts.tests - CHECKS.length, cut = CHECKS.filter((check) => check.cut).length;
  const notes = [
    absent > 0 && el("p.quiet", `${count(absent)} are only in summary.json and junit.xml.`),
    cut > 0 && view.q && el("p.quiet", `The search cannot see the findings of ${plural(cut, "check")}, which are only in those files.`),
  ];
  if (!checks.length) return CHECKS.length > 0 && [el("p.quiet", "No check matches these filters."), notes];
  const ordered = view.order ? [...checks].sort((a, b) => b.seconds - a.seconds) : worstFirst(checks);
  const rows = el("tbody"), more = paged(rows, ordered, 50, checkRow);
  return el("div.card", el("table.list", rows), more, notes);
}

function waiverList(checks) {
  const waived = [...groupBy(checks.filter((check) => check.facts.waiver), (check) => check.facts.waiver)];
  const notes = [...new Set(REPORT.runs.flatMap((run) => run.waiver_notes))].filter((note) => !lacking(searchWords(), note.toLowerCase()).length);
  const used = el("div"), stale = el("div");
  const moreUsed = paged(used, waived, 10, ([waiver, own]) => withChecks("", waiver, own.length, tallyOf(own), own));
  const moreStale = paged(stale, notes, 10, (note) => el("p.gap", highlighted(note)));
  return waived.length + notes.length > 0 && el("div.card.stack",
    el("p.quiet", "A waiver is a line of waives.txt that excuses a known failure. The failure then counts as skipped, and never as passed."),
    waived.length > 0 && titled("In use", used, moreUsed),
    notes.length > 0 && titled("To renew or remove", stale, moreStale));
}
