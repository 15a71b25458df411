// The list of cases with its filters, and one case's passes side by side.

// In a run without a judge, the filters count as the charts do: on the gates alone.
const hasPassed = (code) => code === "PASS" || code === "UNJUDGED";
const passedAll = (codes) => codes.every(hasPassed);
const OUTCOMES = {
  "passed every time": passedAll,
  "did not pass every time": (codes) => !passedAll(codes),
  "passed sometimes": (codes) => codes.some(hasPassed) && !passedAll(codes),
  "never passed": (codes) => !codes.some(hasPassed),
};

function matches(row, filters) {
  const wanted = (name) => filters.get(name) ?? "";
  const runs = (wanted("run") === "" ? row.verdicts : [row.verdicts[wanted("run")]]).filter(Boolean);
  const [pair, change] = wanted("flip").split("-");
  return (
    ["domain", "axis"].every((label) => !wanted(label) || row[label] === wanted(label)) &&
    row.id.includes(wanted("search").trim().toLowerCase()) &&
    (!pair || Boolean(overview.pairs[pair]?.[change]?.includes?.(row.id))) &&
    runs.some((codes) =>
      (!Object.hasOwn(OUTCOMES, wanted("outcome")) || OUTCOMES[wanted("outcome")](codes)) &&
      (!wanted("verdict") || codes.some((code) => wanted("verdict").split(",").includes(code))))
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
    el("label", {}, "Case id", el("input", { name: "search", type: "search", autocomplete: "off" })),
    select("Domain", "domain", distinct(overview.cases.map((row) => row.domain))),
    select("Axis", "axis", distinct(overview.cases.map((row) => row.axis))),
    select("Outcome", "outcome", Object.keys(OUTCOMES).map((name) => [name, name])),
    select("A trial's verdict", "verdict", distinct([...overview.cases.flatMap((row) => row.verdicts.flat()).filter(Boolean), ...stages])),
    isComparison && select("In the run", "run", overview.runs.map((run, index) => [index, run.name])),
    isComparison && select("Flipped", "flip", flipped),
    linkToCases({}, {}, "Clear"));
}

function caseList() {
  const [form, body, count] = [filterForm(), el("tbody"), el("p", { class: "hint", role: "status" })];
  const rows = overview.cases.map((row) =>
    el("tr", {}, el("th", { scope: "row" }, el("a", {}, row.id)), el("td", {}, row.domain), el("td", {}, row.axis),
      row.verdicts.map((codes) => el("td", { class: "chips" }, codes ? codes.map(chip) : "not run"))));
  const titles = ["Case", "Domain", "Axis", ...(isComparison ? overview.runs.map((run) => run.name) : ["Passes"])];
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
      return matches(overview.cases[index], filters);
    });
    body.replaceChildren(...shown);
    count.textContent = `${shown.length} of ${rows.length} cases`;
  }

  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", () => {
    history.replaceState(null, "", address({ show: "cases", ...Object.fromEntries(new FormData(form)) }));
    update();
  });
  return { section, update };
}

function message({ turn, role, reasoning, text, calls }) {
  const piece = ({ text, marks }) => (marks.length ? el("mark", {}, el("b", {}, marks.join(" ")), text) : text);
  const folded = (label, content) => el("details", {}, el("summary", {}, label), el("p", {}, content));
  const isLongResult = role === "tool" && text[0]?.text.length > 300;
  return el("li", { class: { user: "user", tool: "tool" }[role] ?? "assistant" },
    el("small", {}, `${turn} · ${role}`),
    reasoning !== null && folded("Reasoning", reasoning),
    isLongResult ? folded(`${text[0].text.slice(0, 80)}…`, text.map(piece)) : text.length > 0 && el("p", {}, text.map(piece)),
    calls.map((call) => el("p", { class: "call" }, piece(call))),
    text.length + calls.length === 0 && el("p", {}, el("i", {}, "says nothing")));
}

function episode({ pass, verdict, fail_reason, summary, findings, judge, reviews, messages }) {
  const finding = ({ gate, text, argument }) =>
    el("li", {}, el("b", {}, gate), " ", text,
      argument !== null && factList([[`Expected ${argument.name}`, argument.expected], [`Actual ${argument.name}`, argument.actual]]));
  return el("article", {},
    el("h4", {}, `Pass ${pass} `, chip(fail_reason ?? verdict), " ", el("span", {}, summary)),
    el("ul", { class: "findings" }, findings.map(finding)),
    el("ol", { class: "messages" }, messages.map(message)),
    factList([...judge, ...reviews.map((review) => ["Review", review])]));
}

function caseDialog() {
  const dialog = el("dialog", { "aria-labelledby": "case-title" });
  dialog.addEventListener("close", () => {
    if (!dialog.open && view().has("case")) history.replaceState(null, "", address({ ...Object.fromEntries(view()), case: "" }));
  });

  function update() {
    const index = overview.cases.findIndex((row) => row.id === view().get("case"));
    if (index < 0) return dialog.close();
    const stories = JSON.parse(document.getElementById(`case-${index}`).textContent);
    const { case_id, domain, axis, system } = stories.find(Boolean);
    const expected = stories.find((story) => story?.expected)?.expected;
    const close = el("button", { autofocus: "" }, "Close (Esc)");
    close.addEventListener("click", () => dialog.close());
    const passes = (story, run) => story !== null && [
      el("h3", { hidden: !isComparison && "" }, overview.runs[run].name),
      el("div", { class: "passes" }, story.trials.map(episode)),
    ];
    dialog.replaceChildren();
    fill(dialog, {}, [
      el("header", {}, el("div", {}, el("h2", { id: "case-title" }, case_id), el("small", {}, `${domain} · ${axis}`)), close),
      expected
        ? factList([["Expected", expected.resolution], ["Rule", expected.rule],
            ["Class of reply", expected.behavior_class ?? "any"], ["Calls", expected.calls.join("\n") || "none"]])
        : el("p", { class: "hint" }, "The scores do not say what the case expected. Make the report with --cases to see it."),
      el("details", {}, el("summary", {}, "System prompt"), el("p", {}, system)),
      stories.map(passes),
    ]);
    if (!dialog.open) dialog.showModal();
  }
  return { dialog, update };
}
