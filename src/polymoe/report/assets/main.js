// Fills in the figures of page.html, and removes those that no run has data for.
//
// An entry of FIGURES has:
//   has(run)                         whether the run has data for it
//   controls(run)                    a list of options for each control; an option has at least a label
//   top(run, choices)                the end of the colour scale that the run needs; runs side by side share the largest
//   draw(width, run, choices, top)   the elements to show
//   overlaid                         one panel for all runs, so `draw` gets a list of them

function control(name, options) {
  const select = html("select", { name });
  const groups = new Map();
  options.forEach(({ label, under }, value) => {
    if (under && !groups.has(under)) groups.set(under, select.appendChild(html("optgroup", { label: under })));
    (groups.get(under) ?? select).append(html("option", { value }, label));
  });
  select.value = Math.max(
    options.findIndex((option) => option.isDefault),
    0,
  );
  select.disabled = options.length === 1;
  return { name, options, select, chosen: () => options[select.value] };
}

/** Gives the function that draws the figure. */
function setUp(element, figure) {
  const runs = DATA.runs.filter(figure.has);
  const holder = element.appendChild(html("div", { class: "panels" }));
  const panels = (figure.overlaid ? [runs] : DATA.runs).flatMap((run) => {
    const heading = !figure.overlaid && DATA.runs.length > 1 && html("h4", {}, run.name);
    const panel = holder.appendChild(html("div", { class: "panel" }, heading));
    if (!figure.overlaid && !runs.includes(run)) {
      panel.append(html("p", { class: "note" }, "This run has no data for this figure."));
      return [];
    }
    const controls = Object.entries(figure.controls?.(run) ?? {}).map((entry) => control(...entry));
    const labels = controls.map(({ name, select }) => html("label", {}, name, select));
    if (labels.length) panel.append(html("div", { class: "controls" }, labels));
    const choices = () => Object.fromEntries(controls.map(({ name, chosen }) => [name, chosen()]));
    return [{ run, controls, choices, plot: panel.appendChild(html("div", { class: "plot" })) }];
  });

  const draw = () => {
    document.getElementById("tip").hidden = true;
    const top = largest(panels.map(({ run, choices }) => figure.top?.(run, choices())));
    for (const { run, choices, plot } of panels) {
      plot.replaceChildren(...figure.draw(plot.clientWidth, run, choices(), top).filter(Boolean));
    }
  };

  // A choice holds for every run that offers it.
  const controls = panels.flatMap((panel) => panel.controls);
  const identity = (option) => ("key" in option ? option.key : option.label);
  element.addEventListener("change", ({ target }) => {
    const changed = controls.find(({ select }) => select === target);
    for (const other of controls.filter((other) => other !== changed && other.name === changed.name)) {
      const match = other.options.findIndex((option) => identity(option) === identity(changed.chosen()));
      if (match >= 0) other.select.value = match;
    }
    draw();
  });
  return draw;
}

async function start() {
  await unpackAll(DATA.runs);
  const isSmall = (run) => run.tasks.length <= 10 && (run.window?.layers ?? []).every(({ size }) => size <= 32);
  document.body.classList.toggle("paired", DATA.runs.length === 1 && isSmall(DATA.runs[0]));

  const drawers = Object.entries(FIGURES).flatMap(([id, figure]) => {
    const element = document.getElementById(id);
    if (DATA.runs.some(figure.has)) return [setUp(element, figure)];
    element.remove();
    return [];
  });
  for (const section of document.querySelectorAll("section.figures")) {
    const link = html("a", { href: `#${section.id}` }, section.querySelector("h2").textContent);
    if (section.querySelector("figure")) document.querySelector("nav").append(link);
    else section.remove();
  }
  document.body.classList.add("ready");

  // Drawing can bring a scroll bar, which narrows the page without a resize event.
  let width = 0;
  const main = document.querySelector("main");
  const fit = () => {
    if (width === main.clientWidth) return;
    width = main.clientWidth;
    drawers.forEach((draw) => draw());
  };
  fit();
  new ResizeObserver(() => requestAnimationFrame(fit)).observe(main);
}

start().catch((error) => {
  const text = `This browser could not draw the figures (${error.message}). Try a newer one.`;
  document.querySelector("nav").replaceWith(html("p", { class: "note" }, text));
  throw error;
});
