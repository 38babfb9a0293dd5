// A transcript beside those it is compared with, and the token at which it diverges from native.

const BASELINES = {
  native: { name: "native", same: "Same text as native" },
  golden: { name: "the golden", same: "Same text as the golden" },
  reference: { name: "the reference text", same: "Same words as the reference text" },
};

function transcriptDiffs({ text, against }, pipeline) {
  const baselines = Object.keys(against).filter((baseline) => baseline !== pipeline || pipeline !== "native");
  // The golden usually is native's text, and one diff then serves both.
  const diffs = new Map();
  for (const baseline of baselines.filter((baseline) => against[baseline])) {
    const key = JSON.stringify(against[baseline]);
    diffs.set(key, [...(diffs.get(key) ?? []), baseline]);
  }
  const agreement = (baseline) => html("span", {}, statusMark("pass"), BASELINES[baseline].same);
  return [
    [...diffs.values()].map((alike) => diffBox(alike, against[alike[0]], pipeline)),
    !diffs.size && html("div.diff", {}, textLine(pipeline, [text])),
    html("p.links", {}, baselines.filter((baseline) => !against[baseline]).map(agreement)),
  ];
}

function diffBox(baselines, [removed, added], pipeline) {
  return html(
    "div.diff",
    {},
    html("h4", {}, `Against ${baselines.map((baseline) => BASELINES[baseline].name).join(" and ")}`),
    textLine(baselines[0], removed, "del"),
    textLine(pipeline, added, "ins"),
  );
}

function textLine(label, runs, changeTag) {
  return html("div.line", {}, html("span.muted", {}, label), html("p", { dir: "auto" }, markedText(runs, changeTag)));
}

/** Runs at odd indices are the changed ones. */
function markedText(runs, changeTag) {
  const pieces = runs.map((run, index) => (index % 2 ? html(changeTag, {}, run) : run));
  return runs.some(Boolean) ? pieces : html("em.muted", {}, "empty");
}

function firstDifferingToken({ step, after, gap, native, candidate }, pipeline) {
  const position = after ? ["after ", html("q", { dir: "auto" }, after)] : "before any text";
  return [
    html("p", {}, `At step ${step}, `, position, `. Native scored the two tokens ${gap} apart.`),
    html("div.pair", {}, topChoices("native", native), topChoices(pipeline, candidate)),
  ];
}

function topChoices(pipeline, choices) {
  const rows = choices.map(({ id, token, logit }) =>
    html(
      "tr",
      {},
      html("td", {}, html("code.token", { dir: "auto" }, JSON.stringify(token))),
      html("td.number", {}, `${id}`),
      html("td.number", {}, logit),
    ),
  );
  const header = html("tr", {}, html("th", {}, pipeline), html("th.number", {}, "id"), html("th.number", {}, "logit"));
  return html("div.scroll", {}, html("table.choices", {}, html("thead", {}, header), html("tbody", {}, rows)));
}
