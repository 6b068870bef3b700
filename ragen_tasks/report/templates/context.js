// What the model saw before a turn: its messages, its stack, or its place among an agent's requests.

function actionName(turn) {
  if (turn.calls?.length) return distinct(turn.calls.map(({ name }) => name)).join(", ");
  return turn.tool ?? (!turn.well_formed ? "malformed" : turn.actions.join(", ") || "reply");
}

const labelled = (name, pairs) => h("ol", { class: name }, pairs.map(([label, text]) => h("li", null, h("small", null, label), textBlock(text))));
const messagesAt = (episode, played) => episode.contexts[played].map((number) => episode.messages[number]);

// The stack after so many turns, oldest first. An entry that has left it shrinks to a line, and a run of those is folded.
function drawStack(episode, played, hasScene, key) {
  const question = /^Question: ([^]*)/m.exec(episode.prompt)?.[1] ?? (hasScene ? "The task's prompt" : episode.prompt);
  const isGone = (index) => episode.turns[index].left?.at <= played;
  const entry = (index) => {
    const turn = episode.turns[index], isLeaving = turn.left?.at === played + 1;
    const replaced = turn.replaced.findLast(({ at }) => at <= played), replacing = turn.replaced.find(({ at }) => at === played + 1);
    const observation = replaced ? replaced.text : !hasScene && turn.observation;
    return h("li", { class: isGone(index) ? "popped" : isLeaving ? "leaving" : "kept" },
      h("div", { class: "head" }, h("small", null, index + 1), badge(actionName(turn), turn.well_formed ? "action" : "bad"),
        isGone(index) && [h("span", { class: "body" }, turn.body ?? turn.reply), h("small", null, `${turn.left.how} at step ${turn.left.at}`)],
        isLeaving && badge(`${turn.left.how} by this reply`, "warn"),
        !isGone(index) && replaced && h("small", { class: "emptied" }, `result ${replaced.how} at step ${replaced.at}`),
        replacing && badge(`result ${replacing.how} by this reply`, "warn")),
      !isGone(index) && [h("pre", { class: "body" }, turn.kept || turn.body), observation && h("pre", null, observation)]);
  };
  const runs = [];
  for (let index = 0; index < played; index++) {
    if (index && isGone(index) && isGone(index - 1)) runs.at(-1).push(index);
    else runs.push([index]);
  }
  const folded = (run) => h("li", { class: "gone" },
    fold(`${key} gone ${run[0]}`, `Turns ${run[0] + 1} to ${run.at(-1) + 1} have left the context`, h("ol", null, run.map(entry))));
  return h("div", { class: "stack" },
    h("div", { class: "question" }, h("b", null, question)),
    h("div", { class: "from-the-end" }, h("ol", null, runs.map((run) => (run.length > 3 ? folded(run) : run.map(entry))))));
}

// What a step did to the context, in words.
function editsAt(episode, step) {
  const left = episode.turns.flatMap((turn) => (turn.left?.at === step ? [turn.left.how] : []));
  const replaced = episode.turns.flatMap((turn) => turn.replaced?.filter(({ at }) => at === step).map(({ how }) => how) ?? []);
  const inWords = (hows, unit) => [...grouped(hows, (how) => how)].map(([how, own]) => `${count(own.length, unit)} ${how}`);
  const { asks } = episode.turns[step - 1];
  return [...inWords(left, "turn"), ...inWords(replaced, "result"), ...(asks ? [`the memory rule asks for a ${asks}`] : [])];
}

// An agent's requests: a row for each conversation, below the one that started it, and a column for each step.
function drawLanes(episode, stepLink) {
  const lanes = [...grouped(episode.turns.keys(), (index) => episode.turns[index].lane).values()];
  const origin = (lane) => episode.turns[lane[0]].started_by ?? episode.turns[lane[0]].continues;
  const children = grouped(lanes, (lane) => episode.turns[origin(lane)]?.lane);
  const rows = (parent, depth) => (children.get(parent) ?? []).flatMap((lane) => [[lane, depth], ...rows(episode.turns[lane[0]].lane, depth + 1)]);
  const about = (lane) => origin(lane) != null && `${episode.turns[lane[0]].continues == null ? "started by" : "branches from"} step ${origin(lane) + 1}`;
  return h("div", { class: "steps lanes" }, h("div", { style: "grid-area: 1 / 2" }, stepLink(0)),
    rows(undefined, 0).map(([lane, depth], row) => h("div", { class: "lane" },
      h("small", { class: "label", style: `grid-area: ${row + 1} / 1; padding-left: ${14 * depth}px` },
        h("b", null, `${depth ? "↳ " : ""}Context ${lanes.indexOf(lane) + 1} `), about(lane)),
      h("i", { style: `grid-area: ${row + 1} / ${lane[0] + 3} / auto / ${lane.at(-1) + 4}` }),
      lane.map((index) => h("div", { style: `grid-area: ${row + 1} / ${index + 3}` }, stepLink(index + 1))))));
}
