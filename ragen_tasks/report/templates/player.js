// One episode: why it got its score, and then step by step.

const blocks = new Map();

// Episodes lie in the page as gzipped blocks, and only a block that is looked at is unpacked.
async function loadEpisode(run, index) {
  const block = [...document.querySelectorAll(`script[data-run="${run}"]`)].findLast(({ dataset }) => +dataset.first <= index);
  if (!blocks.has(block)) {
    if (blocks.size >= 16) blocks.clear();
    const bytes = Uint8Array.from(atob(block.textContent), (c) => c.charCodeAt(0));
    blocks.set(block, new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json());
  }
  const { episode, texts } = (await blocks.get(block))[index - block.dataset.first];
  return JSON.parse(JSON.stringify(episode), (_, value) => (Array.isArray(value?.$) ? texts[value.$[0]].slice(value.$[1], value.$[2]) : value));
}

const ARROWS = new Map([["Up", "↑ "], ["Down", "↓ "], ["Left", "← "], ["Right", "→ "]]);
const section = (title, ...content) => [h("h4", null, title), content];
const textBlock = (text, name = "") => h("pre", { class: `text ${name}` }, text);
const amount = (value) => signed(figure(value));
const isAgents = (episode) => "parent" in (episode.turns[0] ?? {});

function drawVerdict(row, episode) {
  const total = (key) => sum(episode.turns.map((turn) => turn[key]));
  const penalised = episode.turns.filter((turn) => turn.penalty).length;
  const training = row.kept == null ? "" : row.kept ? " It was kept for the update, with the advantage that stands on each step." : " It was not kept for the update, so it has no advantages.";
  const checkRow = ({ name, wanted, got, met }) => h("tr", { class: met ? "met" : "missed" },
    h("td", { class: met ? "good" : "bad" }, `${met ? "✓" : "✗"} ${name}`), h("td", null, wanted), h("td", null, got));
  return h("div", { class: "verdict" },
    h("p", null, data.meanings[row.outcome], " ",
      row.scored && [
        "Its return is ", h("b", null, amount(row.score)),
        penalised ? `: ${amount(total("reward"))} in rewards, and ${amount(total("penalty"))} in penalties on ${count(penalised, "turn")}.` : ".",
      ], training),
    episode.failure && textBlock(episode.failure, "failure"),
    episode.checks.length > 0 && h("table", { class: "checks" },
      h("tr", null, ["Check", "Wanted", "Got"].map((text) => heading(text, ""))), episode.checks.map(checkRow)),
    h("div", { class: "chips" }, Object.entries(episode.metrics).map(([name, value]) => badge(`${name} ${figure(value)}`))));
}

function drawRollouts(run, row) {
  const rollouts = rolloutsOf(run, row.instance), scored = rollouts.filter((one) => one.scored);
  const to = (one) => (run === view.shown[0] ? opening(one) : { episode: view.row.index, other: one.index, step: "" });
  return rollouts.length > 1 && h("p", { class: "rollouts" },
    h("small", null, `Solved in ${scored.filter((one) => one.solved).length} of ${count(scored.length, "rollout")}`),
    rollouts.map((one) => link(to(one), {
      class: outcomeTone(one.outcome), "aria-current": one === row && "true", "data-key": `${colourOf(run)} rollout ${one.index}`,
      title: `${one.outcome}, return ${amount(one.score)}`, "aria-label": `Rollout ${one.rollout}: ${one.outcome}`,
    }, one.solved ? "✓" : one.scored ? "✗" : "!")));
}

function drawSeen(episode, played, key) {
  const scene = drawScene(episode, played), tokens = episode.turns[played]?.prompt_tokens;
  const size = [count(episode.contexts[played].length, "message"), tokens != null && count(tokens, "token")].filter(Boolean).join(", ");
  if (isAgents(episode)) return section(`The model saw ${size}`, drawMessages(episode, played));
  return section("The model saw",
    scene && h("div", { class: "scene" }, scene),
    episode.stack ? drawStack(episode, played, Boolean(scene)) : !scene && textBlock(shownAt(episode, played)),
    fold(`${key} context`, `The exact context: ${size}`, drawMessages(episode, played)));
}

function drawReply(turn, key) {
  if (turn.body == null) return section("It replied, with no action", textBlock(turn.reply || "(empty)", "reply"));
  const isMoves = !turn.tool && turn.actions.length > 0;
  return [
    turn.reasoning && section("It reasoned", textBlock(turn.reasoning, "reasoning")),
    (!isMoves || turn.invalid_actions > 0) && section(turn.tool && !turn.calls ? `It chose ${turn.tool}` : "It answered", textBlock(turn.body || "(empty)", "answer")),
    isMoves && section("It played", h("div", { class: "chips" }, turn.actions.map((action) => h("span", { class: "chip" }, ARROWS.get(action), action)))),
    turn.calls?.length > 0 && section("Calls", h("div", { class: "chips calls" },
      turn.calls.map(([name, values, refused]) => h("span", { class: `chip ${refused ? "bad" : ""}` }, `${name} ${values}`, refused && " (refused)")))),
    turn.ignored && section("After the action, and ignored", textBlock(turn.ignored, "ignored")),
    fold(`${key} reply`, "The reply as written", textBlock(turn.reply)),
  ];
}

function drawResult(episode, step, key) {
  const turn = episode.turns[step - 1], rewards = rewardBadges(turn), scene = drawScene(episode, step);
  return section("What came of it",
    h("div", { class: "chips result" },
      rewards.length ? rewards : badge("reward 0", "reward"),
      turn.advantage != null && badge(`advantage ${amount(turn.advantage)}`, `advantage ${tone(turn.advantage)}`),
      turn.invalid_actions > 0 && badge(count(turn.invalid_actions, "invalid action"), "bad"),
      turn.popped > 0 && badge(`pops ${turn.popped}`),
      turn.popped_result && badge("pops a result"),
      turn.cut && badge("truncated at the token limit", "warn"),
      turn.reply_tokens != null && badge(count(turn.reply_tokens, "token"))),
    scene ? [h("div", { class: "scene" }, scene), fold(`${key} observation`, "The observation as text", textBlock(turn.observation))]
      : turn.observation && textBlock(turn.observation, "observation"));
}

function drawPlayer({ run, row, episode }) {
  const colour = colourOf(run), step = Math.min(view.step, episode.turns.length), turn = episode.turns[step - 1];
  const stepLink = (n) => {
    const own = episode.turns[n - 1], name = !own ? "Prompt" : episode.stack || own.tool || isAgents(episode) ? `${n} ${actionName(own)}` : `Turn ${n}`;
    return link({ episode: view.row.index, step: n }, { "aria-current": n === step && "step", "data-key": `${colour} ${n}` },
      name, own?.advantage != null && h("small", { title: "Advantage" }, ` ${amount(own.advantage)}`));
  };
  return h("article", { class: `player ${colour}` },
    view.shown.length > 1 && h("p", { class: "name" }, h("span", { class: "dot" }), run.name),
    h("div", { class: "title" },
      h("h3", null, `Instance ${row.instance}, rollout ${row.rollout}`), badge(row.outcome, `outcome ${outcomeTone(row.outcome)}`),
      row.kept != null && badge(row.kept ? "kept" : "not kept", `training ${row.kept ? "good" : ""}`), h("small", null, row.level)),
    drawRollouts(run, row),
    drawVerdict(row, episode),
    isAgents(episode)
      ? [h("div", { class: "steps" }, stepLink(0)), drawTree(episode, stepLink)]
      : h("div", { class: "steps" }, Array.from({ length: episode.turns.length + 1 }, (_, n) => stepLink(n))),
    view.step > step && h("p", { class: "muted" }, `This episode ended at step ${step}.`),
    h("div", { class: "stage" }, turn
      ? [h("div", null, drawSeen(episode, step - 1, colour)), h("div", null, drawReply(turn, colour), drawResult(episode, step, colour))]
      : [h("div", null, episode.system && section("System message", textBlock(episode.system)), section("Prompt", textBlock(episode.prompt, "prompt"))),
        h("div", { class: "scene" }, drawScene(episode, 0))]));
}
