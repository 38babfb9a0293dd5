// The view of one case, as one pipeline ran it.

function caseView({ suite, item, column }, neighbours, close) {
  const pipeline = suite.pipelines[column];
  const outcome = item.outcomes[column];
  const strength = suite.adapterStrengths[column] ?? undefined;
  const player = item.preview && audioPlayer(item.preview);
  const segments = item.segments && outcome && segmentsView(item, outcome, pipeline, player?.querySelector("audio"));
  return html(
    "div.case",
    {},
    caseHeader(suite, item, neighbours, close),
    item.description && html("p", {}, item.description),
    player,
    "source" in item && html("div.diff", {}, textLine("source", [item.source])),
    pipelineTabs(suite, item, column),
    outcome ? outcomeView(item, outcome, pipeline, strength, segments) : html("p.muted", {}, `${pipeline} did not run this case.`),
    item.savedInput && titled("Saved input", html("p", {}, html("code", {}, item.savedInput), " in the report's folder")),
    item.rerun && titled("Run only this case", copyable(item.rerun)),
  );
}

function caseHeader(suite, item, { previous, next }, close) {
  const facts = [suite.name, item.probe && "probe", item.language, item.length].filter(Boolean);
  const step = (target, label, id) => target && html("a.button", { id, href: caseAddress(suite, target) }, label);
  return html(
    "header",
    {},
    html("h2", { id: "case-title" }, item.id, " ", html("small", {}, facts.join(" · "))),
    step(previous, "Previous", "previous-case"),
    step(next, "Next", "next-case"),
    html("button", { id: "close-case", onclick: close, autofocus: "" }, "Close"),
  );
}

function pipelineTabs(suite, item, column) {
  const tabs = suite.pipelines.map((pipeline, index) => {
    const link = { id: `tab-${index}`, href: caseAddress(suite, item, pipeline), "aria-current": index === column };
    return item.outcomes[index] && html("a", link, statusMark(item.outcomes[index].status), pipeline);
  });
  return html("nav.tabs", { "aria-label": "Pipelines" }, tabs);
}

function outcomeView(item, outcome, pipeline, strength, segments) {
  const transcript = item.transcripts[outcome.transcript];
  return [
    outcome.message && outcomeMessage(outcome),
    figures({
      "failed stage": outcome.stage,
      step: outcome.step,
      "largest logit error": outcome.error,
      tolerance: outcome.tolerance,
      "adapter strength of this pipeline (1 is all, 0 none)": strength,
      "word errors": outcome.wordErrors,
      "stopped by": outcome.stop,
    }),
    segments && titled("Segments", segments),
    transcript && titled("Transcript", transcriptDiffs(transcript, pipeline)),
    outcome.divergence && titled("First differing token", firstDifferingToken(outcome.divergence, pipeline)),
    outcome.plot && titled("Logit error by step", errorPlot(outcome)),
    outcome.stageErrors && titled("Error at each stage", figures(outcome.stageErrors, outcome.stage)),
  ];
}

function outcomeMessage({ status, message }) {
  const [cause, ...evidence] = message.trimEnd().split("\n");
  const style = status === "fail" ? "div.finding.fail" : "div.finding";
  return html(style, {}, html("h3", {}, cause), evidence.length && html("pre", {}, evidence.join("\n")));
}

function figures(values, failedName) {
  const entries = Object.entries(values).filter(([, value]) => value !== undefined);
  const figure = ([name, value]) =>
    html("div", {}, html("dt", {}, name), html("dd", {}, name === failedName && statusMark("fail"), `${value}`));
  return entries.length && html("dl.figures", {}, entries.map(figure));
}

function titled(title, content) {
  return html("section", {}, html("h3", {}, title), content);
}

function copyable(command) {
  const code = html("code", {}, command);
  const button = html("button", { "aria-live": "polite" }, "Copy");
  button.addEventListener("click", async () => {
    getSelection().selectAllChildren(code);
    try {
      await navigator.clipboard.writeText(command);
      button.textContent = "Copied";
    } catch {
      button.textContent = "Selected";
    }
  });
  return html("div.command", {}, code, button);
}
