// Drawing the report, and its keys.

function drawTasks() {
  const toTask = (name) => {
    const runs = data.tasks.find((task) => task.name === name).runs.map((run) => run.name);
    const stays = (key) => (state[key] === "-" || runs.includes(state[key]) ? state[key] : "");
    return { task: name, a: stays("a"), b: stays("b"), ...NO_FILTERS, ...FIRST };
  };
  show("tasks", data.tasks.map(({ name }) => link(toTask(name), { "aria-current": name === view.task.name && "page", "data-key": name }, name)));
  const nav = document.getElementById("tasks"), tab = nav.querySelector("[aria-current]");
  nav.scrollLeft = tab.offsetLeft - (nav.clientWidth - tab.clientWidth) / 2;
  clearTheBar();
}

// They stand in the page as SVG, each card for some tasks or for all.
function showFigures() {
  for (const card of document.querySelectorAll("[data-tasks]")) card.hidden = !JSON.parse(card.dataset.tasks).includes(view.task.name);
}

function drawAll() {
  const { unknown, task, shown } = view;
  show("notice", unknown.length > 0 && h("p", { class: "card warn" },
    `This report has no ${unknown.join(" and no ")}, which the address names. Below are the scores of ${shown[0].name} on ${task.name}.`));
  if (unknown.length) state = { ...state, task: task.name, a: shown[0].name, b: shown[1]?.name ?? "-", ...FIRST };  // so that links lead on
  for (const draw of [drawTasks, drawPickers, drawScores, drawBreakdown, showFigures, drawFilters]) draw();
  return drawEpisodes();
}

// The browser restores the place of an address that it has shown. A new one opens at what it names.
async function arrive() {
  const isNew = history.state === null;
  readAddress();
  await drawAll();
  if (isNew && view.unknown.length) scrollTo(0, 0);
  else if (isNew && (state.episode || state.step)) bringIntoView(state.step ? ".steps" : "#players");
  history.replaceState({}, "");
}

document.addEventListener("keydown", (event) => {
  if (event.target.matches("input, .scroll") || event.ctrlKey || event.metaKey || event.altKey) return;
  const { rows, row, step, lastStep } = view, steps = { ArrowLeft: -1, ArrowRight: 1 }[event.key], episodes = { k: -1, j: 1 }[event.key];
  if (!steps && !episodes) return;
  event.preventDefault();  // a focused filter would change. Up and Down still do that
  const options = { replace: event.repeat, reveal: steps ? ".steps" : "#players" }, next = episodes && rows[rows.indexOf(row) + episodes];
  if (next) go(opening(next), options);
  if (steps && row && step + steps >= 0 && step + steps <= lastStep) go({ episode: row.index, step: step + steps }, options);
});

window.addEventListener("popstate", arrive);
arrive();
