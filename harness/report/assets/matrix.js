// The table of cases by pipeline, with its search and filters.

const FIRST_ROWS = 15;
const MORE_ROWS = 200;

class Matrix {
  #suites;
  #form;
  #tables = html("div", {});
  #listed = new Map();
  #drawnWith;

  constructor(container, suites) {
    this.#suites = suites;
    this.#form = filterForm(suites);
    this.#form.addEventListener("input", () => {
      this.#draw();
      history.replaceState(null, "", withFilters("", this.#filters));
    });
    addEventListener("beforeprint", () => this.#draw(Math.max(MORE_ROWS, container.querySelectorAll("tr").length)));
    const legend = html("small", {}, "A pass shows its largest logit error; a failure, its stage.");
    fill(container, html("h2", {}, "Cases ", legend), this.#form, this.#tables);
  }

  get #filters() {
    return Object.fromEntries(new FormData(this.#form));
  }

  setFilters(filters) {
    for (const field of this.#form.querySelectorAll("[name]")) {
      if (field.type === "checkbox") field.checked = field.name in filters;
      else field.value = filters[field.name] ?? "";
      // The address may be from a run that had other choices.
      if (field.selectedIndex < 0) field.value = "";
    }
    if (JSON.stringify(this.#filters) !== this.#drawnWith) this.#draw();
  }

  /** The addresses of the cases listed before and after this one, under the current filters. */
  neighbours({ suite, item }) {
    const listed = this.#listed.get(suite);
    const index = listed.indexOf(item);
    const address = (other) => other && caseAddress(suite, other, this.#filters.pipeline);
    return index < 0 ? {} : { previous: address(listed[index - 1]), next: address(listed[index + 1]) };
  }

  #draw(rows = FIRST_ROWS) {
    const filters = this.#filters;
    this.#drawnWith = JSON.stringify(filters);
    const tables = this.#suites.map((suite) => {
      const columns = [...suite.pipelines.keys()].filter(
        (column) => !filters.pipeline || suite.pipelines[column] === filters.pipeline,
      );
      const listed = matchingCases(suite, columns, filters);
      this.#listed.set(suite, listed);
      return [this.#suites.length > 1 && html("h3", {}, suite.name), caseTable(suite, columns, listed, rows)];
    });
    fill(this.#tables, tables);
  }
}

function filterForm(suites) {
  const cases = suites.flatMap((suite) => suite.cases);
  const choice = (name, values) => {
    const options = [...new Set(values)].filter(Boolean).map((value) => html("option", { value }, value));
    const all = html("option", { value: "" }, `All ${name}s`);
    return options.length && html("select", { name, "aria-label": `Filter by ${name}` }, all, options);
  };
  const hint = "Search names and transcripts";
  return html(
    "form.filters",
    { role: "search", autocomplete: "off", onsubmit: (event) => event.preventDefault() },
    html("input", { type: "search", name: "search", placeholder: hint, "aria-label": hint }),
    choice("pipeline", suites.flatMap((suite) => suite.pipelines)),
    choice("language", cases.map((item) => item.language).sort()),
    choice("stage", cases.flatMap((item) => item.outcomes.map((outcome) => outcome?.stage))),
    html("label", {}, html("input", { type: "checkbox", name: "failing" }), " Failures only"),
    copyLinkButton(),
  );
}

/** Failures come first, and among them those whose text changed. */
function matchingCases(suite, columns, { search, language, stage, failing }) {
  const words = folded(search).split(/\s+/).filter(Boolean);
  const [changed, failed, passed] = [[], [], []];
  for (const item of suite.cases) {
    const outcomes = columns.map((column) => item.outcomes[column]).filter(Boolean);
    if (!outcomes.length || (language && item.language !== language)) continue;
    if (stage && !outcomes.some((outcome) => outcome.stage === stage)) continue;
    if (!words.every((word) => searchableText(item).includes(word))) continue;
    const failures = outcomes.filter(({ status }) => status === "fail");
    if (failures.some(({ transcript }) => item.transcripts[transcript]?.against.native)) changed.push(item);
    else if (failures.length) failed.push(item);
    else if (!failing) passed.push(item);
  }
  return [...changed, ...failed, ...passed];
}

function searchableText(item) {
  const texts = item.transcripts.map(({ text }) => text);
  item.searchable ??= folded([item.id, item.description, item.source, item.human, ...texts].join("\n"));
  return item.searchable;
}

/** What people type for the characters that Unicode does not take apart. */
const TYPED_AS = Object.entries({
  "'": "‘’‚ʼʻ`′", '"': "“”„«»", "-": "‐‑–—−",
  ae: "æ", oe: "œ", ss: "ß", o: "ø", l: "ł", d: "đð", i: "ı", σ: "ς",
}).map(([typed, characters]) => [new RegExp(`[${characters}]`, "g"), typed]);

/** Ignores case, accents and typography. The marks that are vowels, as in Hindi, stay. */
function folded(text) {
  // Alone, ´ would be taken apart into a space and an accent.
  const bare = text.replaceAll("´", "'").normalize("NFKD").toLowerCase().replace(/(?=\p{Diacritic})\p{M}/gu, "");
  return TYPED_AS.reduce((done, [pattern, typed]) => done.replace(pattern, typed), bare).normalize("NFC");
}

function caseTable(suite, columns, listed, firstRows) {
  if (!listed.length) return html("p.muted", { role: "status" }, "No case matches.");
  const hidden = suite.cases.length - listed.length;
  const body = html("tbody", {});
  const tally = html("span.muted", { role: "status" });
  const more = html("button", {}, "Show more");
  const extend = (amount) => {
    const rows = listed.slice(body.rows.length, body.rows.length + amount).map((item) => caseRow(suite, columns, item));
    body.append(...rows);
    tally.textContent = `Showing ${body.rows.length} of ${listed.length}${hidden ? `; the filters hide ${hidden} more` : ""}`;
    more.hidden = body.rows.length === listed.length;
    return rows;
  };
  more.addEventListener("click", () => extend(MORE_ROWS)[0].querySelector("a").focus());
  extend(firstRows);
  const names = ["case", "language", "text", ...columns.map((column) => suite.pipelines[column])];
  const header = html("thead", {}, html("tr", {}, names.map((name) => html("th", {}, name))));
  return [html("div.scroll", {}, html("table.matrix", {}, header, body)), html("p.links", {}, tally, more)];
}

function caseRow(suite, columns, item) {
  const excerpt = item.transcripts[0]?.text ?? item.description ?? item.source;
  const onlyPipeline = columns.length === 1 && suite.pipelines[columns[0]];
  return html(
    "tr",
    {},
    html("th", { scope: "row" }, html("a", { href: caseAddress(suite, item, onlyPipeline) }, item.id)),
    html("td.muted", {}, item.language),
    html("td.excerpt.muted", { dir: "auto" }, excerpt),
    columns.map((column) => outcomeCell(suite, item, column)),
  );
}

function outcomeCell(suite, item, column) {
  const [pipeline, outcome] = [suite.pipelines[column], item.outcomes[column]];
  if (!outcome) return html("td.outcome.muted", {}, html("span", { "data-label": pipeline }, "not run"));
  const label = { pass: outcome.error, fail: outcome.stage, "not applicable": "n/a" }[outcome.status];
  // One tab stop for each row: the case view has a tab for every pipeline.
  const link = { href: caseAddress(suite, item, pipeline), tabindex: -1, "data-label": pipeline };
  return html(`td.outcome.${STATUS_LOOKS[outcome.status].style}`, {}, html("a", link, statusMark(outcome.status), label));
}
