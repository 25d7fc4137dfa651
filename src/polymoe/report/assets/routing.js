// The figures on routing and load.

const windowsOf = (run) => [run.window, ...(run.longerWindows ?? [])];

/** The chosen layer's place in the window, or -1. For all layers, it is the one where the tasks differ most. */
function placeOf(run, { Layer, Window: { window } }) {
  if ("number" in Layer) return window.layers.map(layerNumber).indexOf(Layer.number);
  const pairs = range(pairNames(run).length);
  const sums = window.layers.map((_, place) => pairs.reduce((sum, i) => sum + (window.divergence(place + 1, i) || 0), 0));
  return sums.indexOf(largest(sums));
}

const unseenLayer = () => [note("This layer routed no tokens in this window.")];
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
  uses: ["Layer", "Window"],
  top(run, choices) {
    const [{ layers, frequency }, place] = [choices.Window.window, placeOf(run, choices)];
    const size = layers[place]?.size ?? 0;
    return Math.ceil(size * largest(range(size).flatMap((e) => run.monitored.map((_, t) => frequency(place, e, t)))));
  },
  draw(width, run, choices, top) {
    const [{ layers, frequency, entropy }, place] = [choices.Window.window, placeOf(run, choices)];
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
    const why = "number" in choices.Layer || layers.length < 2 || run.monitored.length < 2 ? "" : ", where the tasks differ most";
    return [
      subject(`Layer ${layerNumber(layers[place], place)}${why}. ${choices.Window.window.label}.`),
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
const divergenceRow = (run, choices) => ("number" in choices.Layer ? placeOf(run, choices) + 1 || undefined : 0);

FIGURES["divergence"] = {
  has: (run) => run.window && run.monitored.length > 1,
  uses: ["Layer", "Window"],
  controls: {
    Measure: [
      { label: "Jensen-Shannon", array: "divergence", unit: "nats" },
      { label: "Wasserstein", array: "wasserstein", unit: "experts, by their order" },
    ],
  },
  // The most there can be, so that a colour means the same in every layer and run.
  top: (run, { Measure }) =>
    Measure.array === "divergence" ? Math.LN2 : largest([2, ...run.window.layers.map(({ size }) => size)]) - 1,
  draw(width, run, choices, top) {
    const [{ window }, { array, label, unit }, row] = [choices.Window, choices.Measure, divergenceRow(run, choices)];
    if (row === undefined) return unseenLayer();
    const cell = (pair, names) => {
      const [value, floor, verdict] = [array, "floor", "verdict"].map((key) => window[key](row, pair));
      return {
        scale: "distance",
        position: Math.sqrt(value / top),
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
    const ticks = [0, top / 4, top].map((tick) => number(tick, 2));
    return [
      subject(`${row ? choices.Layer.label : "Mean over layers"}. ${window.label}.`),
      taskMatrix(width, run, "Divergence between the tasks' choices", cell),
      legend(colourBar("distance", ticks, `${label}, in ${unit}`), mutedKeys()),
    ];
  },
};

const layerLoads = ({ layers, load }) => layers.map(({ size }, place) => range(size).map((e) => load(place, e)));

FIGURES["load-map"] = {
  has: (run) => run.window,
  uses: ["Window"],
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
      const x = layers.map((layer, place) => layerNumber(layer, place));
      const tip = (place) => [layers[place].name, summary(place)];
      return { title, xLabel: "layer", include, series: [{ x, y, tip, colour: lineColour(0), dots: true }] };
    };
    const idle = layers.map((layer) => layer.idle);
    const isDeep = layers.length > 8;
    const texts = imbalances.map((value, place) => `${value.toFixed(2)}, ${idle[place]} idle`);
    return [
      subject(`${Window.window.label}.`),
      expertMap(width, layers, "Each expert's load", cell, isDeep ? null : { title: "imbalance", texts }),
      legend(usageBar(top)),
      isDeep && smallMultiples(width, [chart("Imbalance", imbalances, [1]), chart("Idle experts", idle, [0, 4])]),
    ];
  },
};
