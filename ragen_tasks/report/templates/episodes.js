// Finding an episode: the filters, the list, and which episode of the second run stands beside it.

const PAGE = 16;
const UNSOLVED = "Not solved";
const VERSUS = {
  a: "Only the first ever solved it", b: "Only the second ever solved it",
  "a-more": "The first solved it more often", "b-more": "The second solved it more often",
};

function rowsOf(run) {
  if (!run.rows) {
    const levels = new Map(run.levelOf);
    run.rows = run.episodes.map(([instance, rollout, word, turns, score, kept], index) => {
      const outcome = run.outcomes[word], solved = outcome === data.solved, scored = run.failuresLose || outcome !== data.failed;
      return { index, instance, rollout, outcome, solved, scored, turns, score, kept, level: levels.get(instance) };
    });
    run.rollouts = grouped(run.rows, (row) => row.instance);
  }
  return run.rows;
}

const rolloutsOf = (run, instance) => (rowsOf(run), run.rollouts.get(instance) ?? []);
// An id may name another instance in the second run.
const pairedRollouts = (second, instance) => (second.onlyIds.has(instance) ? [] : rolloutsOf(second, instance));
const outcomeTone = (outcome) => (outcome === data.solved ? "good" : outcome === data.failed ? "warn" : "bad");

// NaN where no rollout has a score, which then compares as neither better nor worse.
function successRate(run, instance) {
  const scored = rolloutsOf(run, instance).filter((row) => row.scored);
  return scored.filter((row) => row.solved).length / scored.length;
}

function filtersOf(shown, second) {
  const plain = (words) => distinct(words).map((word) => [word, word]), [first] = shown;
  const filters = {
    outcome: { label: second ? "Outcome in either" : "Outcome", options: plain([data.solved, UNSOLVED, ...shown.flatMap((run) => run.outcomes)]) },
  };
  if (first.levels.length) filters.level = { label: "Difficulty", options: plain(first.levels.map(({ label }) => label)) };
  if (second) filters.versus = { label: "Compare", options: Object.entries(VERSUS) };
  if (rowsOf(first).some((row) => row.kept != null)) filters.kept = { label: "Training", options: plain(["Kept", "Not kept"]) };
  return filters;
}

const hasOutcome = (row) => (state.outcome === UNSOLVED ? row.scored && !row.solved : row.outcome === state.outcome);
const isFirstAhead = () => state.versus.startsWith("a");

// The second run's rollouts are dealt out to the first's, so that each can be reached however many there are.
function dealtTo(row, first, second) {
  const own = rolloutsOf(first, row.instance), place = own.indexOf(row);
  return pairedRollouts(second, row.instance).filter((_, theirs) => theirs % own.length === place);
}

// The second run's episode that best shows what the filters ask for.
function counterpart(row, first, second) {
  const candidates = [...dealtTo(row, first, second), ...pairedRollouts(second, row.instance)];
  const fitting = candidates.filter((other) => !state.versus || (other.scored && other.solved !== isFirstAhead()));
  return (state.outcome && !hasOutcome(row) && fitting.find(hasOutcome)) || (fitting[0] ?? candidates[0]);
}

// Runs are compared by instance, over all their rollouts. The episodes that show the difference pass.
function showsDifference(row, first, second) {
  const rates = [first, second].map((run) => successRate(run, row.instance));
  const [ahead, behind] = isFirstAhead() ? rates : rates.reverse();
  return !second.onlyIds.has(row.instance) && ahead > behind && (state.versus.endsWith("more") || behind === 0) && row.scored && row.solved === isFirstAhead();
}

function passes(row, first, second) {
  return (!state.outcome || hasOutcome(row) || (second && dealtTo(row, first, second).some(hasOutcome)))
    && (!state.level || row.level === state.level)
    && (!state.kept || row.kept === (state.kept === "Kept"))
    && row.instance.includes(state.find.trim())
    && (!state.versus || showsDifference(row, first, second));
}

function picker(label, id, value, options, onchange) {
  return h("label", null, label, h("select", { id, "data-key": id, onchange: (event) => onchange(event.target.value) },
    options.map(([key, text]) => h("option", { value: key, selected: key === value && "" }, text))));
}

function drawFilters() {
  const oninput = (event) => go({ find: event.target.value, ...FIRST }, { replace: state.find !== "", draw: drawEpisodes });
  show("filters", h("h2", null, "Episodes"),
    Object.entries(view.filters).map(([key, { label, options }]) =>
      picker(label, key, state[key], [["", "All"], ...options], (value) => go({ [key]: value, ...FIRST }))),
    h("label", null, "Instance", h("input", { id: "find", type: "search", "data-key": "find", value: state.find, oninput })));
}

const opening = (row) => ({ ...FIRST, episode: row.index });

function drawList() {
  const { rows } = view, at = Math.max(rows.indexOf(view.row), 0), first = at - (at % PAGE), last = Math.min(first + PAGE, rows.length);
  const turnPage = (text, label, row) =>
    h("button", { "aria-label": label, "data-key": label, "aria-disabled": !row && "true", onclick: () => row && go(opening(row)) }, text);
  show("list",
    h("div", { class: "pager" }, turnPage("‹", "Previous page", rows[first - PAGE]),
      h("span", { id: "count" }, `${rows.length ? `${first + 1}–${last}` : 0} of ${rows.length.toLocaleString("en")}`),
      turnPage("›", "Next page", rows[first + PAGE])),
    rows.slice(first, last).map((row) => link(opening(row), {
      class: "row", "aria-current": row === view.row && "true", "data-key": `row ${row.index}`, reveal: "#players",
      title: `Instance ${row.instance}, rollout ${row.rollout}`,
    }, h("span", null, h("span", { class: "instance" }, row.instance), h("small", null, ` · ${row.rollout}`)),
    h("span", { class: outcomeTone(row.outcome) }, row.outcome))),
    h("p", { class: "keys" }, h("small", null, "Keys: ← → for steps, j k for episodes")));
}

let drawing = 0;

async function drawEpisodes() {
  drawList();
  const ticket = ++drawing, players = document.getElementById("players"), { task, shown, second, row, other, rows } = view;
  const aside = (text) => h("p", { class: "muted aside" }, text);
  players.setAttribute("aria-busy", true);
  const sides = row ? [[shown[0], row], ...(other ? [[second, other]] : [])] : [];
  const loaded = await Promise.all(sides.map(async ([run, own]) =>
    ({ run, row: own, episode: await loadEpisode(`${data.tasks.indexOf(task)},${task.runs.indexOf(run)}`, own.index) })));
  if (ticket !== drawing) return;  // something else was opened meanwhile
  show("players",
    !row && aside(rows.length ? "Choose an episode from the list." : "No episode passes these filters."),
    row && !rows.includes(row) && aside("The address names this episode, which does not pass the filters."),
    loaded.map(drawPlayer),
    row && shown[1] && !other && aside(`${shown[1].name} did not play this instance.`));
  for (const current of players.querySelectorAll(".steps [aria-current]")) {
    const steps = current.closest(".steps");
    steps.scrollTo(current.offsetLeft - (steps.clientWidth - current.offsetWidth) / 2, current.offsetTop - (steps.clientHeight - current.offsetHeight) / 2);
  }
  players.setAttribute("aria-busy", false);
}
