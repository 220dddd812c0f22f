// The table of runs, and their flags.

function firstAndLast(run, metric) {
  const rows = run.rows.filter((row) => row[metric] != null);
  return rows.length ? `${short(rows[0][metric])} → ${short(rows.at(-1)[metric])}` : "–";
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
  ];

  byId("subject").append(shared.map((name) => runs[0].flags[name]).filter(Boolean).join(" · "));
  byId("runs").append(
    tableRow("th", ["run", "steps", "reward", "evaluation", differing.length ? "flags that differ" : ""]),
    ...runs.map((run, index) =>
      tableRow("td", [
        runName(index),
        run.rows.at(-1)?.step ?? 0,
        firstAndLast(run, "reward/mean"),
        firstAndLast(run, "eval/reward"),
        [...chips(index), ...events(run).map((text) => make("div", { className: "quiet change" }, text))],
      ]),
    ),
  );
  byId("flags").append(
    tableRow("th", ["flag", ...runs.map((run) => run.name)]),
    ...names.map((name) => tableRow("td", [dashed(name), ...values(name)])),
  );
}

function showFinalScores() {
  byId("by-setting").hidden = settings.length === runs.length;
  const columns = Object.keys(settings[0].final);
  byId("final").append(
    tableRow("th", ["setting", ...columns]),
    ...settings.map((setting, index) => tableRow("td", [settingName(index), ...Object.values(setting.final)])),
  );
}
