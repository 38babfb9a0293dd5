// Reads the case data, starts the page, and keeps the case view in step with the address.

/** A large report holds its data compressed. */
async function readSuites() {
  const { type, textContent } = document.getElementById("case-data");
  if (type === "application/json") return JSON.parse(textContent);
  const bytes = fromBase64(textContent);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"))).json();
}

/** #suite=...&case=...&pipeline=... */
function caseAddress(suite, item, pipeline) {
  const parts = { suite: suite.name, case: item.id, ...(pipeline && { pipeline }) };
  return `#${new URLSearchParams(parts)}`;
}

/** The case that the page's address names, if any. With no pipeline named, the first that failed. */
function addressedCase(suites) {
  const parts = new URLSearchParams(location.hash.slice(1));
  const suite = suites.find(({ name }) => name === parts.get("suite"));
  const item = suite?.cases.find(({ id }) => id === parts.get("case"));
  if (!item) return null;
  const named = suite.pipelines.indexOf(parts.get("pipeline"));
  const column = [
    item.outcomes[named] ? named : -1,
    item.outcomes.findIndex((outcome) => outcome?.status === "fail"),
    item.outcomes.findLastIndex((outcome) => outcome?.plot),
    item.outcomes.findIndex(Boolean),
    0,
  ].find((index) => index >= 0);
  return { suite, item, column };
}

function start(suites) {
  if (!suites.some((suite) => suite.cases.length)) return;
  const matrix = new Matrix(document.getElementById("cases"), suites);
  const dialog = html("dialog", { "aria-labelledby": "case-title" });

  function followAddress() {
    const addressed = addressedCase(suites);
    if (!addressed) return dialog.close();
    const focused = document.activeElement.id;
    playback.stop();
    fill(dialog, caseView(addressed, matrix.neighbours(addressed), () => dialog.close()));
    if (dialog.open) (document.getElementById(focused) ?? document.getElementById("close-case")).focus();
    else dialog.showModal();
    revealFirstDifferences(dialog);
  }

  dialog.addEventListener("close", () => {
    // The event is queued, so another case may have opened since.
    if (dialog.open) return;
    playback.stop();
    fill(dialog);
    if (addressedCase(suites)) history.pushState(null, "", location.pathname + location.search);
  });
  dialog.addEventListener("click", (event) => event.target === dialog && dialog.close());
  addEventListener("hashchange", followAddress);
  document.body.append(dialog);
  followAddress();
}

readSuites().then(start);
