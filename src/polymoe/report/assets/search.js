// The figures of search.html. Its one "run" is the search.

const [FINISHED, BEST] = [lineColour(0), lineColour(1)];
const trialTip = (trial, text) => [`Trial ${trial.number}${trial.pruned ? ", pruned" : ""}`, text, trial.values];
const having = (search, key) => search.trials.filter((trial) => key in trial.metrics);
const scales = { Scale: [{ label: "Linear" }, { label: "Logarithmic", log: true }] };
const dotKeys = () => [dotKey("best", BEST), dotKey("finished", FINISHED), dotKey("pruned", "#fff", FINISHED)];

/** A dot for each trial, with the best on top. */
function trialDots(search, key) {
  const dots = (trials, colour) => ({
    colour,
    dotsOnly: true,
    x: trials.map((trial) => trial.number),
    y: trials.map((trial) => trial.metrics[key]),
    hollow: trials.map((trial) => trial.pruned),
    tip: (i) => trialTip(trials[i], `${number(trials[i].metrics[key], 5)} at step ${whole(trials[i].step)}`),
  });
  const trials = having(search, key);
  const [others, best] = [false, true].map((is) => trials.filter((trial) => (trial.number === search.best) === is));
  return [dots(others, FINISHED), dots(best, BEST)];
}

function bestSoFar(search, key, direction) {
  const finished = having(search, key).filter((trial) => !trial.pruned);
  const line = { name: "Best so far", colour: GREY, x: [], y: [] };
  for (const trial of finished) {
    const before = line.y.at(-1) ?? trial.metrics[key];
    line.x.push(trial.number, trial.number);
    line.y.push(before, Math[direction](before, trial.metrics[key]));
  }
  return line;
}

FIGURES["objective-by-trial"] = {
  has: (search) => search.trials.length,
  controls: scales,
  draw(width, search, { Scale }) {
    const charts = search.objective.map(([key, direction]) => ({
      title: key,
      xLabel: "trial",
      log: Scale.log,
      height: 240,
      series: [bestSoFar(search, key, direction), ...trialDots(search, key)],
    }));
    return [smallMultiples(width, charts), legend(dotKeys(), lineKey("best so far", GREY))];
  },
};

FIGURES["objective-by-step"] = {
  has: (search) => search.trials.some((trial) => trial.curve.x.length),
  controls: scales,
  draw(width, search, { Scale }) {
    const height = (trial) => (trial.number === search.best ? 2 : +!trial.pruned);
    const series = [...search.trials]
      .sort((one, other) => height(one) - height(other))
      .map((trial) => ({
        ...trial.curve,
        colour: [GREY, FINISHED, BEST][height(trial)],
        thin: trial.number !== search.best,
        tip: (i) => trialTip(trial, `${number(trial.curve.y[i], 5)} at step ${whole(trial.curve.x[i])}`),
      }));
    return [
      lineChart(width, { title: search.objective[0][0], series, log: Scale.log, height: 240 }),
      legend(lineKey("best", BEST), lineKey("finished", FINISHED, 1), lineKey("pruned", GREY, 1)),
    ];
  },
};

const scoredTasks = (search) => search.tasks.filter((task) => having(search, `eval/loss/${task}`).length);

FIGURES["loss-by-trial"] = {
  has: (search) => scoredTasks(search).length,
  controls: scales,
  draw(width, search, { Scale }) {
    const chart = (title) => ({ title, xLabel: "trial", log: Scale.log, series: trialDots(search, `eval/loss/${title}`) });
    return [smallMultiples(width, scoredTasks(search).map(chart)), legend(dotKeys())];
  },
};
