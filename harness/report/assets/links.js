// Addresses of single cases: #suite=...&case=...&pipeline=...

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
