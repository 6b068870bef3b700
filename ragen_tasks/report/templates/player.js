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
const isAgents = (episode) => "lane" in (episode.turns[0] ?? {});

// WebShop's. Its first check is the product's type.
function purchaseFormula({ checks: [, ...others], metrics }) {
  const met = others.filter((check) => check.met).length;
  return `Reward = type score × share of the other checks met = ${figure(metrics.reward_type)} × ${met}/${others.length} = ${figure(metrics.reward)}.`;
}

function drawVerdict(row, episode) {
  const total = (key) => sum(episode.turns.map((turn) => turn[key]));
  const penalised = episode.turns.filter((turn) => turn.penalty).length;
  const training = row.kept == null ? "" : row.kept ? " It was kept for the update, with the advantage that stands on each step."
    : ` It was not kept for the update${episode.whyNotKept ? `: ${episode.whyNotKept}` : ""}.`;
  const checkRow = ({ name, wanted, got, met }) => h("tr", { class: met ? "met" : "missed" },
    h("td", { class: met ? "good" : "bad" }, `${met ? "✓" : "✗"} ${name}`), h("td", null, wanted), h("td", null, got));
  return h("div", { class: "verdict" },
    h("p", null, data.meanings[row.outcome], " ",
      row.scored && [
        "Its return is ", h("b", null, amount(row.score)),
        penalised ? `: ${amount(total("reward"))} in rewards, and ${amount(total("penalty"))} in penalties on ${count(penalised, "turn")}.` : ".",
      ], training),
    episode.aids.length > 0 && h("p", { class: "aids" },
      `The model had help with the form of its replies (${episode.aids.join("; ")}). A prefill is shown as part of the reply, and examples in the exact context.`),
    episode.failure && textBlock(episode.failure, "failure"),
    episode.checks.length > 0 && h("table", { class: "checks" },
      h("tr", null, ["Check", "Wanted", "Got"].map((text) => heading(text, ""))), episode.checks.map(checkRow)),
    "reward_type" in episode.metrics && episode.metrics.purchased > 0 && h("p", { class: "formula" }, purchaseFormula(episode)),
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
  const scene = drawScene(episode, played), { prompt_tokens: tokens, schemas } = episode.turns[played], messages = messagesAt(episode, played);
  const size = [count(messages.length, "message"), tokens != null && count(tokens, "token")].filter(Boolean).join(", ");
  const folds = [
    fold(`${key} context`, `The exact context: ${size}`, labelled("messages", messages)),
    schemas.length > 0 && fold(`${key} tools`, `Its tools: ${schemas.map(([name]) => name).join(", ")}`, labelled("schemas", schemas)),
  ];
  if (isAgents(episode)) {
    const isNew = episode.turns[played].continues == null, lastReply = isNew ? -1 : messages.findLastIndex(([role]) => role === "assistant");
    return section(isNew ? "The model saw" : `New since step ${episode.turns[played].continues + 1}`, labelled("news", messages.slice(lastReply + 1)), folds);
  }
  return section("The model saw",
    scene && h("div", { class: "scene" }, scene),
    episode.stack ? drawStack(episode, played, Boolean(scene), key) : !scene && textBlock(shownAt(episode, played)), folds);
}

function drawCalls(title, calls) {
  return calls?.length > 0 && section(title, calls.map(({ name, arguments: values, result, fault, byCode }) => h("div", { class: "call" },
    h("div", null, h("b", null, name), " ", fault && badge(fault, "bad"), byCode && h("small", null, " by the agent's code")),
    values && h("pre", { class: "arguments" }, values),
    result && textBlock(result, "returned"))));
}

function drawReply(turn, key) {
  if (turn.body == null) return section("It replied, with no action", textBlock(turn.reply || "(empty)", "reply"));
  const isMoves = !turn.tool && !turn.calls && turn.actions.length > 0;
  const hasText = turn.calls?.length ? turn.body : !isMoves || turn.invalid_actions > 0;
  return [
    turn.reasoning && section("It reasoned", textBlock(turn.reasoning, "reasoning")),
    hasText && section(turn.tool ? `It chose ${turn.tool}` : "It answered", textBlock(turn.body || "(empty)", "answer")),
    isMoves && section("It played", h("div", { class: "chips" }, turn.actions.map((action) => h("span", { class: "chip" }, ARROWS.get(action), action)))),
    drawCalls("Calls and their results", turn.calls),
    turn.ignored && section("After the action, and ignored", textBlock(turn.ignored, "ignored")),
    fold(`${key} reply`, "The reply as written", textBlock(turn.reply)),
  ];
}

function drawResult(episode, step, key) {
  const turn = episode.turns[step - 1], scene = drawScene(episode, step);
  const rewards = [["reward", turn.reward], ["penalty", turn.penalty]].filter(([, value]) => value).concat(Object.entries(turn.process_rewards));
  const isShown = turn.calls?.some(({ result }) => result != null) || (step === 1 && episode.earlyCalls.length > 0);
  return section("What came of it",
    h("div", { class: "chips result" },
      rewards.length ? rewards.map(([kind, value]) => badge(`${kind} ${amount(value)}`, `reward ${tone(value)}`)) : badge("reward 0", "reward"),
      turn.advantage != null && badge(`advantage ${amount(turn.advantage)}`, `advantage ${tone(turn.advantage)}`),
      turn.invalid_actions > 0 && badge(count(turn.invalid_actions, "invalid action"), "bad"),
      editsAt(episode, step).map((edit) => badge(edit, "edit")),
      turn.cut && badge("truncated at the token limit", "warn"),
      turn.reply_tokens != null && badge(count(turn.reply_tokens, "token"))),
    scene ? [h("div", { class: "scene" }, scene), fold(`${key} observation`, "The observation as text", textBlock(turn.observation))]
      : !isShown && turn.observation && textBlock(turn.observation, "observation"));
}

function drawPlayer({ run, row, episode }) {
  const colour = colourOf(run), step = Math.min(view.step, episode.turns.length), turn = episode.turns[step - 1];
  const stepLink = (n) => {
    const own = episode.turns[n - 1], isNamed = episode.stack || own?.tool || own?.calls;
    const name = !own ? "Prompt" : isNamed ? `${n} · ${actionName(own)}` : `Turn ${n}`;
    return link({ episode: view.row.index, step: n }, { "aria-current": n === step && "step", "data-key": `${colour} ${n}` },
      h("span", null, name), own?.advantage != null && h("small", { title: "Advantage" }, ` ${amount(own.advantage)}`));
  };
  return h("article", { class: `player ${colour}` },
    view.shown.length > 1 && h("p", { class: "name" }, h("span", { class: "dot" }), run.name),
    h("div", { class: "title" },
      h("h3", null, `Instance ${row.instance}, rollout ${row.rollout}`), badge(row.outcome, `outcome ${outcomeTone(row.outcome)}`),
      row.kept != null && badge(row.kept ? "kept" : "not kept", `training ${row.kept ? "good" : ""}`), h("small", null, row.level)),
    drawRollouts(run, row),
    drawVerdict(row, episode),
    isAgents(episode) ? drawLanes(episode, stepLink)
      : h("div", { class: "steps" }, Array.from({ length: episode.turns.length + 1 }, (_, n) => stepLink(n))),
    view.step > step && h("p", { class: "muted" }, `This episode ended at step ${step}.`),
    h("div", { class: "stage" }, turn
      ? [h("div", null, drawSeen(episode, step - 1, colour)), h("div", null, drawReply(turn, colour), drawResult(episode, step, colour))]
      : [h("div", null, episode.system && section("System message", textBlock(episode.system)), section("Prompt", textBlock(episode.prompt, "prompt"))),
        h("div", { class: "scene" }, drawScene(episode, 0), drawCalls("Called before the first request", episode.earlyCalls))]));
}
