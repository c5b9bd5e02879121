// The fidelity gate's evidence: error by position, and the first tokens to diverge.
const PLOT = { height: 176, top: 8, bottom: 40, ticks: 5 };
const PHASES = { prefill: "Reading the prompt (prefill)", decode: "Writing the answer (decode)" };
const PLOT_GUIDE = "The error says how far the engine's token probabilities are from those of the reference, which is the same model run plainly. "
  + "An error of 0.01 nats is about 1%. The control is the plain model at the engine's precision, so its error is what rounding alone costs. "
  + "A healthy engine stays near the control.";
const TOKENS_GUIDE = "The outlined token is where the engine first strays, and darker tokens are further off. "
  + "Each table has candidates for that place, with their log-probabilities: 0 is certain, and lower is less likely.";

const pointsOf = (band) => band.points.split(";").map((point) => point.split(" ").map(Number));

function divergence(data) {
  if (data?.version !== 1) return null;
  try {
    const tokens = data.tokens.length > 0
      && titled("Where the text first goes wrong", el("p.guide", TOKENS_GUIDE), el("div.diverging", data.tokens.map(firstTokens)));
    return [byPosition(data), tokens];
  } catch {
    return el("p.quiet", "This check's plot could not be read.");
  }
}

function byPosition(data) {
  const phases = Object.keys(PHASES).filter((phase) => data[phase].length);
  const bands = phases.flatMap((phase) => data[phase]);
  const logs = bands.flatMap((band) => [band.limit, band.error, ...pointsOf(band).flatMap((point) => point.slice(1))]).map(Math.log10);
  const decades = [Math.max(-12, Math.floor(Math.min(...logs) - 0.01)), Math.min(40, Math.ceil(Math.max(...logs) + 0.01))];
  // Both panels have the same axes, on which each of the gate's ranges of positions is equally wide.
  const columns = [...new Set(bands.map((band) => band.from))].sort((a, b) => a - b);
  const ends = columns.map((from) => Math.max(...bands.filter((band) => band.from === from).map((band) => band.to + 1)));
  const legend = el("div.flow.legend", el("span.engine", "engine"), el("span.control", "control (normal rounding)"),
    el("span.limit", "limit for the average over a range"),
    bands.some((band) => band.error > band.limit) && el("span.over", "range over its limit"));
  return titled("The engine's error along the text", el("p.guide", PLOT_GUIDE),
    el("div.panels", phases.map((phase) => panel(phase, data[phase], columns, ends, decades))), legend);
}

/** A power of ten, written out unless it is too long for the margin. */
const decadeLabel = (decade) => (Math.abs(decade) > 4 ? `1e${decade}` : String(Number(`1e${decade}`)));

function panel(phase, bands, columns, ends, [low, high]) {
  const { height, top, bottom, ticks } = PLOT;
  const step = 1 / columns.length, floor = height - bottom;
  const y = (value) => floor - ((Math.log10(value) - low) / (high - low)) * (floor - top);
  function x(band, position) {
    const column = columns.indexOf(band.from);
    return step * (column + (position - band.from) / (ends[column] - band.from));
  }
  const over = bands.filter((band) => band.error > band.limit).length;
  const svg = el("svg.plot", { height, role: "img", "aria-label": `${phase}: ${over} of ${bands.length} ranges over the limit` },
    el("text", { x: "50%", y: height - 4, "text-anchor": "middle" }, "position in the text, in tokens"));
  for (let decade = low; decade <= high; decade += Math.ceil((high - low) / 6)) {
    const level = y(10 ** decade);
    svg.append(el("line.rule", { x1: 0, x2: "100%", y1: level, y2: level }),
      el("text", { x: -6, y: level + 4, "text-anchor": "end" }, decadeLabel(decade)));
  }
  const edges = [...columns, ends.at(-1)];
  for (let n = 0; n < edges.length; n += Math.ceil(columns.length / ticks)) {
    svg.append(el("text", { x: along(step * n), y: floor + 17, "text-anchor": "middle" }, String(edges[n])));
  }
  for (const [series, index] of [["control", 2], ["engine", 1]]) {
    const points = bands.flatMap((band) => pointsOf(band).map((point) => [along(x(band, point[0])), y(point[index])]));
    points.forEach(([x2, y2], n) => {
      const [x1, y1] = points[Math.max(0, n - 1)];
      svg.append(el(`line.${series}`, { x1, y1, x2, y2 }), el(`circle.${series}`, { cx: x2, cy: y2, r: 1.8 }));
    });
  }
  for (const band of bands) {
    const start = x(band, band.from), note = `positions ${band.from} to ${band.to}: error ${band.error}, limit ${band.limit}`;
    svg.append(el("line.limit", { x1: along(start), x2: along(start + step), y1: y(band.limit), y2: y(band.limit) }),
      el(band.error > band.limit ? "rect.band.over" : "rect.band", { x: along(start), y: top, width: along(step), height: floor - top }, el("title", note)));
  }
  return el("figure", el("figcaption.small", el("b", PHASES[phase]), el("span.quiet", ": error in nats")), svg);
}

const visible = (token) => JSON.stringify(String(token)).slice(1, -1).replaceAll('\\"', '"');

function firstTokens({ sequence, position, phase, before, after, candidates }) {
  const most = Math.max(...after.map(([, error]) => error));
  const strip = after.map(([token, error, over], n) => {
    const span = el(`span${over ? ".over" : ""}${n ? "" : ".first"}`, { title: `position ${position + n}: ${error} nats` }, visible(token));
    span.style.setProperty("--heat", 8 + (32 * error) / most);
    return span;
  });
  const rows = candidates.map(([token, engine, reference]) =>
    el("tr", el("td", el("code", `"${visible(token)}"`)), [engine, reference, engine - reference].map((value) => el("td.number", value.toFixed(4)))));
  return el("div", el("b", String(sequence)), el("span.quiet", ` at position ${position}, ${phase}`),
    el("pre.tokens", before.map((token) => el("span.quiet", visible(token))), strip),
    el("table.list", el("tr", el("th", "token"), ["engine", "reference", "gap"].map((name) => el("th.number", name))), rows));
}
