// Fills in the figures of page.html, and removes those that no run has data for.
//
// An entry of FIGURES has:
//   has(run)                         whether the run has data for it
//   uses                             the names of the page's menus that it follows
//   controls                         the options of each menu that is the figure's own
//   top(run, choices)                the end of the colour scale that the run needs; runs side by side share the largest
//   draw(width, run, choices, top)   the elements to show
//   overlaid                         one panel for all runs, so `draw` gets a list of them

/** Gives the function that draws the figure, from each run's choices on the page. */
function setUp(element, figure) {
  const menus = Object.entries(figure.controls ?? {}).map(([name, options]) => {
    const own = menu(name);
    own.fill(options);
    return own;
  });
  if (menus.length) element.append(html("div", { class: "controls" }, ...menus.map((own) => own.element)));
  const runs = DATA.runs.filter(figure.has);
  const holder = element.appendChild(html("div", { class: "panels" }));
  const panels = (figure.overlaid ? [runs] : DATA.runs).flatMap((run) => {
    const heading = !figure.overlaid && DATA.runs.length > 1 && html("h4", {}, run.name);
    const panel = holder.appendChild(html("div", { class: "panel" }, heading));
    if (figure.overlaid || runs.includes(run)) return [{ run, plot: panel.appendChild(html("div", { class: "plot" })) }];
    panel.append(note("This run has no data for this figure."));
    return [];
  });

  return (onPage) => {
    const own = Object.fromEntries(menus.map(({ name, chosen }) => [name, chosen()]));
    const choices = (run) => ({ ...onPage.get(run), ...own });
    const lacks = (run) => figure.uses?.some((name) => choices(run)[name] === undefined);
    const top = largest(panels.map(({ run }) => !lacks(run) && figure.top?.(run, choices(run))));
    for (const { run, plot } of panels) {
      const parts = lacks(run)
        ? [note("This run has no data for this choice.")]
        : figure.draw(plot.clientWidth, run, choices(run), top);
      plot.replaceChildren(...parts.filter(Boolean));
    }
  };
}

async function start() {
  await unpackAll(DATA.runs);
  const isSmall = (run) => run.tasks.length <= 10 && (run.window?.layers ?? []).every(({ size }) => size <= 32);
  document.body.classList.toggle("paired", DATA.runs.length === 1 && isSmall(DATA.runs[0]));

  const shown = Object.entries(FIGURES).flatMap(([id, figure]) => {
    const element = document.getElementById(id);
    if (DATA.runs.some(figure.has)) return [{ element, uses: figure.uses ?? [], draw: setUp(element, figure) }];
    element.remove();
    return [];
  });
  for (const section of document.querySelectorAll("section.figures")) {
    const link = html("a", { href: `#${section.id}` }, section.querySelector("h2").textContent);
    if (section.querySelector("figure")) document.querySelector("nav").append(link);
    else section.remove();
  }
  for (const link of document.querySelectorAll("a.source")) if (!document.querySelector(link.hash)) link.remove();
  document.body.classList.add("ready");

  const bar = document.getElementById("choices");
  const used = Object.keys(MENUS).filter((name) => shown.some(({ uses }) => uses.includes(name)));
  const choose = bar ? pageMenus(bar, used) : () => new Map();
  const draw = (figures) => {
    document.getElementById("tip").hidden = true;
    const choices = choose();
    figures.forEach((figure) => figure.draw(choices));
    bar?.parentElement.style.setProperty("--bar", `${bar.offsetHeight}px`);
  };
  const main = document.querySelector("main");
  main.addEventListener("change", ({ target }) => {
    // The weights on offer depend on the layer.
    const names = bar?.contains(target) ? [target.name, ...(target.name === "Layer" ? ["Weights"] : [])] : [];
    draw(shown.filter(({ element, uses }) => element.contains(target) || uses.some((name) => names.includes(name))));
  });

  // Drawing can bring a scroll bar, which narrows the page without a resize event.
  let width = 0;
  const fit = () => {
    if (width === main.clientWidth) return;
    width = main.clientWidth;
    draw(shown);
  };
  fit();
  fit();
  new ResizeObserver(() => requestAnimationFrame(fit)).observe(main);
  // The browser went to the address's section before the figures above it were drawn.
  document.getElementById(location.hash.slice(1))?.scrollIntoView();
}

start().catch((error) => {
  const text = `This browser could not draw the figures (${error.message}). Try a newer one.`;
  document.querySelector("nav").replaceWith(note(text));
  throw error;
});
