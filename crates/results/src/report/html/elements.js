// The report's data and building blocks.

const overview = JSON.parse(document.getElementById("overview").textContent);
const isComparison = overview.runs.length > 1;

// Each run's report on a case, or null where a run lacks the case.
const caseReports = (index) => JSON.parse(document.getElementById(`case-${index}`).textContent);

// As in the tables, nearly all is never shown as all, nor nearly none as none.
function percentTo(rate, decimals) {
  const isExtreme = (value) => Math.abs(value) < 1e-9 || Math.abs(value - 100) < 1e-9;
  const text = (100 * rate).toFixed(decimals);
  return isExtreme(Number(text)) && !isExtreme(100 * rate) ? percentTo(rate, decimals + 1) : `${text}%`;
}

// Halves go to the even neighbour, as in the tables.
const percent = (rate) => (rate > 0.01 && (100 * rate) % 2 === 0.5 ? `${Math.floor(100 * rate)}%` : percentTo(rate, 0));
const within = ({ low, high }) => `${percentTo(low, 1)} to ${percentTo(high, 1)}`;
const naturally = new Intl.Collator("en", { numeric: true }).compare;

// The address holds the filters and the open case, so that any view can be linked to or gone back to.
const view = () => new URLSearchParams(location.hash.slice(1));

function address(filters) {
  const given = Object.entries(filters).filter(([, value]) => (value ?? "") !== "");
  return `#${new URLSearchParams(given)}`;
}

const linkToCases = (filters, attributes, ...children) =>
  el("a", { href: address({ show: "cases", ...filters }), ...attributes }, children);

const factList = (facts) =>
  el("dl", {}, facts.map(([label, text]) => [el("dt", {}, label), el("dd", {}, text)]));

const card = (title, attributes, ...children) =>
  el("section", { class: "card", ...attributes }, el("h2", {}, title), children);

const scrolling = (label, child) => el("div", { class: "scrolls", role: "group", "aria-label": label }, child);

function table({ title, note, columns, rows }) {
  const kind = (index) => ({ class: columns[index].is_figure && "figure" });
  const head = el("tr", {}, columns.map((column, index) => el("th", { scope: "col", ...kind(index) }, column.name)));
  const body = rows.map((row) => el("tr", {}, row.map((cell, index) => el("td", kind(index), cell))));
  return [scrolling(title, el("table", {}, el("thead", {}, head), el("tbody", {}, body))), note && el("p", { class: "hint" }, note)];
}
