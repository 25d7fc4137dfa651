// The figures on the tasks' gradients.

const KINDS = {
  all: "All MoE layers",
  layer: "Whole layer",
  routed: "Routed experts",
  router: "Router",
  shared: "Shared expert",
  input: "Input",
  module: "Named modules",
};

function groupName({ name, kind, layer }) {
  if (kind === "all") return "All MoE layers together";
  if (kind === "module") return name || "The whole model";
  return `${KINDS[kind]}${layer === null ? "" : `, layer ${layer}`}: ${name}`;
}

const pairOptions = (run) => pairNames(run).map((label, index) => ({ label, index }));
const pairSubject = (run, { index }) => pairNames(run)[index] ?? "All pairs";

const cosineBar = () => colourBar("cosine", ["−1", "−0.25", "0", "+0.25", "+1"], "conflict ← cosine → agreement");

const cosineText = (cosine, low, high) =>
  `cosine ${signed(cosine)}` + (isNaN(cosine + low) ? "" : ` (95% interval ${signed(low)} to ${signed(high)})`);

/** An interval is of its cell alone, and a verdict allows for all the cells. */
const verdictLines = (verdict, low, high) => [
  DATA.verdicts[verdict],
  MUTED[verdict] && (low > 0 || high < 0) && "Among so many comparisons, this interval may leave out 0 by chance.",
];

const cosineCell = (cosine, verdict, low, high, names) => ({
  scale: "cosine",
  position: (1 + Math.sign(cosine) * Math.sqrt(Math.abs(cosine))) / 2,
  verdict,
  text: [signed(cosine)],
  tip: () => [...names, cosineText(cosine, low, high), ...verdictLines(verdict, low, high)],
});

const unmeasuredLayer = () => [note("No gradients were measured there.")];
const weightsSubject = (run, { index }) => subject(groupName(run.groups[index]));

FIGURES["conflict-matrix"] = {
  has: (run) => run.conflict,
  uses: ["Layer", "Weights"],
  draw(width, run, { Weights }) {
    if (!Weights) return unmeasuredLayer();
    const { cosine, verdict, low, high } = run.conflict;
    const cell = (pair, names) =>
      cosineCell(...[cosine, verdict, low, high].map((values) => values(Weights.index, pair)), [names]);
    return [
      weightsSubject(run, Weights),
      taskMatrix(width, run, "Cosines between the tasks' gradients", cell),
      legend(cosineBar(), mutedKeys()),
    ];
  },
};

FIGURES["expert-map"] = {
  has: (run) => run.experts,
  uses: ["Pair"],
  draw(width, run, { Pair }) {
    if ("index" in Pair && run.expertPairs) return [subject(pairSubject(run, Pair)), ...expertCosines(width, run, Pair)];
    return [CONFLICT, AGREEMENT].flatMap((verdict) => [
      subject(`All pairs: how many are in ${DATA.verdicts[verdict]}`),
      ...expertCounts(width, run, verdict),
    ]);
  },
};

function expertCosines(width, run, { index }) {
  const label = pairNames(run)[index];
  const arrays = [run.expertPairs.cosine, run.expertPairs.verdict, run.expertIntervals?.low, run.expertIntervals?.high];
  const cell = (place, expert, name) =>
    cosineCell(...arrays.map((values) => values?.(place, expert, index)), [name, label]);
  return [expertMap(width, run.experts.layers, `Cosines for ${label}`, cell), legend(cosineBar(), mutedKeys())];
}

function expertCounts(width, run, verdict) {
  const { layers, counts } = run.experts;
  const [scale, total] = [DATA.verdicts[verdict], pairNames(run).length];
  const most = largest(layers.flatMap(({ size }, place) => range(size).map((e) => counts(verdict, place, e))));
  const cell = (place, expert, name) => {
    const count = (which) => counts(which, place, expert);
    const muted = count(NOT_ENOUGH_DATA) === total ? NOT_ENOUGH_DATA : NO_CLEAR_EFFECT;
    return {
      scale,
      position: most > 1 ? (count(verdict) - 1) / (most - 1) : 1,
      verdict: count(verdict) ? verdict : muted,
      text: [String(count(verdict))],
      tip: () => [name, ...DATA.verdicts.map((text, which) => `${text}: ${counted(count(which), "pair")}`)],
    };
  };
  const one = legendEntry(
    `${scale} in 1 pair`,
    svg("rect", { x: 2, width: 14, height: 14, fill: shade(scale, 1).fill }),
  );
  const key = most > 1 ? colourBar(scale, ["1", whole(most)], `pairs with ${scale}, of ${total}`) : most && one;
  return [expertMap(width, layers, `Pairs in ${scale}`, cell), legend(key, mutedKeys(`no ${scale} found`))];
}

const layeredKinds = (run) =>
  Object.keys(KINDS).filter((kind) => run.groups.some((group) => group.kind === kind && group.layer !== null));

FIGURES["conflict-by-depth"] = {
  has: (run) => run.conflict && run.groups.some((group) => group.layer > 0),
  uses: ["Pair"],
  draw(width, run, { Pair }) {
    const isPair = "index" in Pair;
    const charts = layeredKinds(run).map((kind) => {
      const groups = [...run.groups.entries()].filter(([, group]) => group.kind === kind && group.layer !== null);
      groups.sort(([, a], [, b]) => a.layer - b.layer);
      return { title: KINDS[kind], xLabel: "layer", series: (isPair ? depthCosines : depthCounts)(run, groups, Pair) };
    });
    const reach = charts.flatMap(({ series }) =>
      series.flatMap((line) => [...line.y, ...(line.low ?? []), ...(line.high ?? [])]),
    );
    const include = [0, ...(isPair ? [] : [4]), ...reach];
    const keys = isPair
      ? [dotKey("conflict or agreement", lineColour(0)), dotKey("neither", "#fff", lineColour(0))]
      : [lineKey("pairs in conflict", lineColour(1)), lineKey("pairs in agreement", lineColour(0))];
    const alike = charts.map((chart) => ({ ...chart, include }));
    const minWidth = charts[0].series[0].x.length > 16 ? 340 : 210;
    return [subject(pairSubject(run, Pair)), smallMultiples(width, alike, minWidth), legend(keys)];
  },
};

function depthCosines(run, groups, { index }) {
  const { cosine, low, high, verdict } = run.conflict;
  const [y, lows, highs, verdicts] = [cosine, low, high, verdict].map((values) =>
    groups.map(([g]) => values(g, index)),
  );
  const tip = (i) => [
    groupName(groups[i][1]),
    pairNames(run)[index],
    cosineText(y[i], lows[i], highs[i]),
    ...verdictLines(verdicts[i], lows[i], highs[i]),
  ];
  const x = groups.map(([, group]) => group.layer);
  return [
    { x, y, low: lows, high: highs, tip, colour: lineColour(0), dots: true, hollow: verdicts.map((v) => MUTED[v]) },
  ];
}

function depthCounts(run, groups) {
  const pairs = range(pairNames(run).length);
  return [AGREEMENT, CONFLICT].map((verdict, place) => {
    const y = groups.map(([g]) => pairs.filter((pair) => run.conflict.verdict(g, pair) === verdict).length);
    const tip = (i) => [groupName(groups[i][1]), `${DATA.verdicts[verdict]} in ${y[i]} of ${pairs.length} pairs`];
    return { x: groups.map(([, group]) => group.layer), y, tip, colour: lineColour(place), dots: true };
  });
}

FIGURES["conflict-over-time"] = {
  has: (run) => run.periodSteps,
  uses: ["Pair", "Layer", "Weights"],
  draw(width, run, { Pair: { index: chosen = run.firstPair }, Weights }) {
    if (!Weights) return unmeasuredLayer();
    if (!run.periods && Weights.index) return [note("To stay small, this file has that only for all layers together.")];
    const Pair = pairOptions(run)[chosen];
    const { cosine, low, high } = run.periods ?? run.headlinePeriods;
    const x = run.periodSteps;
    const line = ({ index, label }) => {
      const [y, lows, highs] = [cosine, low, high].map((values) => x.map((_, i) => values(Weights.index, i, index)));
      const tip = (i) => [
        label,
        `steps ${whole((x[i - 1] ?? 0) + 1)} to ${whole(x[i])}`,
        cosineText(y[i], lows[i], highs[i]),
      ];
      const isChosen = index === Pair.index;
      return {
        x,
        y,
        tip,
        ...(isChosen ? { low: lows, high: highs, dots: true, colour: lineColour(0) } : { colour: GREY, thin: true }),
      };
    };
    // More would be a grey wall.
    const others = run.monitored.length <= 6 ? pairOptions(run).filter(({ index }) => index !== Pair.index) : [];
    return [
      weightsSubject(run, Weights),
      lineChart(width, { series: [...others, Pair].map(line), include: [0], height: 240 }),
      legend(lineKey(Pair.label, lineColour(0)), others.length && lineKey("other pairs", GREY)),
    ];
  },
};

FIGURES["norms"] = {
  has: (run) => run.groups,
  uses: ["Layer", "Weights"],
  draw(width, run, { Weights }) {
    if (!Weights) return unmeasuredLayer();
    const norms = run.monitored.map((_, task) => run.norm(Weights.index, task));
    const bar = (share, text) => [
      html("td", { class: "number" }, text),
      html("td", { class: "gauge" }, svg("svg", {}, svg("rect", { width: `${100 * (share || 0)}%`, height: "100%" }))),
    ];
    const rows = run.monitored.map((name, task) => {
      const ceiling = run.ceiling(Weights.index, task);
      const cells = [
        bar(norms[task] / largest(norms), number(norms[task])),
        bar(ceiling, isNaN(ceiling) ? "unknown" : ceiling.toFixed(2)),
      ];
      return html("tr", {}, html("th", { scope: "row" }, name), ...cells);
    });
    const head = ["Gradient norm", "Noise ceiling"].map((text) => html("th", { colspan: 2 }, text));
    return [
      weightsSubject(run, Weights),
      html("table", {}, html("thead", {}, html("tr", {}, html("th", {}, "Task"), head)), html("tbody", {}, rows)),
    ];
  },
};
