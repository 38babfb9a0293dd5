// Starts the page, and keeps the case view in step with the address.

function start(suites) {
  if (!suites.some((suite) => suite.cases.length)) return;
  const matrix = new Matrix(document.getElementById("cases"), suites);
  const dialog = html("dialog", { "aria-labelledby": "case-title" });

  function followAddress() {
    const addressed = addressedCase(suites);
    if (!addressed) return dialog.close();
    const focused = document.activeElement.id;
    fill(dialog, caseView(addressed, matrix.neighbours(addressed), () => dialog.close()));
    if (dialog.open) (document.getElementById(focused) ?? document.getElementById("close-case")).focus();
    else dialog.showModal();
  }

  dialog.addEventListener("close", () => {
    // The event is queued, so another case may have opened since.
    if (dialog.open) return;
    fill(dialog);
    if (addressedCase(suites)) history.pushState(null, "", location.pathname + location.search);
  });
  dialog.addEventListener("click", (event) => event.target === dialog && dialog.close());
  addEventListener("hashchange", followAddress);
  document.body.append(dialog);
  followAddress();
}

readSuites().then(start);
