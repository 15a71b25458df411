// Building blocks. Strings only ever become text nodes or attribute values, never markup.

const overview = JSON.parse(document.getElementById("overview").textContent);
const isComparison = overview.runs.length > 1;

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined && value !== false) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child !== null && child !== false));
  return node;
}

const el = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const percent = (rate) => {
  // Halves go to the even neighbour, as in the tables.
  const value = 100 * rate;
  return `${value % 2 === 0.5 ? Math.floor(value) : Math.round(value)}%`;
};
const within = ({ low, high }) => `${(100 * low).toFixed(1)}% to ${(100 * high).toFixed(1)}%`;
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

function table({ title, columns, rows }) {
  const kind = (index) => ({ class: columns[index].is_figure && "figure" });
  const head = el("tr", {}, columns.map((column, index) => el("th", { scope: "col", ...kind(index) }, column.name)));
  const body = rows.map((row) => el("tr", {}, row.map((cell, index) => el("td", kind(index), cell))));
  return scrolling(title, el("table", {}, el("thead", {}, head), el("tbody", {}, body)));
}
