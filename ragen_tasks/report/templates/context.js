// What the model saw before a turn: its messages, its stack, or its place in an agent's tree of calls.

const actionName = (turn) => turn.tool ?? (!turn.well_formed ? "malformed" : turn.actions.length ? "moves" : "reply");

function rewardBadges(turn) {
  const rewards = [["reward", turn.reward], ["penalty", turn.penalty]].filter(([, value]) => value);
  return [...rewards, ...Object.entries(turn.process_rewards)].map(([kind, value]) => badge(`${kind} ${signed(figure(value))}`, `reward ${tone(value)}`));
}

function drawMessages(episode, played) {
  const tools = episode.turns[played].schemas;
  return h("ol", { class: "messages" }, [...(tools ? [["tools", tools]] : []), ...episode.contexts[played].map((number) => episode.messages[number])]
    .map(([role, text]) => h("li", null, h("small", null, role), textBlock(text))));
}

// For each turn that has left the context by the end, the step that removed it, and how; and the same for results alone.
function removals(episode) {
  const removed = new Map(), emptiedAt = new Map();
  let stack = [];
  episode.turns.forEach((turn, index) => {
    for (const gone of stack.splice(Math.max(0, stack.length - turn.popped))) removed.set(gone, { at: index + 1, how: "popped" });
    if (turn.popped_result) emptiedAt.set(stack.at(-1), index + 1);
    for (const gone of turn.dropped) removed.set(gone, { at: index + 1, how: "dropped" });
    stack = [...stack, index].filter((number) => !removed.has(number));
  });
  return { removed, emptiedAt };
}

// The stack after so many turns, oldest first. An entry that has left it shrinks to a line.
function drawStack(episode, played, hasScene) {
  const { removed, emptiedAt } = removals(episode);
  const question = /^Question: ([^]*)/m.exec(episode.prompt)?.[1] ?? (hasScene ? "The task's prompt" : episode.prompt);
  return h("ol", { class: "stack" },
    h("li", { class: "question" }, h("b", null, question)),
    episode.turns.slice(0, played).map((turn, index) => {
      const { at = Infinity, how } = removed.get(index) ?? {}, isGone = at <= played, isLeaving = at === played + 1;
      const emptied = emptiedAt.get(index) ?? Infinity;
      return h("li", { class: isGone ? "popped" : isLeaving ? "leaving" : "kept" },
        h("div", { class: "head" }, h("small", null, index + 1), badge(actionName(turn), turn.well_formed ? "action" : "bad"),
          isGone && [h("span", { class: "body" }, turn.body ?? turn.reply), h("small", null, `${how} at step ${at}`)],
          isLeaving && badge(`${how} by this reply`, "warn"),
          !isGone && emptied <= played && h("small", { class: "emptied" }, `result popped at step ${emptied}`),
          emptied === played + 1 && badge("result popped by this reply", "warn")),
        !isGone && [h("pre", { class: "body" }, turn.kept || turn.body), !hasScene && emptied > played && turn.observation && h("pre", null, turn.observation)]);
    }));
}

// An agent's calls. One that goes on from the end of its parent's answer follows it, and any other branches off below it.
function drawTree(episode, stepLink) {
  const children = grouped(episode.turns.keys(), (index) => episode.turns[index].parent);
  const origin = ({ parent, shared }) =>
    (parent == null ? "a new context" : shared > episode.contexts[parent].length ? `continues ${parent + 1}` : `shares ${count(shared, "message")} with ${parent + 1}`);
  const branch = (first) => {
    const items = [];
    for (let index = first; index != null;) {
      const own = children.get(index) ?? [], next = own.find((child) => episode.turns[child].shared > episode.contexts[index].length);
      items.push(h("li", null, stepLink(index + 1), h("small", null, origin(episode.turns[index])), own.filter((child) => child !== next).map(branch)));
      index = next;
    }
    return h("ol", null, items);
  };
  return h("div", { class: "tree steps" }, (children.get(null) ?? []).map(branch));
}
