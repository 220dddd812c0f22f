// The table of runs with their flags, and the table of final scores.

// The first and the last reward that can be compared, by role if there are several. `prefix` is "eval/" or empty.
function firstAndLast(run, metric, prefix) {
  const rows = run.rows.filter((row) => row[metric] != null && !breaksAfter(run, row.step, metric));
  if (!rows.length) return "–";
  const ends = [...new Set([rows[0], rows.at(-1)])];
  const change = (name) => ends.map((row) => short(row[name])).join(" → ");
  const roles = Object.keys(rows.at(-1)).filter((name) => name.startsWith(`${prefix}role/`));
  const lines = roles.length > 1 ? roles.map((name) => `${name.split("/").at(-2)} ${change(name)}`) : [change(metric)];
  const notes = [`step ${ends.map((row) => row.step).join(" → ")}`];
  for (const row of ends) {
    const unscored = unscoredText([row], metric);
    if (unscored) notes.push(`${unscored} at step ${row.step}`);
  }
  return [lines.join("\n"), ...notes.map(note)];
}

function showRuns() {
  const names = [...new Set(runs.flatMap((run) => Object.keys(run.flags)))].filter((name) => name !== "out");
  const values = (name) => runs.map((run) => asText(run.flags[name]));
  const differing = names.filter((name) => new Set(values(name)).size > 1);
  const shared = ["model", "env"].filter((name) => !differing.includes(name));
  const dashed = (name) => `--${name.replaceAll("_", "-")}`;
  // The first run shows each flag that differs anywhere, and the others show where they part from it.
  const chips = (index) =>
    differing
      .filter((name) => !index || values(name)[index] !== values(name)[0])
      .map((name) => make("code", { className: "chip" }, `${dashed(name)} ${values(name)[index]}`));

  const events = (run) => [
    ...(run.branched_from ? [`Branched from ${run.branched_from.checkpoint}.`] : []),
    ...run.changes.map((change) => `After step ${change.step}, ${change.text}.`),
    ...run.evaluation_breaks.map((step) => `After step ${step}, its evaluations measure something else.`),
  ];

  byId("subject").append(shared.map((name) => runs[0].flags[name]).filter(Boolean).join(" · "));
  byId("runs").append(
    tableRow("th", ["run", "steps", "reward", "evaluation", differing.length ? "flags that differ" : ""]),
    ...runs.map((run, index) =>
      tableRow("td", [
        runName(index),
        run.rows.at(-1)?.step ?? 0,
        firstAndLast(run, "reward/mean", ""),
        firstAndLast(run, "eval/reward", "eval/"),
        [...chips(index), ...events(run).map((text) => make("div", { className: "quiet change" }, text))],
      ]),
    ),
  );
  byId("flags").append(
    tableRow("th", ["flag", ...runs.map((run) => run.name)]),
    ...names.map((name) => tableRow("td", [dashed(name), ...values(name)])),
  );
}

function finalRow({ setting, is_final: isFinal, cells: [name, ...others] }) {
  // A line breaks before a remark in brackets, rather than inside it.
  const inParts = (text) => text.split(/(?<= )(?=\()/).map((part) => make("span", { className: "part" }, part));
  const row = tableRow("td", [withDot(setting, name), ...others.map((text) => make("div", {}, inParts(text)))]);
  row.classList.toggle("not-final", !isFinal);
  [...row.cells].forEach((cell, place) => {
    cell.dataset.column = final.columns[place]; // A narrow window shows it beside the value.
    cell.classList.toggle("empty", cell.textContent === "-");
    if (cell.textContent.includes("±")) cell.title = `the mean ± one standard error, over ${others[0]} seeds`;
  });
  return row;
}

function showFinalScores() {
  byId("final").append(tableRow("th", final.columns), ...final.rows.map(finalRow));
  byId("final-notes").append(final.notes.join(" "));
}
