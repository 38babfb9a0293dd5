// The view of one case, as one pipeline ran it.

class CaseView {
  #suite;
  #audio;
  #steps = html("span.steps", {});
  #pipeline = html("div.spaced", {});

  constructor({ suite, item }, close) {
    const player = item.preview && audioPlayer(item.preview);
    const facts = [suite.name, item.probe && "probe", item.language, item.length].filter(Boolean);
    this.#suite = suite;
    this.#audio = player?.querySelector("audio");
    this.#audio?.addEventListener("play", () => playback.stop());
    this.item = item;
    this.element = html(
      "div.case.spaced",
      {},
      html("header", {}, this.#steps, copyLinkButton(), closeButton(close)),
      html("h2", { id: "case-title" }, item.id, " ", html("small", {}, facts.join(" · "))),
      item.description && html("p", {}, item.description),
      player,
      "source" in item && html("div.diff", {}, textLine("source", [item.source])),
      this.#pipeline,
      item.savedInput && titled("Saved input", html("p", {}, html("code", {}, item.savedInput), " in the report's folder")),
      item.rerun && titled("Run only this case", rerunCommand(item.rerun, suite.rerunFolder)),
    );
  }

  /** Draws the part that depends on the pipeline. */
  show({ column, unknownPipeline }, { previous, next }) {
    const [suite, item] = [this.#suite, this.item];
    fill(this.#steps, stepLink(previous, "Previous", "previous-case"), stepLink(next, "Next", "next-case"));
    fill(
      this.#pipeline,
      unknownPipeline && html("p.finding.error", { role: "alert" }, `This suite has no pipeline “${unknownPipeline}”.`),
      pipelineTabs(suite, item, column),
      item.outcomes[column]
        ? outcomeView(suite, item, column, this.#audio)
        : html("p.muted", {}, `${suite.pipelines[column]} did not run this case.`),
    );
  }
}

function unknownCaseView(problem, close) {
  return html(
    "div.case.spaced",
    {},
    html("header", {}, html("span.steps", {}), closeButton(close)),
    html("h2", { id: "case-title" }, problem),
    html("p", {}, "The link may be from another run. Close this to see the cases that ran."),
  );
}

function closeButton(close) {
  return html("button", { id: "close-case", onclick: close, autofocus: "" }, "Close");
}

/** With nowhere to go it keeps its place and its focus, so that one more click or Enter does nothing. */
function stepLink(address, label, id) {
  const state = address ? { href: address } : { role: "link", "aria-disabled": true, tabindex: 0 };
  return html("a.button", { id, ...state }, label);
}

function pipelineTabs(suite, item, column) {
  const tabs = suite.pipelines.map((pipeline, index) => {
    const link = { id: `tab-${index}`, href: caseAddress(suite, item, pipeline), "aria-current": index === column };
    return item.outcomes[index] && html("a", link, statusMark(item.outcomes[index].status), pipeline);
  });
  return html("nav.tabs", { "aria-label": "Pipelines" }, tabs);
}

function outcomeView(suite, item, column, audio) {
  const [pipeline, outcome] = [suite.pipelines[column], item.outcomes[column]];
  const transcript = item.transcripts[outcome.transcript];
  const advice = suite.advice[outcome.finding];
  const nativeErrors = pipeline !== "native" && item.outcomes[suite.pipelines.indexOf("native")]?.wordErrors;
  return [
    outcome.message && outcomeMessage(outcome),
    advice && titled("What to look at", html("pre.advice", {}, advice)),
    document.querySelector(`#finding-${outcome.finding} .site`)?.cloneNode(true),
    figures({
      "failed stage": outcome.stage,
      step: outcome.step,
      "largest logit error": outcome.error,
      tolerance: outcome.tolerance,
      "adapter strength of this pipeline (1 is all, 0 none)": suite.adapterStrengths[column] ?? undefined,
      "word errors": outcome.wordErrors && outcome.wordErrors + (nativeErrors ? ` (native: ${nativeErrors})` : ""),
      "stopped by": outcome.stop,
    }),
    item.segments && titled("Segments", segmentsView(item, outcome, pipeline, audio)),
    transcript && titled("Transcript", transcriptDiff(item, transcript, pipeline)),
    outcome.divergence && titled("First differing token", firstDifferingToken(outcome.divergence, pipeline)),
    outcome.plot && titled("Logit error by step", errorPlot(outcome)),
    outcome.stageErrors && titled("Error at each stage", figures(outcome.stageErrors, outcome.stage)),
    "human" in item.nativeAgainst && titled("The trained model's own errors", ownErrors(item)),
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

function rerunCommand(command, folder) {
  const code = html("code", {}, command);
  const where = folder
    ? ["Run it in ", html("code", {}, folder), ", or in your copy of that folder. It leaves this report as it is."]
    : "Run it in the folder where the check was run.";
  return [
    html("p.rerun-folder", {}, where),
    html("div.command", {}, code, copyButton("Copy", () => command, () => getSelection().selectAllChildren(code))),
  ];
}
