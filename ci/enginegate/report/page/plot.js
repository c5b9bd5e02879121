// The fidelity gate's evidence: error by position, and the first tokens to diverge.
const PLOT = { width: 480, height: 170, left: 48, right: 10, top: 20, bottom: 22 };

const pointsOf = (band) => band.points.split(";").map((point) => point.split(" ").map(Number));

function divergence(data) {
  if (data?.version !== 1) return null;
  try {
    return [byPosition(data), data.tokens.length > 0 && titled("First diverging tokens", el("div.diverging", data.tokens.map(firstTokens)))];
  } catch {
    return el("p.quiet", "This check's plot could not be read.");
  }
}

function byPosition(data) {
  const phases = ["prefill", "decode"].filter((phase) => data[phase].length);
  const bands = phases.flatMap((phase) => data[phase]);
  const logs = bands.flatMap((band) => [band.limit, band.error, ...pointsOf(band).flatMap((point) => point.slice(1))]).map(Math.log10);
  const decades = [Math.max(-12, Math.floor(Math.min(...logs) - 0.01)), Math.min(40, Math.ceil(Math.max(...logs) + 0.01))];
  // Both panels have the same axes, on which each of the gate's ranges of positions is equally wide.
  const columns = [...new Set(bands.map((band) => band.from))].sort((a, b) => a - b);
  const ends = columns.map((from) => Math.max(...bands.filter((band) => band.from === from).map((band) => band.to + 1)));
  const legend = el("div.flow.legend", el("span.engine", "engine"), el("span.control", "control"), el("span.limit", "limit on a range's mean"),
    bands.some((band) => band.error > band.limit) && el("span.over", "range over its limit"));
  return titled("Error against the reference, in nats, by position",
    el("div.panels", phases.map((phase) => panel(phase, data[phase], columns, ends, decades))), legend);
}

function panel(phase, bands, columns, ends, [low, high]) {
  const { width, height, left, right, top, bottom } = PLOT;
  const step = (width - left - right) / columns.length, floor = height - bottom;
  const y = (value) => floor - ((Math.log10(value) - low) / (high - low)) * (floor - top);
  function x(band, position) {
    const column = columns.indexOf(band.from);
    return left + step * (column + (position - band.from) / (ends[column] - band.from));
  }
  const over = bands.filter((band) => band.error > band.limit).length;
  const svg = el("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `${phase}: ${over} of ${bands.length} ranges over the limit` },
    el("text", { x: left, y: 11, "font-weight": 600 }, phase));
  for (let decade = low; decade <= high; decade += Math.ceil((high - low) / 6)) {
    const level = y(10 ** decade);
    svg.append(el("line.rule", { x1: left, x2: width - right, y1: level, y2: level }),
      el("text", { x: left - 6, y: level + 4, "text-anchor": "end" }, Math.abs(decade) > 2 ? `1e${decade}` : String(Number(`1e${decade}`))));
  }
  [...columns, ends.at(-1)].forEach((position, n) =>
    svg.append(el("text", { x: left + step * n, y: height - 6, "text-anchor": n === columns.length ? "end" : "middle" }, String(position))));
  for (const [series, index] of [["control", 2], ["engine", 1]]) {
    const points = bands.flatMap((band) => pointsOf(band).map((point) => [x(band, point[0]), y(point[index])]));
    svg.append(el(`path.${series}`, { d: `M${points.join("L")}` }), ...points.map(([cx, cy]) => el(`circle.${series}`, { cx, cy, r: 1.8 })));
  }
  for (const band of bands) {
    const start = x(band, band.from), note = `positions ${band.from} to ${band.to}: error ${band.error}, limit ${band.limit}`;
    svg.append(el("line.limit", { x1: start, x2: start + step, y1: y(band.limit), y2: y(band.limit) }),
      el(band.error > band.limit ? "rect.band.over" : "rect.band", { x: start + 1, y: top, width: step - 2, height: floor - top }, el("title", note)));
  }
  return svg;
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
    el("table.list", el("tr", el("th", "log-probability"), ["engine", "reference", "gap"].map((name) => el("th.number", name))), rows));
}
