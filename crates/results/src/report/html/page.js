// Puts the page together, and keeps it in step with its address.

function header({ title, answer, caveats }) {
  const outcomes = (run) => Object.keys(OUTCOMES).map((outcome) => linkToCases({ outcome, run }, {}, outcome));
  const hasUnscored = overview.runs.some((run) => run.unscored > 0);
  return el("header", { class: "card wide" },
    el("h1", {}, title),
    answer.map((paragraph, index) => el("p", { class: index === 0 ? "answer" : "hint" }, paragraph)),
    caveats.length > 0 && el("ul", { class: "caveats" }, caveats.map((caveat) => el("li", {}, caveat))),
    el("nav", { "aria-label": "Cases" },
      el("p", {}, "Cases: ", linkToCases({}, {}, "all"), !isComparison && outcomes(""),
        hasUnscored && linkToCases({ verdict: "UNSCORED" }, {}, "with unscored trials")),
      isComparison && overview.runs.map(({ name }, run) => el("p", {}, `In ${name}: `, outcomes(run)))));
}

const details = ({ headline, facts, appendices }) =>
  card("Details", { class: "card wide" },
    el("p", { class: "headline" }, headline),
    factList(facts),
    appendices.map(([name, facts]) => el("details", {}, el("summary", {}, name), factList(facts))));

function charts() {
  const { runs, outline } = overview;
  const tables = outline.tables.map((content) => card(content.title, { class: "card wide" }, table(content)));
  if (!isComparison) {
    const further = el("details", { class: "card wide" }, el("summary", {}, "All tables"), tables);
    return [plotOf(runs), el("div", { class: "stack" }, funnel(runs[0], ""), reasons(runs[0], "")), heatMap(runs[0], ""), further];
  }
  const ofRun = (run, index) =>
    el("details", { class: "card wide" }, el("summary", {}, `Funnel, reasons and heat map of ${run.name}`),
      el("div", { class: "columns" }, funnel(run, index), reasons(run, index), heatMap(run, index)));
  return [plotOf(runs), flips(), tables, runs.map(ofRun)];
}

const [list, detail] = [caseList(), caseDialog()];
document.body.append(
  el("main", { class: "columns" },
    header(overview.outline), patterns(overview.outline.patterns), charts(), details(overview.outline), list.section),
  detail.dialog);

function follow() {
  list.update();
  detail.update();
}

function arrive() {
  follow();
  if (!view().has("show") || view().has("case")) return;
  list.section.focus({ preventScroll: true });
  list.section.scrollIntoView();
}

addEventListener("popstate", follow);
// The step is recorded before the page scrolls, so that Back returns to where the link was.
addEventListener("click", (event) => {
  const target = event.target.closest("a")?.getAttribute("href");
  if (!target || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  history.pushState({ opensCase: new URLSearchParams(target.slice(1)).has("case") }, "", target);
  arrive();
});

let unfolded = [];
addEventListener("beforeprint", () => {
  unfolded = document.querySelectorAll("details:not([open], .optional)");
  unfolded.forEach((section) => (section.open = true));
});
addEventListener("afterprint", () => unfolded.forEach((section) => (section.open = false)));
arrive();
