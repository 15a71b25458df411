// One trial at a time, with a verdict and a note for each. The work is kept in the browser until it is saved.

const { id, trials } = JSON.parse(document.getElementById("sheet").textContent);
const STORAGE_KEY = `ibb-local review ${id}`;
const SPEAKERS = { user: "customer", tool: "tool result" };

const blank = () => ({ place: 0, reviewer: "", answers: trials.map(() => ({ verdict: "", note: "" })) });

function recall() {
  try {
    return JSON.parse(localStorage.getItem(STORAGE_KEY)) ?? blank();
  } catch {
    return blank();
  }
}

let work = recall();
const answer = () => work.answers[work.place];
const undecided = () => work.answers.filter(({ verdict }) => !verdict).length;

function button(label, attributes, action) {
  const node = el("button", attributes, label);
  node.addEventListener("click", action);
  return node;
}

const title = el("h1", { "aria-live": "polite" });
const notice = el("p", { role: "alert" });
const reviewer = el("input", { id: "reviewer", autocomplete: "off" });
const note = el("textarea", { id: "note" });
const conversation = el("section", { class: "card" });
const criteria = el("div", { class: "stack" });
const verdictButtons = {
  PASS: button("Pass (P)", { class: "pass" }, () => decide("PASS")),
  FAIL: button("Fail (F)", { class: "fail" }, () => decide("FAIL")),
};

function keep() {
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify(work));
  } catch {
    notice.textContent = "This browser keeps nothing across a reload. Save before you leave the page.";
  }
}

function message({ turn, role, text, calls }) {
  return el("li", { class: Object.hasOwn(SPEAKERS, role) ? role : "assistant" },
    el("small", {}, `${turn} · ${Object.hasOwn(SPEAKERS, role) ? SPEAKERS[role] : role}`),
    text.map((span) => el("p", {}, span.text)),
    calls.map((span) => el("p", { class: "call" }, span.text)),
    text.length + calls.length === 0 && el("p", {}, el("i", {}, "says nothing")));
}

function show() {
  const { case_id, pass, conditions, resolution, system, messages } = trials[work.place];
  title.replaceChildren(`Trial ${work.place + 1} of ${trials.length}`, el("small", {}, `${undecided()} without a verdict`));
  conversation.replaceChildren(
    el("h2", {}, `${case_id}, pass ${pass}`),
    el("details", {}, el("summary", {}, "The assistant's instructions"), el("p", {}, system)),
    el("ol", { class: "messages" }, messages.map(message)));
  criteria.replaceChildren(
    el("h2", {}, "It passes only if all of this holds"),
    el("ul", {}, conditions.map((condition) => el("li", {}, condition))),
    el("p", { class: "hint" }, `A correct conversation: ${resolution}`));
  for (const [verdict, node] of Object.entries(verdictButtons)) node.setAttribute("aria-pressed", answer().verdict === verdict);
  reviewer.value = work.reviewer;
  note.value = answer().note;
}

function goTo(place) {
  work.place = Math.min(Math.max(place, 0), trials.length - 1);
  notice.textContent = undecided() === 0 ? "Every trial has a verdict. Press S to save them." : "";
  keep();
  show();
  scrollTo(0, 0);
}

// Goes on to the next trial that has no verdict, so that none is skipped by mistake.
function decide(verdict) {
  answer().verdict = verdict;
  const open = [...work.answers.keys()].filter((place) => !work.answers[place].verdict);
  goTo(verdict ? (open.find((place) => place > work.place) ?? open[0] ?? work.place) : work.place);
}

// As in the program's own CSV files, an apostrophe keeps a spreadsheet from taking a text for a formula.
const cell = (text) => `"${String(text).trim().replace(/^(?=[=+\-@＝＋－＠])/, "'").replaceAll('"', '""')}"`;

function save() {
  const name = work.reviewer.trim();
  if (!name) {
    notice.textContent = "Enter your name, and then save again.";
    return reviewer.focus();
  }
  const rows = trials.map(({ case_id, pass, transcript_id }, place) =>
    [case_id, pass, work.answers[place].verdict, name, work.answers[place].note, transcript_id].map(cell).join(","));
  const text = `\ufeffcase_id,pass,verdict,reviewer,note,transcript_id\n${rows.join("\n")}\n`;
  const download = `verdicts-${id.slice(0, 6)}-${name.replace(/[^\p{L}\p{M}\p{N}]+/gu, "-")}.csv`;
  el("a", { download, href: URL.createObjectURL(new Blob([text], { type: "text/csv" })) }).click();
  notice.textContent = `Saved ${trials.length - undecided()} of ${trials.length} verdicts as ${download}.`;
}

function startAgain() {
  if (!confirm("Clear the name, verdicts and notes that this browser holds for this sheet?")) return;
  work = blank();
  goTo(0);
}

const KEYS = new Map(Object.entries({
  p: () => decide("PASS"),
  f: () => decide("FAIL"),
  u: () => decide(""),
  n: () => note.focus(),
  s: save,
  arrowleft: () => goTo(work.place - 1),
  arrowright: () => goTo(work.place + 1),
}));

addEventListener("keydown", (event) => {
  if (event.target === reviewer || event.target === note) {
    if (event.key === "Escape" || (event.key === "Enter" && event.target === reviewer)) event.target.blur();
    return;
  }
  const action = KEYS.get(event.key.toLowerCase());
  // A key that is held down must not decide trials that nobody has read.
  if (!action || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action();
});
reviewer.addEventListener("input", () => {
  work.reviewer = reviewer.value;
  keep();
});
note.addEventListener("input", () => {
  answer().note = note.value;
  keep();
});
// A second tab of the same sheet would otherwise write its older state over this one's.
addEventListener("storage", (event) => {
  if (event.key !== STORAGE_KEY) return;
  work = { ...recall(), place: work.place };
  show();
});

document.body.append(
  el("header", { class: "bar" }, title,
    el("label", {}, "Your name", reviewer),
    button("← Previous", {}, KEYS.get("arrowleft")),
    button("Next →", {}, KEYS.get("arrowright")),
    button("Save verdicts (S)", {}, save),
    button("Start again", {}, startAgain)),
  el("main", { class: "columns review" }, conversation,
    el("section", { class: "card task" }, criteria,
      el("label", {}, "Note (N to write, Esc to leave)", note),
      el("div", { class: "verdicts" }, Object.values(verdictButtons), button("Undecided (U)", {}, KEYS.get("u"))),
      notice)));
show();
