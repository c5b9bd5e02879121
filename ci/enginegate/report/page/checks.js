// The report's data, and how an outcome looks.
const REPORT = JSON.parse(document.getElementById("data").textContent);
const CHECKS = REPORT.checks;
const RUNS = new Map(REPORT.runs.map((run) => [run.id, run]));
const UNTESTED = REPORT.untested.map((one) => ({ ...one, checks: [] }));

/** The outcomes, worst first. A pass that did not reach all that it was after has a look of its own. */
const LOOKS = ["failed", "errored", "partial", "passed", "skipped"];
const GLYPHS = { failed: "✕", errored: "!", inconclusive: "!", partial: "◐", passed: "✓", skipped: "–" };
const SHORT_COMMIT = 12;

for (const check of CHECKS) {
  check.key = `${check.classname}::${check.name}`;
  check.look = check.partial ? "partial" : check.outcome;
  check.untested = (check.untested ?? []).map((number) => UNTESTED[number]);
  for (const one of check.untested) one.checks.push(check);
}

const rank = (look) => LOOKS.indexOf(look);
const isRed = (look) => look === "failed" || look === "errored";
const wordFor = (look) => (look === "partial" ? "passed in part" : look);
const worstFirst = (checks) => [...checks].sort((a, b) => rank(a.look) - rank(b.look));
const placeOf = ({ facts }) => (facts.device ? `${facts.backend} on ${facts.device}` : facts.backend);

/** The look of several checks together. It is plain green only if each of them is. */
function worstOf(checks) {
  const looks = new Set(checks.map((check) => check.look));
  const worst = LOOKS.find((look) => looks.has(look));
  return worst === "passed" && looks.has("skipped") ? "partial" : worst;
}

function mark(look) {
  const known = Object.hasOwn(GLYPHS, look) ? look : "skipped";
  return el(`span.mark.${known}`, { role: "img", "aria-label": wordFor(look), title: wordFor(look) }, GLYPHS[known]);
}

/** Such as "1 failed, 8 passed (4 in part)". */
function tallyOf(checks) {
  const parts = [...groupBy(worstFirst(checks), (check) => check.outcome)].map(([outcome, own]) => {
    const partial = own.filter((check) => check.partial).length;
    return `${count(own.length)} ${outcome}${partial ? ` (${count(partial)} in part)` : ""}`;
  });
  return parts.join(", ");
}

function badges({ facts, partial }) {
  const names = [
    facts.waiver && "waived", facts.emulated?.length && "emulated", facts.retries?.length && "retried",
    facts.resumed && "resumed", facts.reused && "reused",
  ];
  return [partial && el("span.badge.partial", "passed in part"), names.filter(Boolean).map((name) => el("span.badge", name))];
}

/** Such as "commit 3931daf01234 with changes", or nothing for a run that has no commit. */
function commitOf(run) {
  if (!run?.commit) return "";
  return `commit ${run.commit.slice(0, SHORT_COMMIT)}${run.modified ? " with changes" : ""}`;
}
