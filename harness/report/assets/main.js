// Reads the case data, starts the page, and keeps the case view in step with the address.

/** A large report holds its data compressed. */
async function readSuites() {
  const { type, textContent } = document.getElementById("case-data");
  if (type === "application/json") return JSON.parse(textContent);
  const bytes = fromBase64(textContent);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"))).json();
}

function start(suites) {
  const matrix = suites.some((suite) => suite.cases.length) && new Matrix(document.getElementById("cases"), suites);
  const dialog = html("dialog", { "aria-labelledby": "case-title" });
  const close = () => dialog.close();
  let view;

  function followAddress() {
    if (matrix) matrix.setFilters(addressedFilters());
    const addressed = addressedCase(suites);
    if (!addressed) return close();
    const focused = document.activeElement.id;
    // Another pipeline of the same case leaves the player alone, so that the audio goes on.
    if (!view || view.item !== addressed.item) {
      playback.stop();
      view = addressed.item && new CaseView(addressed, close);
      fill(dialog, view ? view.element : unknownCaseView(addressed.problem, close));
      dialog.scrollTop = 0;
    }
    view?.show(addressed, matrix.neighbours(addressed));
    if (!dialog.open) dialog.showModal();
    else (document.getElementById(focused) ?? document.getElementById("close-case")).focus({ preventScroll: true });
    revealFirstDifferences(dialog);
  }

  dialog.addEventListener("close", () => {
    // The event is queued, so another case may have opened since.
    if (dialog.open) return;
    playback.stop();
    view = undefined;
    fill(dialog);
    if (addressedCase(suites)) history.pushState(null, "", withFilters(""));
  });
  closeOnBackdrop(dialog);
  addEventListener("click", keepFiltersOnClick);
  addEventListener("hashchange", followAddress);
  document.body.append(dialog);
  followAddress();
}

/** A drag that selects text also ends in a click on the dialog, as does one on its scroll bar. */
function closeOnBackdrop(dialog) {
  const isOutside = ({ target, clientX }) => target === dialog && clientX < dialog.getBoundingClientRect().left;
  let beganOutside = false;
  dialog.addEventListener("pointerdown", (event) => (beganOutside = isOutside(event)));
  dialog.addEventListener("click", (event) => beganOutside && isOutside(event) && dialog.close());
}

function openSectionsForPrint() {
  const closed = [...document.querySelectorAll("details:not([open])")];
  for (const section of closed) section.open = true;
  addEventListener("afterprint", () => closed.forEach((section) => (section.open = false)), { once: true });
}

for (const holder of document.querySelectorAll("[data-site-plot]")) fill(holder, sitePlot(JSON.parse(holder.dataset.sitePlot)));
addEventListener("beforeprint", openSectionsForPrint);
readSuites().then(start);
