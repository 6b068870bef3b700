// Building elements. Text only ever enters as text nodes and attribute values: nothing here parses markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");
const h = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const unfolded = new Map();

// Replaces an element's content. A control keeps the keyboard's focus, and a <details> its state, by its `data-key`.
function show(id, ...children) {
  const parent = document.getElementById(id), key = parent.contains(document.activeElement) && document.activeElement.dataset.key;
  const folds = () => parent.querySelectorAll("details > summary[data-key]");
  for (const summary of folds()) unfolded.set(summary.dataset.key, summary.parentElement.open);
  parent.replaceChildren(...present(children));
  for (const summary of folds()) summary.parentElement.open = unfolded.get(summary.dataset.key) ?? summary.parentElement.open;
  if (key) [...parent.querySelectorAll("[data-key]")].find((next) => next.dataset.key === key)?.focus({ preventScroll: true });
}

const fold = (key, title, ...content) => h("details", null, h("summary", { "data-key": key }, title), content);

// Rounded as Python rounds, so that the leaderboard and the terminal show the same figure: the exact value, halves to even.
const rounding = (digits) => {
  const numbers = new Intl.NumberFormat("en", { maximumFractionDigits: digits, roundingMode: "halfEven", useGrouping: false });
  return (value) => +numbers.format(value.toFixed(60));
};
const [toTenths, toThousandths] = [1, 3].map(rounding);
const percent = (share) => (share == null ? "–" : toTenths(100 * share).toFixed(1));
const figure = (value) => (value == null ? "–" : String(toThousandths(value)));
const signed = (text) => (+text > 0 ? `+${text}` : text.replace("-", "−"));
const count = (number, unit) => `${number.toLocaleString("en")} ${unit}${number === 1 ? "" : "s"}`;
const badge = (text, tone = "") => h("span", { class: `badge ${tone}` }, text);
const tone = (value) => (value > 0 ? "good" : value < 0 ? "bad" : "");
const sum = (values) => values.reduce((total, value) => total + value, 0);
const distinct = (values) => [...new Set(values)];

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    if (!groups.has(keyOf(item))) groups.set(keyOf(item), []);
    groups.get(keyOf(item)).push(item);
  }
  return groups;
}
