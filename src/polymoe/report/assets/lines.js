// Line charts, with intervals.

const GREY = "#b9bec5";

function roundTicks(low, high, count, minStep = 0) {
  const rough = Math.max((high - low) / count, minStep);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough * 0.999);
  const first = Math.ceil(low / step - 1e-9);
  return range(Math.floor(high / step + 1e-9) - first + 1).map((i) => (first + i) * step);
}

function logTicks(low, high) {
  if (high / low < 10) return roundTicks(low, high, 5);
  const decades = roundTicks(Math.floor(Math.log10(low)), Math.log10(high), 5, 1);
  const factors = high / low < 300 ? [1, 3] : [1];
  return decades.flatMap((power) => factors.map((f) => f * 10 ** power)).filter((tick) => tick >= low && tick <= high);
}

function extent(values, margin) {
  const [low, high] = values.reduce(([a, b], v) => [Math.min(a, v), Math.max(b, v)], [Infinity, -Infinity]);
  const pad = high > low ? (high - low) * margin : Math.max(Math.abs(low) * 0.1, margin ? 0.1 : 1);
  return [low - pad, high + pad];
}

const compact = (value) => (value >= 1e6 ? `${value / 1e6}M` : value >= 1e3 ? `${value / 1e3}k` : String(value));

/**
 * Each series is { name, colour, x, y }, and may have `low` and `high` for a band, `dots`, `hollow` for each dot,
 * `dotsOnly`, `thin`, and `tip(i)` for the lines of its tip. The y axis reaches every value in `include`.
 */
function lineChart(width, { title, series, xLabel = "step", include = [], log = false, height = 170 }) {
  const lift = log ? Math.log10 : (value) => value;
  const drawn = series.map((line) => ({
    ...line,
    kept: range(line.x.length).filter((i) => isFinite(lift(line.y[i]))),
  }));
  const points = drawn.flatMap((line) => line.kept.map((i) => ({ line, i })));
  const frame = (content) =>
    html("div", { class: "chart" }, title && html("h5", { title }, shortened(title, (width - 12) / 1.25)), content);
  if (!points.length) return frame(html("p", { class: "note" }, log ? "No positive values." : "Not enough data."));

  const reach = points.flatMap(({ line, i }) => [line.y[i], line.low?.[i], line.high?.[i]]);
  const [y0, y1] = extent([...reach, ...include].map(lift).filter(isFinite), 0.06);
  const xs = series.flatMap((line) => line.x);
  const [x0, x1] = extent(xs, 0);
  const yTicks = log ? logTicks(10 ** y0, 10 ** y1) : roundTicks(y0, y1, height / 36);
  const yLabels = yTicks.map((tick) => number(tick, 5));
  const [left, right, top, bottom] = [Math.max(largest(yLabels.map(textWidth)), 26) + 8, width - 16, 6, height - 34];
  const X = (value) => +(left + 5 + ((value - x0) / (x1 - x0)) * (right - left - 10)).toFixed(1);
  const Y = (value) => +(bottom - ((lift(value) - y0) / (y1 - y0)) * (bottom - top)).toFixed(1);

  const chart = svg("svg", { width, height, class: "lines", role: "img", "aria-label": title ?? `By ${xLabel}` });
  yTicks.forEach((tick, i) => {
    chart.append(svg("path", { d: `M${left} ${Y(tick)}H${right}`, class: tick === 0 ? "zero" : "grid" }));
    chart.append(svg("text", { x: left - 6, y: Y(tick), class: "end faint" }, yLabels[i]));
  });
  for (const tick of roundTicks(x0, x1, Math.min((right - left) / 44, 10), 1)) {
    if (tick >= 0) chart.append(svg("text", { x: X(tick), y: bottom + 12, class: "middle faint" }, compact(tick)));
  }
  chart.append(svg("text", { x: (left + right) / 2, y: height - 8, class: "middle faint" }, xLabel));

  for (const { x, y, low, high, kept, colour, dots, dotsOnly, hollow, thin } of drawn) {
    const trace = (values) => kept.map((i) => `${X(x[i])},${Y(values[i])}`);
    if (low) {
      const outline = [...trace(low), ...trace(high).reverse()].join(" ");
      chart.append(svg("polygon", { points: outline, fill: colour, stroke: colour, class: "band" }));
    }
    const stroke = { stroke: colour, class: thin ? "thin" : "" };
    if (!dotsOnly) chart.append(svg("polyline", { points: trace(y).join(" "), ...stroke }));
    if (!dots && !dotsOnly && kept.length > 1) continue;
    const r = kept.length * 8 > right - left ? 2 : 3.2;
    for (const i of kept) {
      chart.append(svg("circle", { cx: X(x[i]), cy: Y(y[i]), r, stroke: colour, fill: hollow?.[i] ? "#fff" : colour }));
    }
  }

  const place = ({ line, i }) => [X(line.x[i]), Y(line.y[i])];
  const spot = (index) => {
    if (!points[index]) return null;
    const { line, i } = points[index];
    const [x, y] = place(points[index]);
    const lines = line.tip?.(i) ?? [line.name, `${number(line.y[i], 4)} at ${xLabel} ${whole(line.x[i])}`];
    return { index, lines, box: { x: x - 5, y: y - 5, width: 10, height: 10, rx: 5 } };
  };
  const at = (x, y) => {
    const distances = points.map(place).map(([px, py]) => Math.hypot(px - x, py - y));
    return spot(distances.lastIndexOf(distances.reduce((a, b) => Math.min(a, b))));
  };
  // Left and right follow a line. Up and down go to the start of another. The last is drawn on top, so it is first.
  const startOf = (line) => points.findIndex((point) => point.line === line);
  const next = (from, dx, dy) => {
    if (!from) return spot(startOf(points.at(-1).line));
    return spot(dy ? startOf(drawn[drawn.indexOf(points[from.index].line) + dy]) : from.index + dx);
  };
  return frame(explorable(chart, at, next));
}

/** Line charts of equal size, in rows that are as full as can be. */
function smallMultiples(width, charts, minWidth = 210) {
  const most = Math.max(Math.floor(width / minWidth), width > 300 && charts.length > 6 ? 2 : 1);
  const columns = Math.ceil(charts.length / Math.ceil(charts.length / most));
  const each = Math.min(Math.floor(width / columns), 560);
  const height = charts.length > 10 ? 130 : 170;
  const grid = html(
    "div",
    { class: "multiples" },
    charts.map((chart) => lineChart(each, { height, ...chart })),
  );
  grid.style.gridTemplateColumns = `repeat(${columns}, ${each}px)`;
  return grid;
}
