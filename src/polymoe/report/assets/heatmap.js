// A grid of coloured cells with labels. Cells that are uncertain lose their colour.

const MUTED = { [NO_CLEAR_EFFECT]: "unclear", [NOT_ENOUGH_DATA]: "unknown" };
const mutedKeys = (unclear = "no clear effect") => [boxKey(unclear, "unclear"), boxKey("not enough data", "unknown")];

/**
 * `rows` are labels. `columns` are labels too, or the number of experts. `cell(row, column)` gives null for a gap, or
 * { scale, position, verdict, text, tip }, where `text` has the lines to show if there is room and `tip()` those of
 * the tip. `side` has a title and a text for each row, to go on the right.
 */
function heatmap(width, { label, rows, rowTitle = "", columns, cell, side }) {
  const areTasks = Array.isArray(columns);
  const names = areTasks ? columns : range(columns).map(String);
  const room = Math.min(width * 0.3, areTasks ? 170 : 230);
  const rowLabels = rows.map((row) => shortened(row, room));
  const left = largest([...rowLabels, rowTitle].map(textWidth)) + 8;
  const sideWidth = side ? largest([side.title, ...side.texts].map(textWidth)) + 12 : 0;
  const labels = names.map((name) => shortened(name, room));
  const widest = largest(labels.map(textWidth));
  const fit = Math.floor((width - left - sideWidth - 1) / names.length);
  const w = Math.max(areTasks ? 14 : 4, Math.min(fit, areTasks ? 84 : 64));
  const h = Math.max(areTasks || rows.length <= 30 ? 15 : 9, Math.min(w, 440 / rows.length, areTasks ? 46 : 30) | 0);
  const isUpright = areTasks && widest > w - 4;
  const top = isUpright ? widest + 8 : areTasks ? 20 : 34;
  const right = left + w * names.length;
  const size = { width: right + sideWidth, height: top + h * rows.length + 2 };
  const chart = svg("svg", { ...size, class: "heatmap", role: "img", "aria-label": label });
  const write = (x, y, text, attributes) => chart.append(svg("text", { x, y, ...attributes }, text));

  const every = (pixels, needed) => [1, 2, 4, 8, 16, 32].find((step) => step * pixels >= needed) ?? 64;
  labels.forEach((text, column) => {
    const x = left + (column + 0.5) * w;
    if (isUpright) write(0, 0, text, { transform: `translate(${x} ${top - 5}) rotate(-90)` });
    else if (areTasks || column % every(w, widest + 12) === 0) write(x, top - 9, text, { class: "middle" });
  });
  if (!areTasks) write(left, 8, "expert", { class: "faint" });
  write(left - 6, top - 9, rowTitle, { class: "end faint" });
  if (side) write(right + 8, top - 9, side.title, { class: "faint" });

  const gap = w > 12 ? 2 : w > 5 ? 1 : 0;
  const box = (row, column) => ({ x: left + column * w, y: top + row * h, width: w - gap, height: h - (gap || 1) });
  // Values are written in all cells or in none, and small where they must be.
  const cells = rows.map((_, row) => names.map((_, column) => cell(row, column)));
  const written = w < 20 || h < 15 ? [] : cells.flat().filter((c) => c && c.verdict !== NOT_ENOUGH_DATA);
  const needs = (line) => largest(written.map(({ text }) => textWidth(text[line] ?? "")));
  const fits = (line) => written.length && needs(line) * 0.85 <= w - 3;
  const [numLines, isTight] = [fits(0) ? (h >= 36 && fits(1) ? 2 : 1) : 0, needs(0) > w - 8];
  rowLabels.forEach((text, row) => {
    const y = top + (row + 0.5) * h - gap / 2;
    if (row % every(h, 13) === 0) {
      write(left - 6, y, text, { class: "end" });
      if (side) write(right + 8, y, side.texts[row]);
    }
    cells[row].forEach((content, column) => {
      if (!content) return;
      const muted = MUTED[content.verdict];
      const { fill, isDark } = muted ? {} : shade(content.scale, content.position);
      const look = muted ? { class: muted } : { fill };
      chart.append(svg("rect", { ...box(row, column), ...look, "data-cell": `${row},${column}` }));
      if (muted === "unknown") return;
      const lines = content.text.slice(0, numLines);
      lines.forEach((line, i) => {
        const kind = `middle value ${muted ? "faint" : isDark ? "light" : ""} ${i || isTight ? "small" : ""}`;
        write(left + (column + 0.5) * w - gap / 2, y + (i - (lines.length - 1) / 2) * 14, line, { class: kind });
      });
    });
  });

  const spot = (row, column) => {
    const content = cells[row]?.[column];
    return content ? { row, column, box: box(row, column), lines: content.tip() } : null;
  };
  const next = (from, dx, dy) => {
    if (!from) return spot(0, 0) ?? spot(0, 1);
    return spot(from.row + dy, from.column + dx) ?? spot(from.row + 2 * dy, from.column + 2 * dx);
  };
  const at = (x, y) => spot(Math.floor((y - top) / h), Math.floor((x - left) / w));
  const hint = size.width > width && html("p", { class: "note" }, "Scroll sideways for the rest.");
  return html("div", {}, html("div", { class: "scroll" }, explorable(chart, at, next)), hint);
}

/** Task against task. `cell(pair, names)` is never asked for the diagonal. */
const taskMatrix = (width, run, label, cell) =>
  heatmap(width, {
    label,
    rows: run.monitored,
    columns: run.monitored,
    cell: (row, column) =>
      row === column ? null : cell(pairIndex(run, row, column), `${run.monitored[row]} and ${run.monitored[column]}`),
  });

const layerNumber = (layer, place) => layer.layer ?? place;

/** Layer against expert. `cell(place, expert, name)` is asked only for experts that exist. */
function expertMap(width, layers, label, cell, side) {
  return heatmap(width, {
    label,
    side,
    columns: largest(layers.map((layer) => layer.size)),
    rows: layers.map(layerNumber).map(String),
    rowTitle: "layer",
    cell: (place, expert) =>
      expert < layers[place].size ? cell(place, expert, `Expert ${expert} of ${layers[place].name}`) : null,
  });
}
