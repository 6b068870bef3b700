// The report's page. What is on view is `state`, which the address keeps, so that an episode can be linked to.

const data = JSON.parse(document.getElementById("data").textContent);
const PAGE = 16;
const NO_FILTERS = { outcome: "", level: "", versus: "", find: "" };
const VERSUS = { a: "Only the first solved it", b: "Only the second solved it" };

let state, task, shown, rows;  // `shown` holds one run or two, and `rows` the first one's episodes that pass the filters

function episodesOf(run) {
  run.rows ??= run.episodes.map(([instance, rollout, outcome, turns, score], index) => ({
    index, instance, rollout, turns, score, outcome: run.outcomes[outcome],
    level: Object.hasOwn(run.levelOf, instance) ? run.levelOf[instance] : null,
  }));
  return run.rows;
}

// The same episode in another run, or else that run's first rollout of the instance.
function counterpart(run, row) {
  run.byKey ??= new Map(episodesOf(run).flatMap((own) => [[`${own.rollout} ${own.instance}`, own], [`any ${own.instance}`, own]]).reverse());
  return run.byKey.get(`${row.rollout} ${row.instance}`) ?? run.byKey.get(`any ${row.instance}`);
}

// Two runs as they were given; of one training run, its last validation and its first.
function defaultRuns(runs) {
  const finals = runs.filter((run, i) => !run.stage || runs[i + 1]?.stage?.run !== run.stage.run);
  const first = runs.find((run) => run.stage?.split === "validation" && run !== finals[0]);
  return [finals[0], finals[1] ?? first];
}

function readAddress() {
  const asked = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  state = { task: "", a: "", b: "", episode: "", step: "", ...NO_FILTERS, ...asked };
  update({});
}

function update(changes, draw = [drawTasks, drawScores, drawBreakdown, drawFilters, drawList]) {
  Object.assign(state, changes);
  task = data.tasks.find(({ name }) => name === state.task) ?? data.tasks[0];
  const named = (name) => task.runs.find((run) => run.name === name), defaults = defaultRuns(task.runs);
  const a = named(state.a) ?? defaults[0];
  const b = state.b === "-" ? null : named(state.b) ?? defaults.find((run) => run !== a);
  shown = b && b !== a ? [a, b] : [a];
  rows = episodesOf(a).filter(passes);
  for (const part of draw) part();
  drawPlayers();
  history.replaceState(null, "", `#${new URLSearchParams(Object.entries(state).filter(([, value]) => value !== ""))}`);
}

function passes(row) {
  const solved = row.outcome === "Solved", other = shown[1] && counterpart(shown[1], row);
  const ended = (own) => own && (state.outcome === "Not solved" ? own.outcome !== "Solved" : own.outcome === state.outcome);
  return (!state.outcome || ended(row) || ended(other))
    && (!state.level || row.level === state.level)
    && row.instance.includes(state.find.trim())
    && (!state.versus || !shown[1] || (other && solved === (state.versus === "a") && solved !== (other.outcome === "Solved")));
}

const FIRST = { episode: "", step: "" };
const colourOf = (run) => ["run-a", "run-b"][shown.indexOf(run)] ?? "run-other";
const chooseRun = (run) => update({ a: run.name, ...NO_FILTERS, ...FIRST });
const toggle = (key, value) => update({ [key]: state[key] === value ? "" : value, ...FIRST });
const place = () => Math.max(0, rows.findIndex((row) => String(row.index) === String(state.episode)));
const openRow = (row) => row && update({ episode: row.index, step: "" }, [drawList]);

function picker(label, id, value, options, onchange) {
  return h("label", null, label, h("select", { id, "data-key": id, onchange: (event) => onchange(event.target.value) },
    options.map(([key, text]) => h("option", { value: key, selected: key === value && "" }, text))));
}

function drawTasks() {
  show("tasks", data.tasks.map(({ name }) => h("button", {
    "aria-current": name === task.name && "page", "data-key": name, onclick: () => update({ task: name, ...NO_FILTERS, ...FIRST }),
  }, name)));
  const names = task.runs.map((run) => [run.name, run.name]);
  show("pickers", names.length > 1 && [
    picker("Run", "run-a", shown[0].name, names, (name) => chooseRun({ name })),
    picker("Compared with", "run-b", shown[1]?.name ?? "-", [["-", "Nothing"], ...names.filter(([name]) => name !== shown[0].name)],
      (b) => update({ b, versus: "" })),
  ]);
}

function drawScores() {
  const listed = [...shown, ...task.runs.filter((run) => !run.stage && !shown.includes(run))];
  const number = (text, name = "") => h("td", { class: `number ${name}` }, text);
  const heading = (text, name = "number") => h("th", { class: name }, text);
  const names = [...new Set(shown.flatMap((run) => Object.keys(run.metrics)))].filter((name) => !name.endsWith("_stderr"));
  const metric = ({ metrics }, name) => (name in metrics ? `${figure(metrics[name])} ± ${figure(metrics[`${name}_stderr`])}` : "–");
  const columns = [["Floor", "success_floor"], ["Ceiling", "success_ceiling"], ["F1", "f1"]]
    .filter(([, name]) => listed.some((run) => name in run.metrics));
  show("scores",
    h("div", { class: "title" }, h("h2", null, "Success"), h("p", { class: "key" },
      ["floor", "ceiling"].filter((bound) => listed.some((run) => run[bound] != null)).map((bound) =>
        h("span", null, h("i", { class: bound }), `${bound === "floor" ? "Floor" : "Ceiling"}: ${shown[0].boundLabels[bound]}`)))),
    curve(task.runs, shown, chooseRun),
    h("div", { class: "scroll" }, h("table", { id: "runs" },
      h("tr", null, heading("Run", ""), heading("Success %"), heading("95% interval", ""),
        [...columns.map(([text]) => text), "Instances", "Episodes"].map((text) => heading(text))),
      listed.map((run) => h("tr", { class: colourOf(run) },
        h("td", null, h("span", { class: "dot" }), h("span", { class: "name" }, run.name), " ",
          run.notes.map((note) => [badge(note, "warn"), " "]), h("small", { class: "tied" }, run.about)),
        number(percent(run.success?.mean), "score"),
        h("td", { class: "wide" }, h("div", { class: "ranged" }, gauge(run),
          h("small", null, run.success && `${percent(run.success.low)} – ${percent(run.success.high)}`))),
        columns.map(([, name]) => number(percent(run.metrics[name]))),
        number(run.instances.toLocaleString("en")), number(run.episodes.length.toLocaleString("en")))))),
    shown[1] && h("p", { class: "verdict", id: "difference" }, difference(...shown)),
    h("details", null, h("summary", { class: "muted" }, "All metrics, with standard errors"), h("div", { class: "scroll" },
      h("table", { id: "metrics" }, h("tr", null, heading("Metric", ""), shown.map((run) => heading(run.name))),
        names.map((name) => h("tr", null, h("td", null, name), shown.map((run) => number(metric(run, name)))))))));
}

function difference(a, b) {
  const [i, j] = [a, b].map((run) => task.runs.indexOf(run)), pair = task.pairs[`${Math.min(i, j)},${Math.max(i, j)}`];
  if (!pair) return "There is no paired difference: these share no scored instance, or one is a training batch.";
  const [mean, low, high] = (i < j ? [pair.mean, pair.low, pair.high] : [-pair.mean, -pair.high, -pair.low]).map((share) => signed(percent(share)));
  const ahead = pair.mean > 0 === i < j ? a : b;
  return [
    "Paired difference ", h("b", null, `${mean} points`),
    ` (${low} to ${high}) over ${count(pair.pairs, "instance")}, p ${pair.p < 0.001 ? "< 0.001" : `= ${pair.p.toFixed(3)}`}. `,
    pair.separable ? `${ahead.name} is ahead. ` : "The test cannot separate the two. ",
    pair.unlike > 0 && badge(`${count(pair.unlike, "instance")} had another prompt, so the settings or instances differ`, "warn"),
  ];
}

function drawBreakdown() {
  const tally = (run, outcome) => episodesOf(run).filter((row) => row.outcome === outcome).length;
  const outcomes = [...new Set(shown.flatMap((run) => run.outcomes))]
    .sort((x, y) => (y === "Solved") - (x === "Solved") || tally(shown[0], y) - tally(shown[0], x));
  const levelBar = (label) => (run) => {
    const level = run.levels.find((own) => own.label === label);
    return { ...level, colour: colourOf(run), text: level ? `${percent(level.success?.mean)}% of ${level.instances}` : "–" };
  };
  const outcomeBar = (outcome) => (run) => {
    const n = tally(run, outcome), mean = n / run.episodes.length;
    return { success: { mean }, colour: colourOf(run), text: `${percent(mean)}% · ${n}` };
  };
  const card = (id, title, hint, content) =>
    h("section", { class: "card", id }, h("div", { class: "title" }, h("h2", null, title), h("small", null, hint)), content);
  show("breakdown",
    card("outcomes", "How episodes ended", "Click a row to see those", outcomes.map((outcome) =>
      barRow(outcome, shown.map(outcomeBar(outcome)), state.outcome === outcome, () => toggle("outcome", outcome)))),
    shown[0].levels.length > 0 && card("levels", "Success by difficulty", "and the number of instances", shown[0].levels.map(({ label }) =>
      barRow(label, shown.map(levelBar(label)), state.level === label, () => toggle("level", label)))));
}

function drawFilters() {
  const filter = (label, key, options) =>
    picker(label, key, state[key], [["", "All"], ...options], (value) => update({ [key]: value, ...FIRST }));
  const plain = (words) => [...new Set(words)].map((word) => [word, word]);
  show("filters", h("h2", null, "Episodes"),
    filter(shown[1] ? "Outcome in either" : "Outcome", "outcome", plain(["Solved", "Not solved", ...shown.flatMap((run) => run.outcomes)])),
    shown[0].levels.length > 0 && filter("Difficulty", "level", plain(shown[0].levels.map(({ label }) => label))),
    shown[1] && filter("Pairs", "versus", Object.entries(VERSUS)),
    h("label", null, "Instance", h("input", {
      id: "find", type: "search", value: state.find, oninput: (event) => update({ find: event.target.value, ...FIRST }, [drawList]),
    })));
}

function drawList() {
  const at = place(), first = at - (at % PAGE), last = Math.min(first + PAGE, rows.length);
  const turnPage = (text, label, row) =>
    h("button", { "aria-label": label, "data-key": label, disabled: !row && "", onclick: () => openRow(row) }, text);
  show("list",
    h("div", { class: "pager" }, turnPage("‹", "Previous page", rows[first - PAGE]),
      h("span", { id: "count" }, `${rows.length ? `${first + 1}–${last}` : 0} of ${rows.length.toLocaleString("en")}`),
      turnPage("›", "Next page", rows[first + PAGE])),
    rows.slice(first, last).map((row) => h("button", {
      class: "row", "aria-current": row === rows[at] && "true", "data-key": row === rows[at] ? "open" : null,
      title: `Instance ${row.instance}, rollout ${row.rollout}`, onclick: () => openRow(row),
    }, h("span", null, row.instance, h("small", null, ` · ${row.rollout}`)), h("span", { class: outcomeTone(row.outcome) }, row.outcome))),
    h("p", null, h("small", null, "Keys: ← → for steps, j k for episodes")));
}

// The step on view, and the last one that either episode has. An episode opens at its first reply.
function steps() {
  const row = rows[place()], other = row && shown[1] && counterpart(shown[1], row);
  const last = Math.max(row?.turns ?? 0, other?.turns ?? 0);
  return { step: Math.min(/^\d+$/.test(state.step) ? +state.step : 1, last), last };
}

let drawing = 0;

async function drawPlayers() {
  const ticket = ++drawing, first = rows[place()], players = document.getElementById("players");
  players.setAttribute("aria-busy", true);
  const views = await Promise.all((first ? shown : []).map(async (run) => {
    const row = run === shown[0] ? first : counterpart(run, first);
    return { run, row, colour: colourOf(run), named: shown.length > 1, episode: row && await loadEpisode(run, row.index, data.block) };
  }));
  if (ticket !== drawing) return;  // something else was opened meanwhile
  show("players", !first && h("p", { class: "muted" }, "No episode passes these filters."), views.map((view) =>
    view.row ? drawPlayer(view, steps().step, (step) => update({ step }, [])) : h("p", { class: "muted" }, `${view.run.name} did not play this instance.`)));
  players.setAttribute("aria-busy", false);
}

document.addEventListener("keydown", (event) => {
  if (event.target.matches("input, select") || event.ctrlKey || event.metaKey || event.altKey) return;
  const { step, last } = steps();
  if (event.key === "ArrowRight") update({ step: Math.min(step + 1, last) }, []);
  if (event.key === "ArrowLeft") update({ step: Math.max(step - 1, 0) }, []);
  if (event.key === "j") openRow(rows[place() + 1]);
  if (event.key === "k") openRow(rows[place() - 1]);
});
window.addEventListener("hashchange", readAddress);
readAddress();
