// The runs' scores, their difference, and what those are made of.

const choosing = (run) => ({ a: run.name, ...((isBatch(run) || run === view.shown[1]) && { b: "" }), ...NO_FILTERS, ...FIRST });
const numberCell = (text, name = "") => h("td", { class: `number ${name}` }, text);
const heading = (text, name = "number") => h("th", { class: name, scope: "col" }, text);
const scrolling = (label, table) => h("div", { class: "scroll", tabindex: 0, role: "region", "aria-label": label }, table);

function gauge({ success, floor, ceiling }) {
  const at = (name, share) => share != null && h("i", { class: name, style: `left: ${100 * share}%` });
  return h("div", { class: "gauge", "aria-hidden": true },
    success && h("i", { class: "fill", style: `width: ${100 * success.mean}%` }),
    at("floor", floor), at("ceiling", ceiling),
    success?.low != null &&
      h("i", { class: "whisker", style: `left: ${100 * success.low}%; width: ${100 * (success.high - success.low)}%` }));
}

function drawPickers() {
  const { task, shown } = view, options = (runs) => runs.map((run) => [run.name, run.name]);
  show("pickers", task.runs.length > 1 && [
    picker("Run", "run-a", shown[0].name, options(task.runs), (name) => go(choosing(task.runs.find((run) => run.name === name)))),
    picker("Compared with", "run-b", shown[1]?.name ?? "-", [["-", "Nothing"], ...options(task.runs.filter((run) => run !== shown[0]))],
      (b) => go({ b, ...NO_FILTERS, other: "", step: "" })),
  ]);
}

function drawScores() {
  const { task, shown } = view, listed = [...shown, ...task.runs.filter((run) => !run.stage && !shown.includes(run))];
  const names = distinct(shown.flatMap((run) => Object.keys(run.metrics))).filter((name) => !name.endsWith("_stderr"));
  const metric = ({ metrics }, name) => (name in metrics ? `${figure(metrics[name])} ± ${figure(metrics[`${name}_stderr`])}` : "–");
  const columns = [["Floor", "success_floor"], ["Ceiling", "success_ceiling"], ["F1", "f1"]]
    .filter(([, name]) => listed.some((run) => name in run.metrics));
  const unscored = (run) => rowsOf(run).filter((row) => !row.scored).length;
  show("scores",
    h("div", { class: "title" }, h("h2", null, "Success"), h("p", { class: "key" },
      ["floor", "ceiling"].filter((bound) => listed.some((run) => run[bound] != null)).map((bound) =>
        h("span", null, h("i", { class: bound }), `${bound === "floor" ? "Floor" : "Ceiling"}: ${shown[0].boundLabels[bound]}`)))),
    scrolling("Scores", h("table", { id: "runs" },
      h("tr", null, heading("Run", ""), heading("Success %"), heading("95% interval", ""),
        [...columns.map(([text]) => text), "Instances", "Episodes"].map((text) => heading(text))),
      listed.map((run) => h("tr", { class: colourOf(run) },
        h("td", null, h("span", { class: "dot" }), h("span", { class: "name" }, run.name), " ",
          [...run.notes, ...(unscored(run) ? [`${count(unscored(run), "infrastructure error")} left out`] : [])]
            .map((note) => [badge(note, "warn"), " "]),
          h("small", { class: "tied" }, run.about)),
        numberCell(percent(run.success?.mean), "score"),
        h("td", { class: "wide" }, h("div", { class: "ranged" }, gauge(run),
          h("small", null, run.success && `${percent(run.success.low)} – ${percent(run.success.high)}`))),
        columns.map(([, name]) => numberCell(percent(run.metrics[name]))),
        [run.instances, run.episodes.length - unscored(run)].map((number) => numberCell(number.toLocaleString("en"))))))),
    shown[1] && h("p", { class: "verdict", id: "difference" }, difference(...shown)),
    fold("metrics", h("span", { class: "muted" }, "All metrics, with standard errors"), scrolling("Metrics",
      h("table", { id: "metrics" }, h("tr", null, heading("Metric", ""), shown.map((run) => heading(run.name))),
        names.map((name) => h("tr", null, h("td", null, name), shown.map((run) => numberCell(metric(run, name)))))))));
}

function difference(a, b) {
  const { task, pair } = view, isInOrder = task.runs.indexOf(a) < task.runs.indexOf(b);
  if (!pair) return [a, b].some(isBatch) ? "A training batch has instances of its own, so nothing is paired." : "These share no scored instance, so nothing is paired.";
  const [mean, low, high] = (isInOrder ? [pair.mean, pair.low, pair.high] : [-pair.mean, -pair.high, -pair.low]).map((share) => signed(percent(share)));
  const ahead = pair.mean > 0 === isInOrder ? a : b;
  return [
    "Paired difference ", h("b", null, `${mean} points`),
    ` (${low} to ${high}) over ${count(pair.pairs, "instance")}, p ${pair.p < 0.001 ? "< 0.001" : `= ${pair.p.toFixed(3)}`}. `,
    pair.separable ? `${ahead.name} is ahead. ` : "The test cannot separate the two. ",
    pair.unlike > 0 && badge(`${count(pair.unlike, "instance")} had another prompt, so the settings differ`, "warn"),
  ];
}

function drawBreakdown() {
  const { shown } = view, share = (run, outcome) => run.shares[outcome] ?? 0;
  const outcomes = distinct(shown.flatMap((run) => run.outcomes))
    .sort((x, y) => (y === data.solved) - (x === data.solved) || share(shown[0], y) - share(shown[0], x));
  const levelBar = (label) => (run) => {
    const level = run.levels.find((own) => own.label === label);
    return { ...level, colour: colourOf(run), text: level ? `${percent(level.success?.mean)}% of ${level.instances}` : "–" };
  };
  const outcomeBar = (outcome) => (run) => {
    const n = rowsOf(run).filter((row) => row.outcome === outcome).length, mean = share(run, outcome);
    const isLeftOut = outcome === data.failed && !run.failuresLose;
    return { success: { mean }, colour: colourOf(run), text: `${isLeftOut ? "left out" : `${percent(mean)}%`} · ${n}` };
  };
  const barRow = (key, label, bars) => link({ [key]: state[key] === label ? "" : label, ...FIRST },
    { class: "bars", "aria-current": state[key] === label && "true", "data-key": label, title: data.meanings[label], reveal: "#episodes" },
    h("span", null, label),
    h("div", null, bars.map((bar) => h("div", { class: `ranged ${bar.colour}` }, gauge(bar), h("small", null, bar.text)))));
  const card = (id, title, hint, content) =>
    h("section", { class: "card", id }, h("div", { class: "title" }, h("h2", null, title), h("small", null, hint)), content);
  show("breakdown",
    card("outcomes", "How episodes ended", "A row leads to its episodes",
      outcomes.map((outcome) => barRow("outcome", outcome, shown.map(outcomeBar(outcome))))),
    shown[0].levels.length > 0 && card("levels", "Success by difficulty", "and the number of instances",
      shown[0].levels.map(({ label }) => barRow("level", label, shown.map(levelBar(label))))));
}
