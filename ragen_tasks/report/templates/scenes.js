// Drawing what the model was shown, from its text alone. What is not recognised stays text.

const cell = (name) => () => svg("rect", { class: name, width: 1, height: 1 });
const disc = (name, r) => () => svg("circle", { class: name, cx: 0.5, cy: 0.5, r });
const box = (name) => () => svg("path", { class: name, d: "M.14 .14h.72v.72h-.72zM.14 .14l.72 .72M.86 .14l-.72 .72" });
const flag = () => svg("path", { class: "goal", d: "M.3 .84V.16l.48 .2-.48 .2" });
const eyes = () => [0.41, 0.59].map((cx) => svg("circle", { class: "eye", cx, cy: 0.45, r: 0.045 }));
const you = (r) => () => [disc("you", r)(), eyes()];

// By the meanings in a prompt's legend: what is drawn on the ground.
const SPRITES = new Map(Object.entries({
  "wall": [cell("wall")], "floor": [], "ice": [],
  "target": [disc("target", 0.22)], "box": [box("box")], "box on a target": [box("box placed")],
  "you": [you(0.3)], "you on a target": [disc("target", 0.4), you(0.28)],
  "hole": [disc("hole", 0.38)], "you in a hole": [disc("hole", 0.38), you(0.2)],
  "goal": [flag], "you on the goal": [disc("goal", 0.42), you(0.28)],
}));

// "Symbols: # wall, _ floor." as a map from symbol to meaning, if we can draw them all.
function legendOf(prompt) {
  const line = /^Symbols: (.*)\.$/m.exec(prompt)?.[1] ?? "";
  const legend = new Map([...line.matchAll(/(\S) ([a-z ]+)(?:, |$)/gu)].map((match) => [match[1], match[2]]));
  return legend.size && [...legend.values()].every((meaning) => SPRITES.has(meaning)) ? legend : null;
}

function drawBoard(text, legend) {
  const rows = text.split("\n").map((line) => [...line]).filter((row) => row.length && row.every((mark) => legend.has(mark)));
  if (!rows.length) return null;
  const ground = cell([...legend.values()].includes("ice") ? "ice" : "floor");
  const attributes = { class: "board", role: "img", "aria-label": rows.map((row) => row.join("")).join("\n") };
  return svg("svg", { ...attributes, viewBox: `0 0 ${Math.max(...rows.map((row) => row.length))} ${rows.length}` },
    rows.map((row, y) => row.map((mark, x) =>
      svg("g", { transform: `translate(${x} ${y})` }, ground(), SPRITES.get(legend.get(mark)).map((draw) => draw())))));
}

function drawArms(episode, turn) {
  const names = /^The arms are named (.+) and (.+)\.$/m.exec(episode.prompt)?.slice(1);
  return names && h("div", { class: "arms" }, names.map((name) => {
    const pulled = turn?.actions.includes(name);
    return h("div", { class: pulled ? "arm pulled" : "arm" }, name, h("small", null, pulled ? `paid ${turn.reward}` : "\u00a0"));
  }));
}

function drawShop(text) {
  const page = /^Instruction: \[SEP\] (.*)(?:\nActions: (.*))?/m.exec(text.replace(/[\u2028\u2029]/g, " "));
  if (!page) return null;
  const [wish, ...parts] = page[1].split(" [SEP] ");
  const isLink = (part) => (page[2] ?? "").includes(`click[${part}]`);
  const listing = parts.some((part) => /^Page \d+ \(Total results/.test(part));
  const drawn = [];
  while (parts.length) {
    const part = parts.shift();
    if (listing && isLink(part) && parts[1]?.startsWith("$")) {
      const [title, price] = parts.splice(0, 2);
      drawn.push(h("div", { class: "product" }, h("span", { class: "link" }, part), h("span", null, title), h("b", null, price)));
    } else if (isLink(part) || page[2]?.startsWith("search")) {
      drawn.push(h("span", { class: part === "Buy Now" ? "link buy" : "link" }, part));
    } else {
      const isTitle = parts[0]?.startsWith("Price: ");
      drawn.push(h("div", null, isTitle ? h("b", null, part) : part));
    }
  }
  return h("div", { class: "shop" }, h("div", { class: "wish" }, wish), h("div", { class: "page" }, drawn));
}

const shownAt = (episode, step) => (step ? episode.turns[step - 1].observation : episode.prompt);

// A picture of the environment after so many turns, if its text is one that we can draw.
function drawScene(episode, played) {
  const text = shownAt(episode, played), legend = legendOf(episode.prompt);
  return (legend && drawBoard(text, legend)) || drawArms(episode, episode.turns[played - 1]) || drawShop(text);
}
