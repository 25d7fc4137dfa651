// Turns the arrays that packing.py wrote back into numbers.

const CODES = {
  bytes: [Uint8Array, (code) => code],
  words: [Uint16Array, (code) => code],
  hundredths: [Int8Array, (code) => (code === -128 ? NaN : code / 100)],
  significant: [
    Uint16Array,
    (code) => (code < 2 ? [0, NaN][code] : (100 + ((code - 2) % 900)) * 10 ** (Math.floor((code - 2) / 900) - 38)),
  ],
};

/** Gives a function from indices to the value there. */
async function unpackArray({ code, shape, deflated }) {
  const text = atob(deflated);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"));
  const [Type, decode] = CODES[code];
  const codes = new Type(await new Response(stream).arrayBuffer());
  return (...indices) => decode(codes[indices.reduce((offset, index, axis) => offset * shape[axis] + index, 0)]);
}

/** Replaces every packed array inside `parent`. */
async function unpackAll(parent) {
  for (const [key, value] of Object.entries(parent)) {
    if (value?.deflated) parent[key] = await unpackArray(value);
    else if (value && typeof value === "object") await unpackAll(value);
  }
}

const DATA = JSON.parse(document.getElementById("data").textContent);
const [CONFLICT, AGREEMENT, NO_CLEAR_EFFECT, NOT_ENOUGH_DATA] = DATA.verdicts.keys();
const range = (length) => [...Array(length).keys()];
const largest = (values) => values.reduce((most, value) => (value > most ? value : most), 0);

/** The place of two different tasks in the upper triangle. */
function pairIndex(run, one, other) {
  const [first, second] = one < other ? [one, other] : [other, one];
  return (first * (2 * run.monitored.length - first - 1)) / 2 + second - first - 1;
}

const pairNames = (run) =>
  run.monitored.flatMap((first, i) => run.monitored.slice(i + 1).map((second) => `${first} and ${second}`));
