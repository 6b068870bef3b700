// Scores as bars and curves.

function gauge({ success, floor, ceiling }) {
  const at = (name, share) => share != null && h("i", { class: name, style: `left: ${100 * share}%` });
  return h("div", { class: "gauge", "aria-hidden": true },
    success && h("i", { class: "fill", style: `width: ${100 * success.mean}%` }),
    at("floor", floor), at("ceiling", ceiling),
    success?.low != null &&
      h("i", { class: "whisker", style: `left: ${100 * success.low}%; width: ${100 * (success.high - success.low)}%` }));
}

// Axes for shares against numbers from 0. They are in pixels, so that labels keep their size on a phone.
function axes(width, most, tickText) {
  const [height, left, bottom] = [200, 32, 22], rough = Math.max(most, 1) / Math.max(2, Math.floor(width / 130));
  const power = 10 ** Math.floor(Math.log10(rough)), gap = Math.max(1, [1, 2, 5, 10].find((n) => n * power >= rough) * power);
  const x = (value) => left + (value / Math.max(most, 1)) * (width - left - 28);
  const y = (share) => 8 + (1 - share) * (height - bottom - 8);
  const grid = [
    [0, 0.25, 0.5, 0.75, 1].map((share) => [
      svg("line", { x1: left, x2: width, y1: y(share), y2: y(share) }),
      svg("text", { x: left - 8, y: y(share) + 4, "text-anchor": "end" }, 100 * share)]),
    Array.from({ length: Math.floor(most / gap) + 1 }, (_, n) =>
      svg("text", { x: x(n * gap), y: height - 4, "text-anchor": "middle" }, tickText(n * gap))),
  ];
  const chart = (name, label, marks) => svg("svg", { class: `chart ${name}`, width, height, role: "img", "aria-label": label }, grid, marks);
  return { x, y, chart };
}

// Success by training step: a line for each split of each training run, in the colour that the table gives that run.
function curve(runs, width, choose) {
  const staged = runs.filter((run) => run.stage && run.success);
  if (staged.length < 2) return null;
  const { x, y, chart } = axes(width, Math.max(...staged.map((run) => run.stage.step)), (step) => `step ${step}`);
  const names = distinct(staged.map((run) => run.stage.run));
  const colour = (name) => colourOf(view.shown.find((run) => run.stage?.run === name));
  const lines = names.flatMap((name) => ["train", "validation"].map((split) => {
    const points = staged.filter((run) => run.stage.run === name && run.stage.split === split);
    return svg("g", { class: `${split} ${colour(name)}` },
      svg("polyline", { points: points.map((run) => `${x(run.stage.step)},${y(run.success.mean)}`).join(" ") }),
      points.map((run) => svg("circle", {
        cx: x(run.stage.step), cy: y(run.success.mean), r: split === "train" ? 4 : 6,
        class: view.shown.includes(run) && `chosen ${colourOf(run)}`, onclick: () => choose(run),
      }, svg("title", null, `${run.name}: ${percent(run.success.mean)}%`))));
  }));
  lines.sort((one, other) => Boolean(one.querySelector(".chosen")) - Boolean(other.querySelector(".chosen")));  // those on top
  return [
    chart("curve", "Success by step", lines),
    h("p", { class: "key" }, names.map((name) => h("span", { class: colour(name) }, h("span", { class: "dot" }), name)),
      "Strong: validation. Faint: training batches. Click a point to open it."),
  ];
}

function scatter(width, across, up, points) {
  const { x, y, chart } = axes(width, 1.05 * Math.max(...points.map((point) => point.x)), (value) => value.toLocaleString("en"));
  const title = `${up} against ${across.toLowerCase()}`;
  return h("figure", null, h("figcaption", null, h("small", null, title)), chart("scatter", title, points.map((point) =>
    svg("circle", { cx: x(point.x), cy: y(point.y), r: 6, class: `${point.colour} ${point.chosen ? "chosen" : ""}` }, svg("title", null, point.name)))));
}
