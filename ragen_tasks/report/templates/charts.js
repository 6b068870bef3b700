// Scores as bars and curves.

function gauge({ success, floor, ceiling }) {
  const at = (name, share) => share != null && h("i", { class: name, style: `left: ${100 * share}%` });
  return h("div", { class: "gauge", "aria-hidden": true },
    success && h("i", { class: "fill", style: `width: ${100 * success.mean}%` }),
    at("floor", floor), at("ceiling", ceiling),
    success?.low != null &&
      h("i", { class: "whisker", style: `left: ${100 * success.low}%; width: ${100 * (success.high - success.low)}%` }));
}

// A row that filters the episodes when clicked. Each of `bars` has what `gauge` takes, a colour and a text.
function barRow(label, bars, pressed, onclick) {
  return h("button", { class: "bars", "aria-pressed": String(pressed), "data-key": label, onclick },
    h("span", null, label),
    h("div", null, bars.map((bar) => h("div", { class: `ranged ${bar.colour}` }, gauge(bar), h("small", null, bar.text)))));
}

// Success by training step: a line for each split of each training run.
function curve(runs, chosen, choose) {
  const staged = runs.filter((run) => run.stage && run.success);
  if (staged.length < 2) return null;
  const [width, height, left, bottom] = [1100, 200, 36, 22];
  const last = Math.max(1, ...staged.map((run) => run.stage.step));
  const x = (step) => left + (step / last) * (width - left - 30);
  const y = (share) => 8 + (1 - share) * (height - bottom - 8);
  const names = [...new Set(staged.map((run) => run.stage.run))];
  const colour = (name) => ["run-a", "run-b"][names.indexOf(name)] ?? "run-other";
  const lines = names.flatMap((name) => ["train", "validation"].map((split) => {
    const points = staged.filter((run) => run.stage.run === name && run.stage.split === split);
    return svg("g", { class: `${split} ${colour(name)}` },
      svg("polyline", { points: points.map((run) => `${x(run.stage.step)},${y(run.success.mean)}`).join(" ") }),
      points.map((run) => svg("circle", {
        cx: x(run.stage.step), cy: y(run.success.mean), r: split === "train" ? 3 : 5,
        class: chosen.includes(run) && "chosen", onclick: () => choose(run),
      }, svg("title", null, `${run.name}: ${percent(run.success.mean)}%`))));
  }));
  const steps = new Set([0, 1, 2, 3, 4].map((quarter) => Math.round((last * quarter) / 4)));
  return [
    svg("svg", { class: "curve", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "Success by step" },
      [0, 0.25, 0.5, 0.75, 1].map((share) => [
        svg("line", { x1: left, x2: width, y1: y(share), y2: y(share) }),
        svg("text", { x: left - 8, y: y(share) + 4, "text-anchor": "end" }, 100 * share)]),
      [...steps].map((step) => svg("text", { x: x(step), y: height - 4, "text-anchor": "middle" }, `step ${step}`)),
      lines),
    h("p", { class: "key" }, names.map((name) => h("span", { class: colour(name) }, h("span", { class: "dot" }), name)),
      "Strong: validation. Faint: training batches. Click a point to open it."),
  ];
}
