// One case's trials: a run's passes side by side, or in a comparison the runs side by side.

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

function trialCard({ verdict, fail_reason, summary, findings, judge, reviews, messages }, title) {
  const finding = ({ gate, text, argument }) =>
    el("li", {}, el("b", {}, gate), " ", text,
      argument !== null && factList([[`Expected ${argument.name}`, argument.expected], [`Actual ${argument.name}`, argument.actual]]));
  return el("article", {},
    el("h4", {}, el("b", {}, title), " ", chip(fail_reason ?? verdict), " ", el("span", {}, summary)),
    el("ul", { class: "findings" }, findings.map(finding)),
    el("ol", { class: "messages" }, messages.map(message)),
    factList([...judge, ...reviews.map((review) => ["Review", review])]));
}

function trialsOf(row, reports) {
  if (!isComparison) return el("div", { class: "passes" }, reports[0].trials.map((trial) => trialCard(trial, `Pass ${trial.pass}`)));
  const passes = [...Array(Math.max(...reports.map((report) => report?.trials.length ?? 0))).keys()];
  // The passes in which the runs differ come first, since they are why the case was opened.
  const isAlike = (pass) => new Set(row.verdicts.map((codes) => codes?.[pass]).filter(Boolean).map(hasPassed)).size < 2;
  const ofRun = (pass) => ({ name }, run) => {
    const trial = reports[run]?.trials[pass];
    return trial ? trialCard(trial, name) : el("article", {}, el("h4", {}, el("b", {}, name), " ", el("span", {}, "did not play this")));
  };
  return [
    factList(overview.runs.map(({ name }, run) => [name, row.verdicts[run]?.map(chip) ?? "not run"])),
    passes.sort((a, b) => isAlike(a) - isAlike(b)).map((pass) =>
      [el("h3", {}, `Pass ${pass + 1}`), el("div", { class: "passes" }, overview.runs.map(ofRun(pass)))]),
  ];
}

function caseDialog() {
  const dialog = el("dialog", { "aria-labelledby": "case-title" });
  // Closing takes back the step that opened the case, so that Back does not return to the same view.
  dialog.addEventListener("close", () => {
    if (dialog.open || !view().has("case")) return;
    if (history.state?.opensCase) history.back();
    else history.replaceState(null, "", address({ ...Object.fromEntries(view()), case: "" }));
  });

  function update() {
    const index = overview.cases.findIndex((row) => row.id === view().get("case"));
    if (index < 0) return dialog.close();
    const reports = caseReports(index);
    const { case_id, domain, axis, system } = reports.find(Boolean);
    const expected = reports.find((report) => report?.expected)?.expected;
    const close = el("button", { autofocus: "" }, "Close (Esc)");
    close.addEventListener("click", () => dialog.close());
    dialog.replaceChildren();
    fill(dialog, {}, [
      el("header", {},
        el("div", {}, el("h2", { id: "case-title" }, case_id), el("small", {}, `${overview.outline.title} · ${domain} · ${axis}`)), close),
      expected
        ? factList([["Expected", expected.resolution], ["Rule", expected.rule],
            ["Class of reply", expected.behavior_class ?? "any"], ["Calls", expected.calls.join("\n") || "none"]])
        : el("p", { class: "hint" }, "The scores do not say what the case expected. Make the report with --cases to see it."),
      el("details", { class: "optional" }, el("summary", {}, "System prompt"), el("p", {}, system)),
      trialsOf(overview.cases[index], reports),
    ]);
    if (!dialog.open) dialog.showModal();
  }
  return { dialog, update };
}
