// The address holds what is on view, so that links, Back and Forward work. `view` is what it comes to.

const data = JSON.parse(document.getElementById("data").textContent);
const FIRST = { episode: "", other: "", step: "" };
const NO_FILTERS = { outcome: "", level: "", versus: "", kept: "", find: "" };

let state, view;

// One that names an episode names its task and runs too, since the defaults move as a training run goes on.
function addressOf(changes) {
  const next = { ...state, ...changes }, { task, shown: [a, b] } = view;
  if (next.episode !== "") Object.assign(next, { task: next.task || task.name, a: next.a || a.name, b: next.b || (b?.name ?? "-") });
  return `#${new URLSearchParams(Object.entries(next).filter(([, value]) => value !== ""))}`;
}

function readAddress() {
  state = { task: "", a: "", b: "", ...FIRST, ...NO_FILTERS, ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) };
  view = resolve();
}

// `replace` is for typing and for held keys, which would flood the history. `reveal` selects what changed.
function go(changes, { replace = false, reveal = null, draw = drawAll } = {}) {
  const address = addressOf(changes);
  if (address !== addressOf({})) history[replace ? "replaceState" : "pushState"]({}, "", address);
  readAddress();
  draw().then(() => reveal && bringIntoView(reveal));
}

function bringIntoView(selector) {
  const element = document.querySelector(selector), top = element?.getBoundingClientRect().top;
  if (top < document.querySelector("nav").offsetHeight || top > innerHeight / 3) element.scrollIntoView();
}

// A true link, which can be copied or opened in another tab.
function link(changes, { reveal, ...attributes }, ...children) {
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    go(changes, { reveal });
  };
  return h("a", { href: addressOf(changes), onclick, ...attributes }, children);
}

// Two runs as they were given; of one training run, its last validation and its first.
function defaultRuns(runs) {
  const finals = runs.filter((run, i) => !run.stage || runs[i + 1]?.stage?.run !== run.stage.run);
  const first = runs.find((run) => run.stage?.split === "validation" && run !== finals[0]);
  return [finals[0], finals[1] ?? first];
}

// Whatever the address names and the report lacks goes into `unknown`, and no episode stands in for it.
function resolve() {
  const unknown = [];
  const known = (what, name, found) => {
    if (name && !found) unknown.push(`${what} “${name}”`);
    return found;
  };
  const task = known("task", state.task, data.tasks.find(({ name }) => name === state.task)) ?? data.tasks[0];
  const named = (name) => known("run", name, task.runs.find((run) => run.name === name));
  const defaults = defaultRuns(task.runs), a = named(state.a) ?? defaults[0];
  const b = state.b === "-" ? null : named(state.b) ?? (isBatch(a) ? null : defaults.find((run) => run !== a));
  const shown = b && b !== a ? [a, b] : [a];
  const [i, j] = shown.map((run) => task.runs.indexOf(run));
  const pair = task.pairs[`${Math.min(i, j)},${Math.max(i, j)}`], second = pair && b;
  if (second) second.onlyIds = new Set(pair.onlyIds);

  const filters = filtersOf(shown, second);
  for (const key of Object.keys(NO_FILTERS).filter((key) => key !== "find")) {
    if (!known("filter", state[key], filters[key]?.options.some(([value]) => value === state[key]))) state[key] = "";
  }
  const rows = rowsOf(a).filter((row) => passes(row, a, second));
  const numbered = (what, text, items) => known(what, text, /^\d+$/.test(text) ? items[+text] : undefined);
  const row = numbered("episode", state.episode, rowsOf(a)) ?? rows[0];
  const theirs = second && row ? pairedRollouts(second, row.instance) : [];
  const chosen = known("episode", state.other, theirs.find(({ index }) => String(index) === state.other));
  const other = chosen ?? (row && second && counterpart(row, a, second));
  const lastStep = Math.max(row?.turns ?? 0, other?.turns ?? 0);
  const step = numbered("step", state.step, Array.from({ length: lastStep + 1 }, (_, n) => ({ n })))?.n ?? Math.min(1, lastStep);
  return { task, shown, pair, second, filters, rows, row: unknown.length ? null : row, other, step, lastStep, unknown };
}

const isBatch = (run) => run.stage?.split === "train";
const colourOf = (run) => ["run-a", "run-b"][view.shown.indexOf(run)] ?? "run-other";
