// The figures that come from metrics.jsonl.

const seriesOf = (run, key, look) => (run.curves[key] ? [{ ...run.curves[key], ...look }] : []);
const allTasks = (runs) => [...new Set(runs.flatMap((run) => run.tasks))];
const hasCurve = (run, prefix) => Object.keys(run.curves).some((key) => key.startsWith(prefix));

FIGURES["loss-curves"] = {
  overlaid: true,
  has: (run) => hasCurve(run, "train/loss") || hasCurve(run, "eval/loss"),
  controls: { Scale: [{ label: "Linear" }, { label: "Logarithmic", log: true }] },
  draw(width, runs, { Scale }) {
    const colour = (run) => lineColour(DATA.runs.indexOf(run));
    const several = DATA.runs.length > 1;
    // Many dots would run together, so they become a bold line.
    const isSparse = (run) =>
      Object.entries(run.curves).every(([key, { x }]) => !key.startsWith("eval/") || x.length <= 40);
    const chart = (title, suffix) => ({
      title,
      log: Scale.log,
      series: runs.flatMap((run) => {
        const name = (stage) => `${title}: ${stage} loss${several ? ` in ${run.name}` : ""}`;
        return [
          ...seriesOf(run, `train/loss${suffix}`, { name: name("training"), colour: colour(run), thin: true }),
          ...seriesOf(run, `eval/loss${suffix}`, { name: name("eval"), colour: colour(run), dotsOnly: isSparse(run) }),
        ];
      }),
    });
    const charts = [chart("All tasks", ""), ...allTasks(runs).map((task) => chart(task, `/${task}`))];
    const ink = several ? "#555" : lineColour(0);
    const any = (prefix) => runs.some((run) => hasCurve(run, prefix));
    return [
      legend(
        any("train/loss") && lineKey("training", ink, 1),
        any("eval/loss") && (runs.every(isSparse) ? dotKey : lineKey)("eval", ink),
        several && runs.map((run) => lineKey(run.name, colour(run))),
      ),
      smallMultiples(
        width,
        charts.filter(({ series }) => series.length),
      ),
    ];
  },
};

/** The same in every run, while there are colours enough. */
function taskColour(run, task) {
  const tasks = allTasks(DATA.runs);
  return lineColour((tasks.length <= DATA.lines.length ? tasks : run.tasks).indexOf(task));
}

/** A line for each task. */
function taskCurves(key, options) {
  const tasksOf = (run) => run.tasks.filter((task) => run.curves[`${key}/${task}`]);
  return {
    has: (run) => tasksOf(run).length,
    uses: ["Task"],
    draw(width, run, { Task }) {
      const line = (name, colour, thin) => seriesOf(run, `${key}/${name}`, { name, colour, thin });
      const named = Task
        ? line(Task.label, lineColour(0))
        : tasksOf(run).flatMap((task) => line(task, taskColour(run, task)));
      const rest = Task ? tasksOf(run).flatMap((task) => (task === Task.label ? [] : line(task, GREY, true))) : [];
      return [
        lineChart(width, { series: [...rest, ...named], height: 220, ...options }),
        legend(
          named.map(({ name, colour }) => lineKey(name, colour)),
          Task && lineKey("other tasks", GREY),
        ),
      ];
    },
  };
}

FIGURES["weights-over-time"] = taskCurves("balance/weight", { include: [0, 1] });
FIGURES["mixture-over-time"] = taskCurves("balance/mixture", { include: [0] });
FIGURES["norms-over-time"] = taskCurves("monitor/grad_norm", { log: true });
FIGURES["entropy-over-time"] = taskCurves("routing/entropy", {});

/** A small chart for each of `charts`, which holds a title, a key, and a value that the axis must reach. */
const overlaidCurves = (charts) => ({
  overlaid: true,
  has: (run) => charts.some(([, key]) => run.curves[key]),
  draw(width, runs) {
    const look = (run) => ({ name: run.name, colour: lineColour(DATA.runs.indexOf(run)) });
    const drawn = charts.map(([title, key, floor]) => ({
      title,
      include: floor,
      series: runs.flatMap((run) => seriesOf(run, key, look(run))),
    }));
    return [
      DATA.runs.length > 1 && legend(runs.map(look).map(({ name, colour }) => lineKey(name, colour))),
      smallMultiples(
        width,
        drawn.filter(({ series }) => series.length),
      ),
    ];
  },
});

FIGURES["divergence-over-time"] = overlaidCurves([["Mean over pairs and layers", "routing/divergence", [0]]]);
FIGURES["load-over-time"] = overlaidCurves([
  ["Imbalance, mean over layers", "routing/imbalance", [1]],
  ["Imbalance, worst layer", "routing/imbalance_max", [1]],
  ["Idle experts, all layers", "routing/idle_experts", [0, 4]],
]);
