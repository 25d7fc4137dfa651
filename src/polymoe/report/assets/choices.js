// The menus. A choice of pair, layer, weights, window or task is made once, and holds for every figure and run.
//
// Options of different runs are the same if their `label` is.

/** Each of the page's menus by its name: a function from a run, and its choices so far, to that run's options. */
const MENUS = {};

/** `fill(options)` keeps the choice if it is still on offer. */
function menu(name) {
  const select = html("select", { name });
  const element = html("label", {}, name, select);
  let offered = [];
  const chosen = () => offered[select.value];
  const fill = (options) => {
    const kept = chosen() && options.findIndex((option) => option.label === chosen().label);
    offered = options;
    select.replaceChildren(...options.map(({ label }, value) => html("option", { value }, label)));
    select.value = kept > 0 ? kept : 0;
    select.disabled = options.length === 1;
    element.hidden = !options.length;
  };
  return { name, element, chosen, fill };
}

/** Puts the menus into `bar`, and gives a function that returns each run's choices. One that it lacks is undefined. */
function pageMenus(bar, names) {
  const menus = names.map(menu);
  bar.append(...menus.map(({ element }) => element));
  return () => {
    const choices = new Map(DATA.runs.map((run) => [run, {}]));
    for (const { name, chosen, fill } of menus) {
      const offers = DATA.runs.map((run) => MENUS[name](run, choices.get(run)));
      fill([...new Map(offers.flat().map((option) => [option.label, option])).values()]);
      DATA.runs.forEach((run, i) => {
        // A run without a menu, such as one with few tasks, has nothing to choose.
        const own = offers[i].find((option) => option.label === chosen().label);
        choices.get(run)[name] = offers[i].length ? own : null;
      });
    }
    bar.hidden = menus.every(({ element }) => element.hidden);
    return choices;
  };
}

MENUS.Pair = (run) => {
  const pairs = run.conflict ? pairOptions(run) : [];
  if (pairs.length > 1) return [{ label: "All pairs" }, ...pairs];
  // Beside a run with more tasks, a single pair also stands for all.
  const isAlone = DATA.runs.every((other) => !other.conflict || String(other.monitored) === String(run.monitored));
  return isAlone || !pairs.length ? pairs : [{ ...pairs[0], label: "All pairs" }, ...pairs];
};

MENUS.Layer = (run) => {
  const routed = (run.window ? windowsOf(run).at(-1).layers : []).map(layerNumber);
  const measured = (run.groups ?? []).flatMap(({ layer }) => (layer === null ? [] : [layer]));
  const numbers = [...new Set([...routed, ...measured])].sort((a, b) => a - b);
  return [{ label: "All layers" }, ...numbers.map((number) => ({ label: `Layer ${number}`, number }))];
};

MENUS.Weights = (run, { Layer }) =>
  Object.keys(KINDS).flatMap((kind) =>
    (run.groups ?? []).flatMap((group, index) => {
      if (group.kind !== kind || !Layer || group.layer !== (Layer.number ?? null)) return [];
      return [{ label: group.layer === null ? groupName(group) : KINDS[kind], index }];
    }),
  );

MENUS.Window = (run) => {
  const own = run.window ? windowsOf(run) : [];
  // A run that has not outgrown another's window has all its steps in it.
  const sizes = new Set(DATA.runs.flatMap((other) => (other.window ? windowsOf(other) : [])).map(({ size }) => size));
  return [...sizes]
    .sort((a, b) => (a ?? Infinity) - (b ?? Infinity))
    .flatMap((size) => {
      const window = own.find((each) => each.size === size || each.size === null);
      return window ? [{ label: size ? `Last ${whole(size)} steps` : "All steps", window }] : [];
    });
};

// With more tasks than colours, the reader picks the one that stands out.
MENUS.Task = (run) => (run.tasks.length > DATA.lines.length ? run.tasks.map((label) => ({ label })) : []);
