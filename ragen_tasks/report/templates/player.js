// One episode, step by step.

const blocks = new Map();

// Episodes lie in the page as gzipped blocks, and only a block that is looked at is unpacked.
async function loadEpisode(run, index, perBlock) {
  const number = run.firstBlock + Math.floor(index / perBlock);
  if (!blocks.has(number)) {
    const bytes = Uint8Array.from(atob(document.getElementById(`block-${number}`).textContent), (c) => c.charCodeAt(0));
    blocks.set(number, new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json());
  }
  return (await blocks.get(number))[index % perBlock];
}

const ARROWS = new Map([["Up", "↑ "], ["Down", "↓ "], ["Left", "← "], ["Right", "→ "]]);
const section = (title, ...content) => [h("h4", null, title), content];
const textBlock = (text, name = "") => h("pre", { class: `text ${name}` }, text);
const folded = (title, text) => h("details", null, h("summary", null, title), textBlock(text));

function drawContext(episode, step) {
  const scene = drawScene(episode, step);
  if (!episode.stack) return scene ? section(...scene) : section("Observation", textBlock(shownAt(episode, step)));
  return [scene && section(...scene), section("Stack", drawStack(episode, step, Boolean(scene)))];
}

function drawTurn(turn) {
  const rewards = rewardBadges(turn);
  const facts = [
    turn.invalid_actions > 0 && badge(count(turn.invalid_actions, "invalid action"), "bad"),
    turn.popped > 0 && badge(`pops ${turn.popped}`),
    turn.popped_result && badge("pops a result"),
    turn.cut && badge("cut at the token limit", "warn"),
    turn.reply_tokens != null && badge(count(turn.reply_tokens, "token")),
  ];
  return [
    turn.body == null
      ? section("Reply, with no action in it", textBlock(turn.reply || "(empty)", "reply"))
      : [
        turn.reasoning && section("Reasoning", textBlock(turn.reasoning, "reasoning")),
        (turn.tool || turn.invalid_actions > 0 || !turn.actions.length) &&
          section(turn.tool ?? "Answer", textBlock(turn.body || "(empty)", "answer")),
        !turn.tool && turn.actions.length > 0 && section("Actions played", h("div", { class: "chips" },
          turn.actions.map((action) => h("span", { class: "chip" }, ARROWS.get(action), action)))),
        turn.ignored && section("After the action, and ignored", textBlock(turn.ignored, "ignored")),
      ],
    section("This step", h("div", { class: "chips" }, rewards.length ? rewards : badge("reward 0", "reward"), facts)),
  ];
}

function drawEnding(episode) {
  const metrics = Object.entries(episode.metrics).map(([name, value]) => badge(`${name} ${figure(value)}`));
  return [
    episode.failure && section("Infrastructure error", textBlock(episode.failure)),
    Array.isArray(episode.answers) && section("Gold answer", h("div", null, episode.answers.join(" · "))),
    metrics.length > 0 && section("Whole episode", h("div", { class: "chips" }, metrics)),
  ];
}

function drawPlayer({ run, colour, named, row, episode }, wanted, goTo) {
  const step = Math.min(wanted, episode.turns.length), turn = episode.turns[step - 1];
  const label = (n) => (!n ? "Start" : episode.stack ? `${n} ${actionName(episode.turns[n - 1])}` : `Turn ${n}`);
  return h("article", { class: `player ${colour}` },
    named && h("p", { class: "name" }, h("span", { class: "dot" }), run.name),
    h("div", { class: "title" },
      h("h3", null, `Instance ${row.instance}, rollout ${row.rollout}`), badge(row.outcome, `outcome ${outcomeTone(row.outcome)}`),
      h("small", null, [`score ${signed(figure(row.score))}`, row.level].filter(Boolean).join(" · "))),
    h("div", { class: "steps" }, Array.from({ length: episode.turns.length + 1 }, (_, n) =>
      h("button", { "aria-current": n === step && "step", "data-key": `${colour} ${n}`, onclick: () => goTo(n) }, label(n)))),
    h("div", { class: "stage" },
      h("div", null, drawContext(episode, step)),
      h("div", null,
        turn ? drawTurn(turn) : [
          episode.system && section("System message", textBlock(episode.system)), section("Prompt", textBlock(episode.prompt))],
        step === episode.turns.length && drawEnding(episode),
        turn && folded("The reply as written", turn.reply),
        turn?.observation && folded("What the model was told next", turn.observation))));
}
