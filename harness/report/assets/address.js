// The page's address holds the open case and the filters, so that Back, a reload and a link restore both:
// #suite=...&case=...&pipeline=...&filter.search=...
// All of it is in the fragment, because a report's query may be a signature that must not change.

const FILTER_PREFIX = "filter.";

function caseAddress(suite, item, pipeline) {
  const parts = { suite: suite.name, case: item.id, ...(pipeline && { pipeline }) };
  return `#${new URLSearchParams(parts)}`;
}

function addressParts(address = location.hash) {
  return new URLSearchParams(address.slice(1));
}

function addressedFilters() {
  const entries = [...addressParts()].filter(([key]) => key.startsWith(FILTER_PREFIX));
  return Object.fromEntries(entries.map(([key, value]) => [key.slice(FILTER_PREFIX.length), value]));
}

/** A whole URL. `address` names a case, or is empty. */
function withFilters(address, filters = addressedFilters()) {
  const parts = addressParts(address);
  for (const [name, value] of Object.entries(filters)) if (value) parts.set(FILTER_PREFIX + name, value);
  return Object.assign(new URL(location), { hash: `${parts}` }).href;
}

/** What the address asks for: nothing, a case, or a `problem`. With no pipeline named, the first that failed. */
function addressedCase(suites) {
  const [suiteName, id, pipeline] = ["suite", "case", "pipeline"].map((key) => addressParts().get(key));
  if (id === null) return null;
  const named = suites.filter(({ name }) => !suiteName || name === suiteName);
  const suite = named.find(({ cases }) => cases.some((item) => item.id === id));
  if (!suite) return { problem: `This report has no case “${id}”${suiteName ? ` in a suite “${suiteName}”` : ""}.` };
  const item = suite.cases.find((item) => item.id === id);
  const asked = suite.pipelines.indexOf(pipeline);
  const column = [
    asked,
    item.outcomes.findIndex((outcome) => outcome?.status === "fail"),
    item.outcomes.findLastIndex((outcome) => outcome?.plot),
    item.outcomes.findIndex(Boolean),
    0,
  ].find((index) => index >= 0);
  return { suite, item, column, unknownPipeline: asked < 0 && pipeline };
}

/** Links to cases are written without the filters, which a plain click must not lose. */
function keepFiltersOnClick(event) {
  const address = event.target.closest("a[href^='#']")?.getAttribute("href");
  if (!address || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  location.assign(withFilters(address));
}

function copyLinkButton() {
  return copyButton("Copy link", () => location.href, (link) => prompt("Copy this link:", link));
}

/** Browsers keep the clipboard from pages served over plain HTTP, and then `byHand` is given the text. */
function copyButton(label, text, byHand) {
  const button = html("button.copy", { type: "button", "aria-live": "polite" }, label);
  button.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(text());
    } catch {
      return byHand(text());
    }
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = label), 2000);
  });
  return button;
}
