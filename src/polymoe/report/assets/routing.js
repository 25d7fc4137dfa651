// The figures on routing and load.

const windowsOf = (run) => [run.window, ...(run.longerWindows ?? [])];
const windowOptions = (run) => windowsOf(run).map((window) => ({ label: window.label, key: window.size, window }));

/** The longest window has seen every layer that any has. */
const layerOptions = (run) =>
  windowsOf(run)
    .at(-1)
    .layers.map((layer, place) => ({ label: layerLabel(layer, place), name: layer.name }));

const placeOf = ({ Layer, Window }) => Window.window.layers.findIndex(({ name }) => name === Layer.name);
const unseenLayer = () => [html("p", { class: "note" }, "This layer routed no tokens in this window.")];
// By the square root, or one popular expert would wash out all the others.
const usageBar = (top) =>
  colourBar(
    "usage",
    [0, top / 4, top].map((tick) => number(tick)),
    "times an even share",
  );
const percent = (share) => `${number(share * 100)}%`;

FIGURES["frequency"] = {
  has: (run) => run.window,
  controls: (run) => ({ Layer: layerOptions(run), Window: windowOptions(run) }),
  top(run, choices) {
    const [{ layers, frequency }, place] = [choices.Window.window, placeOf(choices)];
    const size = layers[place]?.size ?? 0;
    return Math.ceil(size * largest(range(size).flatMap((e) => run.monitored.map((_, t) => frequency(place, e, t)))));
  },
  draw(width, run, choices, top) {
    const [{ layers, frequency, entropy }, place] = [choices.Window.window, placeOf(choices)];
    if (place < 0) return unseenLayer();
    const { size } = layers[place];
    const cell = (task, expert) => {
      const share = frequency(place, expert, task);
      const figures = `${percent(share)} of its choices, ${number(share * size, 2)}× an even share`;
      return {
        scale: "usage",
        position: Math.sqrt((share * size) / top),
        verdict: isNaN(share) ? NOT_ENOUGH_DATA : null,
        text: [`${(share * 100).toFixed(0)}%`],
        tip: () => [`${run.monitored[task]}, expert ${expert}`, isNaN(share) ? "no tokens" : figures],
      };
    };
    const entropies = run.monitored.map((_, task) => entropy(place, task));
    const side = { title: "entropy", texts: entropies.map((value) => (isNaN(value) ? "–" : value.toFixed(2))) };
    return [
      heatmap(width, { label: "Each task's choices of experts", rows: run.monitored, columns: size, cell, side }),
      legend(
        usageBar(top),
        entropies.some(isNaN) && boxKey("no tokens", "unknown"),
        html("span", {}, `Even use has entropy ${Math.log(size).toFixed(2)}.`),
      ),
    ];
  },
};

/** The row of the arrays, where the mean over the layers comes first. Undefined for a layer that was not seen. */
const divergenceRow = (choices) => ("name" in choices.Layer ? placeOf(choices) + 1 || undefined : 0);

FIGURES["divergence"] = {
  has: (run) => run.window && run.monitored.length > 1,
  controls: (run) => ({
    Layer: [{ label: "Mean over layers" }, ...layerOptions(run)],
    Window: windowOptions(run),
    Measure: [
      { label: "Jensen-Shannon", array: "divergence", unit: "nats" },
      { label: "Wasserstein", array: "wasserstein", unit: "experts, by their order" },
    ],
  }),
  top(run, choices) {
    const values = choices.Window.window[choices.Measure.array];
    return largest(pairNames(run).map((_, pair) => values(divergenceRow(choices), pair)));
  },
  draw(width, run, choices, top) {
    const [{ window }, { array, label, unit }, row] = [choices.Window, choices.Measure, divergenceRow(choices)];
    if (row === undefined) return unseenLayer();
    const cell = (pair, names) => {
      const [value, floor, verdict] = [array, "floor", "verdict"].map((key) => window[key](row, pair));
      return {
        scale: "distance",
        position: value / top,
        verdict,
        text: [number(value, 2), ...(array === "divergence" ? [`(${number(floor, 2)})`] : [])],
        tip: () => [
          names,
          `Jensen-Shannon ${number(window.divergence(row, pair))}, noise floor ${number(floor)}`,
          `Wasserstein ${number(window.wasserstein(row, pair))}`,
          MUTED[verdict] ? DATA.verdicts[verdict] : "clearly different",
        ],
      };
    };
    const bar = colourBar("distance", ["0", number(top, 2)], `${label}, in ${unit}`);
    return [taskMatrix(width, run, "Divergence between the tasks' choices", cell), legend(top && bar, mutedKeys())];
  },
};

const layerLoads = ({ layers, load }) => layers.map(({ size }, place) => range(size).map((e) => load(place, e)));

FIGURES["load-map"] = {
  has: (run) => run.window,
  controls: (run) => ({ Window: windowOptions(run) }),
  // At least 4, so that an even load does not look alarming.
  top: (run, { Window }) => Math.ceil(largest([4, ...layerLoads(Window.window).flat()])),
  draw(width, run, { Window }, top) {
    const [{ layers }, loads] = [Window.window, layerLoads(Window.window)];
    const imbalances = loads.map(largest);
    const summary = (place) => `imbalance ${number(imbalances[place])}, ${counted(layers[place].idle, "idle expert")}`;
    const cell = (place, expert, name) => {
      const load = loads[place][expert];
      const tip = () => [name, load ? `${number(load)}× an even share` : "idle", `In this layer: ${summary(place)}`];
      return { scale: "usage", position: Math.sqrt(load / top), text: [load ? `${number(load, 2)}×` : "idle"], tip };
    };
    const chart = (title, y, include) => {
      const x = layers.map((layer, place) => Number(layerNumber(layer, place)));
      const tip = (place) => [layers[place].name, summary(place)];
      return { title, xLabel: "layer", include, series: [{ x, y, tip, colour: lineColour(0), dots: true }] };
    };
    const idle = layers.map((layer) => layer.idle);
    const isDeep = layers.length > 8;
    const texts = imbalances.map((value, place) => `${value.toFixed(2)}, ${idle[place]} idle`);
    return [
      expertMap(width, layers, "Each expert's load", cell, isDeep ? null : { title: "imbalance", texts }),
      legend(usageBar(top)),
      isDeep && smallMultiples(width, [chart("Imbalance", imbalances, [1]), chart("Idle experts", idle, [0, 4])]),
    ];
  },
};
