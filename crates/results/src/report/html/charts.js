// The charts. Every mark is a link to the cases behind it.

// A row for each group: pass^N with its interval, and pass@N.
function plot(groups, by) {
  const { passes, mark } = overview.runs[0];
  const at = (rate) => `left: ${100 * rate}%`;
  const rows = groups.map(({ label, filters, passed, cases, all, once }) =>
    el("li", {},
      linkToCases(filters, {}, label),
      el("span", { class: "range", title: `passed at least once: ${percent(once.value)} (${within(once)})` },
        el("i", { class: "interval", style: `${at(all.low)}; width: ${100 * (all.high - all.low)}%` }),
        passes > 1 && el("i", { class: "once", style: at(once.value) }),
        el("i", { class: "always", style: at(all.value) })),
      el("span", {}, el("b", {}, percent(all.value)), ` ${passed}/${cases}`, el("small", {}, within(all)))));
  const ticks = [0, 0.5, 1].map((tick) => el("small", { style: at(tick) }, percent(tick)));
  return card(`pass^${passes} by ${by}${mark}`, { id: "plot" },
    el("p", { class: "hint" }, "A dot is the share of cases that passed every time, and its band the 95% interval.",
      passes > 1 && " A ring is the share that passed at least once."),
    el("ol", {}, rows),
    el("div", { class: "ticks", "aria-hidden": "true" }, el("span", {}, ticks)));
}

function plotOf(runs) {
  if (isComparison) return plot(runs.map((run, index) => ({ ...run.overall, label: run.name, filters: { run: index } })), "run");
  const domains = runs[0].domains.map((group) => ({ ...group, label: group.domain.replaceAll("_", " "), filters: { domain: group.domain } }));
  return plot([{ ...runs[0].overall, label: "All cases", filters: {} }, ...(domains.length > 1 ? domains : [])], "domain");
}

function patterns({ title, runs, rows, shown }) {
  if (rows.length === 0) return [];
  const row = ({ gate, text, trials, cases }, index) =>
    el("tr", {},
      el("td", {}, linkToCases({ pattern: index }, {}, text), " ", el("small", {}, gate)),
      trials.map((count) => el("td", { class: "figure" }, String(count))),
      el("td", {}, el("a", { href: address({ case: cases[0] }) }, cases[0])));
  const list = (body) => scrolling(title, el("table", {},
    el("thead", {}, el("tr", {},
      el("th", { scope: "col" }, "The model"),
      (isComparison ? runs : ["Trials"]).map((name) => el("th", { scope: "col", class: "figure", style: `width: ${Math.min(14, 56 / (runs.length || 1))}%` }, name)),
      el("th", { scope: "col" }, "Example"))),
    el("tbody", {}, body)));
  const all = rows.map(row);
  return card(title, { id: "patterns", class: "card wide" },
    el("p", { class: "hint" }, "A trial counts under each of its faults, and the code is the gate's."),
    list(all.slice(0, shown)),
    rows.length > shown && el("details", {}, el("summary", {}, `${rows.length - shown} more`), list(all.slice(shown))));
}

function heatMap(run, index) {
  const cell = (group) => {
    if (!group) return el("td", { class: "empty" });
    const { domain, axis, passed, cases, all } = group;
    const label = `${domain ?? "all domains"}, ${axis ?? "all axes"}: ${passed} of ${cases}, 95% interval ${within(all)}`;
    const shade = `shade-${Math.min(4, Math.floor(5 * all.value))}`;
    return el("td", {}, linkToCases({ run: index, domain, axis }, { class: shade, title: label, "aria-label": label }, `${passed}/${cases}`));
  };
  const find = (domain, axis) => run.cells.find((group) => group.domain === domain && group.axis === axis);
  const heading = (scope, text) => el("th", { scope }, text.replaceAll("_", " "));
  const rows = run.axes.toSorted((a, b) => naturally(a.axis, b.axis)).map((row) =>
    el("tr", {}, heading("row", row.axis), run.domains.map(({ domain }) => cell(find(domain, row.axis))), cell(row)));
  const map = el("table", { class: "heat" },
    el("thead", {}, el("tr", {}, el("td"), run.domains.map(({ domain }) => heading("col", domain)), heading("col", "all"))),
    el("tbody", {}, rows, el("tr", {}, heading("row", "all"), run.domains.map(cell), cell(run.overall))));
  // One stop for the Tab key; the arrow keys move within.
  const links = [...map.querySelectorAll("a")];
  links.slice(1).forEach((link) => link.setAttribute("tabindex", -1));
  map.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] }[event.key];
    if (!step) return;
    event.preventDefault();
    let [row, column] = [event.target.closest("tr").rowIndex, event.target.closest("td").cellIndex];
    for (let next; (next = map.rows[(row += step[0])]?.cells[(column += step[1])]); ) {
      if (next.querySelector("a")) return next.querySelector("a").focus();
    }
  });
  const scale = [0, 1, 2, 3, 4].map((shade) => el("span", { class: `swatch shade-${shade}` }, `${20 * shade}–${20 * shade + 20}%`));
  return card(`pass^${run.passes} by domain and axis${run.mark}`, { class: "card wide" },
    el("p", { class: "hint" }, "Cases that passed every time. An axis is the skill that a case tests. Arrow keys move between cells. ", scale),
    scrolling("Heat map", map));
}

const bar = (share, kind) => el("span", { class: "track" }, el("span", { class: kind, style: `width: ${100 * share}%` }));

function funnel(run, index) {
  const stages = run.funnel.map(({ label, codes, lost, left, share }) =>
    el("li", {},
      el("span", {}, el("b", {}, label), ` ${left}, ${percent(share.value)} `, el("small", {}, `(${within(share)})`)),
      lost > 0 ? linkToCases({ run: index, verdict: codes.join(",") }, {}, `${lost} lost here`) : el("small", {}, "none lost"),
      bar(share.value, "kept")));
  return card(`The funnel of ${run.trials} trials${run.mark}`, {}, el("ol", { class: "bars funnel" }, stages));
}

function reasons(run, index) {
  const rows = run.reasons.map(({ code, trials, meaning }) =>
    el("li", {},
      linkToCases({ run: index, verdict: code }, {}, el("b", {}, code), ` ${meaning}`),
      el("span", {}, String(trials)),
      bar(trials / run.reasons[0].trials, "lost")));
  return card("Failed trials by first reason", {}, rows.length ? el("ol", { class: "bars reasons" }, rows) : el("p", {}, "No trial failed."));
}

function flips() {
  const rows = overview.pairs.map((pair, index) =>
    el("li", {},
      el("span", {}, `${overview.runs[pair.second].name} against ${overview.runs[pair.first].name}`),
      el("span", {}, ["gained", "lost"].map((change) =>
        [" ", linkToCases({ flip: `${index}-${change}` }, {}, `${pair[change].length} ${change}`)]))));
  return card(`Cases that flipped${overview.runs[0].mark}`, { id: "flips" }, el("ol", { class: "bars" }, rows));
}
