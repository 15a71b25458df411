// The list of cases with its filters.

const hasPassed = (code) => code === "PASS" || code === "UNJUDGED";
const passedAll = (codes) => codes.every(hasPassed);
const OUTCOMES = {
  "passed every time": passedAll,
  "did not pass every time": (codes) => !passedAll(codes),
  "passed sometimes": (codes) => codes.some(hasPassed) && !passedAll(codes),
  "never passed": (codes) => !codes.some(hasPassed),
};

// "gold loan" finds gold_loan too.
const searchable = (text) => text.toLowerCase().replace(/[\s_.-]+/g, " ").trim();
const searchTexts = [];
const termsOfSearch = new Map();

// A phrase that some case has is searched for whole, so that an id does not match all that share its words.
function searchTerms(search) {
  if (!termsOfSearch.has(search)) {
    const isPhrase = overview.cases.some((_, index) => searchText(index).includes(search));
    termsOfSearch.set(search, isPhrase ? [search] : search.split(" "));
  }
  return termsOfSearch.get(search);
}

// The system prompt is left out, since every case has its words.
function searchText(index) {
  const ofMessage = ({ reasoning, text, calls }) => [reasoning, [text, calls].map((spans) => spans.map((span) => span.text))];
  const ofTrial = ({ findings, judge, messages }) =>
    [findings.map((finding) => finding.text), judge.map(([, answer]) => answer), messages.map(ofMessage)];
  const ofRun = ({ case_id, domain, axis, expected, trials }) =>
    [case_id, domain, axis, expected?.resolution, expected?.rule, trials.map(ofTrial)];
  return (searchTexts[index] ??= searchable(caseReports(index).filter(Boolean).map(ofRun).flat(Infinity).join(" ")));
}

// Outcomes and verdicts are counted as the charts count them. Without a run, an outcome must hold in every run.
function matches(index, filters) {
  const row = overview.cases[index];
  const wanted = (name) => filters.get(name) ?? "";
  const runs = (wanted("run") === "" ? [...overview.runs.keys()] : [wanted("run")]).filter((run) => row.charted[run]?.length);
  const codes = (run) => [...row.charted[run], ...row.verdicts[run].slice(0, row.charted[run].length)];
  const [pair, change] = wanted("flip").split("-");
  const search = searchable(wanted("search"));
  return (
    ["domain", "axis"].every((label) => !wanted(label) || row[label] === wanted(label)) &&
    (!pair || Boolean(overview.pairs[pair]?.[change]?.includes?.(row.id))) &&
    (!wanted("pattern") || Boolean(overview.outline.patterns.rows[wanted("pattern")]?.cases?.includes(row.id))) &&
    (runs.length > 0 || !(wanted("run") || wanted("outcome"))) &&
    (!Object.hasOwn(OUTCOMES, wanted("outcome")) || runs.every((run) => OUTCOMES[wanted("outcome")](row.charted[run]))) &&
    (!wanted("verdict") || runs.flatMap(codes).some((code) => wanted("verdict").split(",").includes(code))) &&
    (!search || searchTerms(search).every((term) => searchText(index).includes(term)))
  );
}

const chip = (code) => el("span", { class: `chip ${{ PASS: "pass", UNSCORED: "unscored", UNJUDGED: "unscored" }[code] ?? "fail"}` }, code);

function filterForm() {
  const distinct = (values) => [...new Set(values)].sort(naturally).map((value) => [value, value]);
  const select = (label, name, options) =>
    el("label", {}, label, el("select", { name }, [["", "any"], ...options].map(([value, text]) => el("option", { value }, text))));
  const stages = overview.runs.flatMap((run) => run.funnel.map((stage) => stage.codes.join(","))).filter(Boolean);
  const flipped = overview.pairs.flatMap(({ first, second }, index) => ["gained", "lost"].map((change) =>
    [`${index}-${change}`, `${change} by ${overview.runs[second].name} against ${overview.runs[first].name}`]));
  return el("form", { role: "search" },
    el("label", {}, "Search", el("input", { name: "search", type: "search", autocomplete: "off", placeholder: "ids and transcripts" })),
    select("Domain", "domain", distinct(overview.cases.map((row) => row.domain))),
    select("Axis", "axis", distinct(overview.cases.map((row) => row.axis))),
    select("Outcome", "outcome", Object.keys(OUTCOMES).map((name) => [name, name])),
    select("A trial's verdict", "verdict", distinct([...overview.cases.flatMap((row) => row.verdicts.flat()).filter(Boolean), ...stages])),
    select("Failure pattern", "pattern", overview.outline.patterns.rows.map(({ text }, index) => [index, text])),
    isComparison && select("In the run", "run", overview.runs.map((run, index) => [index, run.name])),
    isComparison && select("Flipped", "flip", flipped),
    linkToCases({}, {}, "Clear"));
}

// The filters in words, since a printed page has no form.
function filtersInWords(form) {
  const words = [...form.elements].filter((field) => field.value).map((field) =>
    `${field.labels[0].firstChild.textContent.toLowerCase()}: ${field.selectedOptions?.[0].text ?? field.value}`);
  if (isComparison && form.elements.outcome.value && !form.elements.run.value) words.push("in every run");
  return words.length > 0 ? ` (${words.join("; ")})` : "";
}

function caseList() {
  const [form, body, count] = [filterForm(), el("tbody"), el("p", { class: "hint", role: "status" })];
  const names = isComparison ? overview.runs.map((run) => run.name) : ["Trials"];
  const rows = overview.cases.map((row) =>
    el("tr", {}, el("th", { scope: "row" }, el("a", {}, row.id)),
      row.verdicts.map((codes, run) =>
        el("td", { class: "chips", "data-run": isComparison && names[run] }, codes ? codes.map(chip) : "not run")),
      el("td", { class: "label" }, row.domain), el("td", { class: "label" }, row.axis)));
  const titles = ["Case", ...names, "Domain", "Axis"];
  const section = card("Cases", { id: "cases", class: "card wide", tabindex: -1 }, form, count,
    scrolling("Cases", el("table", {}, el("thead", {}, el("tr", {}, titles.map((title) => el("th", { scope: "col" }, title)))), body)));
  let shownFor = null;

  function update() {
    const filters = view();
    filters.delete("case");
    if (filters.toString() === shownFor) return;
    shownFor = filters.toString();
    for (const field of form.elements) field.value = filters.get(field.name) ?? "";
    const shown = rows.filter((node, index) => {
      node.querySelector("a").href = address({ ...Object.fromEntries(filters), case: overview.cases[index].id });
      return matches(index, filters);
    });
    body.replaceChildren(...shown);
    count.textContent = `${shown.length} of ${rows.length} cases${filtersInWords(form)}`;
  }

  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", () => {
    history.replaceState(null, "", address({ show: "cases", ...Object.fromEntries(new FormData(form)) }));
    update();
  });
  return { section, update };
}
