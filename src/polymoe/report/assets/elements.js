// What all figures are made of. Text enters the page as text nodes only, so no name can become markup.

/** Each figure of page.html by its id. main.js says what an entry holds. */
const FIGURES = {};

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter(Boolean));
  return element;
}
const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS(document.getElementById("patterns").namespaceURI, tag), attributes, children);

const note = (text) => html("p", { class: "note" }, text);
/** Says which of the page's choices a figure shows. */
const subject = (text) => html("p", { class: "subject" }, text);

const minus = (text) => text.replace("-", "−");
const signed = (value) => (isNaN(value) ? "unknown" : minus((value < 0 ? "" : "+") + value.toFixed(2)));
const whole = (value) => value.toLocaleString("en");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

function number(value, digits = 3) {
  if (isNaN(value)) return "unknown";
  const rounded = Number(value.toPrecision(digits));
  const isExtreme = rounded !== 0 && (Math.abs(rounded) < 1e-4 || Math.abs(rounded) >= 1e6);
  return minus(isExtreme ? rounded.toExponential() : String(rounded));
}

const ruler = document.createElement("canvas").getContext("2d");
ruler.font = `12px ${getComputedStyle(document.body).fontFamily}`;
const textWidth = (text) => ruler.measureText(text).width;

/** Cuts out the middle, since long names tend to differ at one end or the other. */
function shortened(text, width) {
  const letters = [...text];
  let short = text;
  for (let keep = Math.min(letters.length >> 1, 40); keep > 0 && textWidth(short) > width; keep--) {
    short = `${letters.slice(0, keep).join("")}…${letters.slice(-keep).join("")}`;
  }
  return short;
}

/** `position` runs from 0 to 1. */
function shade(scale, position) {
  const stops = DATA.scales[scale];
  const place = Math.min(Math.max(position, 0), 1) * (stops.length - 1);
  const below = Math.min(Math.floor(place), stops.length - 2);
  const rgb = stops[below].map((channel, i) => Math.round(channel + (stops[below + 1][i] - channel) * (place - below)));
  return { fill: `rgb(${rgb})`, isDark: 0.3 * rgb[0] + 0.59 * rgb[1] + 0.11 * rgb[2] < 135 };
}

const lineColour = (index) => DATA.lines[index % DATA.lines.length];
const legend = (...entries) => html("div", { class: "legend" }, ...entries);
const legendEntry = (text, ...shapes) => html("span", {}, svg("svg", { width: 18, height: 14 }, ...shapes), text);
const lineKey = (text, stroke, width = 2.5) =>
  legendEntry(text, svg("path", { d: "M0 7H18", stroke, "stroke-width": width }));
const dotKey = (text, fill, stroke = fill) => legendEntry(text, svg("circle", { cx: 9, cy: 7, r: 3.5, fill, stroke }));
const boxKey = (text, kind) => legendEntry(text, svg("rect", { x: 2, width: 14, height: 14, class: kind }));

/** `ticks` are spaced evenly along the bar. */
function colourBar(scale, ticks, title) {
  const bar = html("div", { class: "bar" });
  bar.style.background = `linear-gradient(to right, ${DATA.scales[scale].map((rgb) => `rgb(${rgb})`)})`;
  const labels = ticks.map((tick) => html("span", {}, tick));
  return html("div", { class: "scale" }, html("div", {}, title), bar, html("div", { class: "ticks" }, labels));
}

/**
 * Shows a tip for the spot under the pointer, or the one reached with the arrow keys. `at(x, y)` gives the spot at
 * a place and `next(spot, dx, dy)` a neighbour, or the first. A spot has a `box` and the `lines` of its tip.
 */
function explorable(chart, at, next) {
  const tip = document.getElementById("tip");
  const cursor = chart.appendChild(svg("rect", { class: "cursor" }));
  let current = null;
  const show = (spot) => {
    current = spot;
    tip.hidden = !spot;
    filled(cursor, spot?.box ?? { width: 0 }, []);
    if (!spot) return;
    tip.replaceChildren(...spot.lines.filter(Boolean).map((line) => html("div", {}, line)));
    const { left, top, bottom } = cursor.getBoundingClientRect();
    const room = document.documentElement.clientWidth - tip.offsetWidth - 4;
    const above = top - tip.offsetHeight - 8;
    tip.style.left = `${scrollX + Math.max(4, Math.min(left, room))}px`;
    tip.style.top = `${scrollY + (above > 0 ? above : bottom + 8)}px`;
  };
  const point = (event) => {
    const { left, top } = chart.getBoundingClientRect();
    show(at(event.clientX - left, event.clientY - top));
  };
  chart.setAttribute("tabindex", 0);
  chart.addEventListener("pointermove", point);
  chart.addEventListener("pointerdown", point);
  chart.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && show(null));
  chart.addEventListener("focus", () => show(current ?? next(null)));
  chart.addEventListener("blur", () => show(null));
  chart.addEventListener("keydown", (event) => {
    const move = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
    if (event.key === "Escape") show(null);
    if (!move) return;
    event.preventDefault();
    show(next(current, ...move) ?? current);
  });
  return chart;
}
