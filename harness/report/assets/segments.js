// Native's segments beside a pipeline's. A segment is [start, end, text or runs], in hundredths of a second.

/** `audio` is the case's player, if it has one. */
function segmentsView(item, outcome, pipeline, audio) {
  const paired = pipeline !== "native" && "segmentRows" in outcome;
  const names = paired ? ["native", pipeline] : ["native"];
  const play = audio && segmentPlayer(item.preview, audio);
  const rows = (item.segmentRows[outcome.segmentRows] ?? [...item.segments.keys()]).map((row) => {
    if (Array.isArray(row)) return segmentRow("tr.differs", row, play);
    const [start, end, text] = item.segments[row];
    return segmentRow("tr", names.map(() => [[start, end, [text]]]), play);
  });
  const header = html("thead", {}, html("tr", {}, names.map((name) => html("th", {}, name))));
  const box = html("div.scroll.segments", {}, html("table", {}, header, html("tbody", {}, rows)));
  if (play) walkByArrows(box);

  let summary = `${rows.length} ${rows.length === 1 ? "segment" : "segments"}`;
  if (paired) summary = differenceSummary(box, rows.length);
  else if (pipeline !== "native") summary = `${pipeline} gave no segments.`;
  const hint = play ? "Click a segment to play it." : "The report has no audio for this clip.";
  return [html("p.links.segment-tools", {}, summary, html("span.muted", {}, hint)), box];
}

function differenceSummary(box, total) {
  const differing = [...box.querySelectorAll(".differs")];
  if (!differing.length) return html("span", {}, statusMark("pass"), "Same segments as native");
  const next = () => showRow(box, differing[differing.indexOf(box.querySelector(".current")) + 1] ?? differing[0]);
  const only = differing.length === 1;
  const tally = `${differing.length} of ${total} ${total === 1 ? "row" : "rows"} ${only ? "differs" : "differ"}`;
  return [
    html("span", {}, statusMark("fail"), tally),
    html("button", { onclick: () => showRow(box, differing[0]) }, "First difference"),
    !only && html("button", { onclick: next }, "Next difference"),
  ];
}

function segmentRow(name, sides, play) {
  const cell = (segments, side) => {
    const other = sides.at(side - 1);
    return html("td", {}, segments.map((segment) => segmentBox(segment, other, side ? "ins" : "del", play)));
  };
  return html(name, {}, sides.map(cell));
}

/** A time is marked when no segment on the row's other side starts, or ends, then. */
function segmentBox(segment, otherSide, changeTag, play) {
  const [start, end, runs] = segment;
  const time = (edge) => {
    const shown = clockTime(segment[edge]);
    return otherSide.some((other) => other[edge] === segment[edge]) ? shown : html(changeTag, {}, shown);
  };
  const content = [
    html("span.times", {}, time(0), " – ", time(1)),
    html("span.words", { dir: "auto" }, markedText(runs, changeTag)),
  ];
  if (!play || start === null || end === null) return html("div.segment", {}, content);
  const onclick = (event) => play(event.currentTarget, Math.max(start, 0) / 100, end / 100);
  return html("button.segment", { tabindex: -1, onclick }, content);
}

function clockTime(hundredths) {
  if (hundredths === null) return "not finite";
  const size = Math.abs(hundredths);
  const [hours, minutes] = [Math.floor(size / 360000), Math.floor(size / 6000) % 60];
  const seconds = ((size % 6000) / 100).toFixed(2).padStart(5, "0");
  return `${hundredths < 0 ? "-" : ""}${hours ? `${hours}:${`${minutes}`.padStart(2, "0")}` : minutes}:${seconds}`;
}

/** The case's player moves to the segment, and falls silent. */
function segmentPlayer(preview, audio) {
  return (button, start, end) => {
    audio.pause();
    audio.currentTime = start;
    playback.toggle(button, preview, start, end);
  };
}

/** The table is one tab stop, not thousands. */
function walkByArrows(box) {
  setTabStop(box, box.querySelector("button"));
  box.addEventListener("focusin", ({ target }) => target.matches("button") && setTabStop(box, target));
  box.addEventListener("keydown", (event) => {
    const cell = event.target.closest("td");
    if (!cell || !event.key.startsWith("Arrow") || event.altKey || event.metaKey) return;
    const column = [...box.querySelectorAll(`td:nth-child(${cell.cellIndex + 1}) button`)];
    const index = column.indexOf(event.target);
    const targets = {
      ArrowUp: column[index - 1],
      ArrowDown: column[index + 1],
      ArrowLeft: cell.previousSibling?.querySelector("button"),
      ArrowRight: cell.nextSibling?.querySelector("button"),
    };
    targets[event.key]?.focus();
    event.preventDefault();
  });
}

function setTabStop(box, button) {
  if (!button) return;
  box.querySelector("[tabindex='0']")?.setAttribute("tabindex", -1);
  button.tabIndex = 0;
}

function showRow(box, row) {
  box.querySelector(".current")?.classList.remove("current");
  row.classList.add("current");
  setTabStop(box, row.querySelector("button"));
  scrollWithin(box, row);
}

/** Leaves the dialog where it is, which scrollIntoView would not. */
function scrollWithin(box, element) {
  box.scrollTop += element.getBoundingClientRect().top - box.getBoundingClientRect().top - box.clientHeight / 3;
}

/** Needs the view to be laid out. */
function revealFirstDifferences(view) {
  const box = view.querySelector(".segments");
  if (!box) return;
  const row = box.querySelector(".differs");
  if (row) showRow(box, row);
  for (const text of view.querySelectorAll(".line p")) scrollWithin(text, text.querySelector("del, ins") ?? text);
}
