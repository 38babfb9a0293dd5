// A transcript beside those it is compared with, and the token at which it diverges from native.

/** Native is held against the golden, and every other pipeline against native. */
function transcriptDiff(item, { text, against }, pipeline) {
  const [baseline, name, diffs] =
    pipeline === "native" ? ["golden", "the golden", item.nativeAgainst] : ["native", "native", against];
  if (diffs[baseline]) return diffBox("div.diff", `Against ${name}`, [baseline, pipeline], diffs[baseline]);
  return [
    html("div.diff", {}, textLine(pipeline, [text])),
    baseline in diffs && html("p.links", {}, html("span", {}, statusMark("pass"), `Same text as ${name}`)),
  ];
}

function ownErrors(item) {
  const human = "source" in item ? "the human translation" : "the human transcript";
  if (!item.nativeAgainst.human) return html("p.muted", {}, `None: native has the same words as ${human}.`);
  const title = `Native against ${human}. No export caused these.`;
  return diffBox("div.diff.own-errors", title, ["human", "native"], item.nativeAgainst.human);
}

function diffBox(name, title, [baseline, pipeline], [removed, added]) {
  return html(name, {}, html("h4", {}, title), textLine(baseline, removed, "del"), textLine(pipeline, added, "ins"));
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
