// Starts the page. The reader's choices are kept in its address, so Back, a reload and a link all return to them.

const CONTROLS = ["run", "step", "group", "low", "high", "metric", "axis", "before", "after", "trained-run"];

function rememberChoices() {
  const choices = new URLSearchParams({ episode: chosenPlace });
  for (const id of CONTROLS) {
    if (byId(id)?.value) choices.set(id, byId(id).value);
  }
  history.replaceState({ focus: document.activeElement.id }, "", `#${choices}`);
}

function showAddress() {
  showChoices(new URLSearchParams(location.hash.slice(1)));
  byId(history.state?.focus)?.focus({ preventScroll: true });
}

function showChoices(choices) {
  pick(metricMenu, choices.get("metric"));
  pick(byId("axis"), choices.get("axis") ?? "step");
  drawCharts();

  pick(byId("run"), choices.get("run") ?? 0);
  offerSteps(choices.get("step"));
  offerGroups(choices.get("group"));
  byId("low").value = choices.get("low") ?? "";
  byId("high").value = choices.get("high") ?? "";
  listEpisodes(Number(choices.get("episode")));

  pick(byId("before"), choices.get("before"));
  pick(byId("after"), choices.get("after"));
  showTasks();
  pick(byId("trained-run"), choices.get("trained-run"));
  showTrainingTasks();
}

// This is a new entry in the history, so that Back returns to the table of tasks.
function goToGroup(run, step, group) {
  rememberChoices(); // Back then returns the focus to the score that was opened.
  const kept = ["metric", "axis", "before", "after", "trained-run"].map((id) => [id, byId(id)?.value ?? ""]);
  const choices = new URLSearchParams({ run, step, group, ...Object.fromEntries(kept) });
  history.pushState({ focus: "episode-0" }, "", `#${choices}`);
  showChoices(choices); // A browser ignores a change of address that follows many others, as when a key is held down.
  byId("episodes").scrollIntoView();
  listed[0].row.focus();
}

showRuns();
showFinalScores();
showCharts();
for (const id of ["run", "trained-run"]) setOptions(byId(id), runs.map((run, index) => [index, run.name]));
offerEvaluations();
showAddress();

metricMenu.onchange = drawCharts;
byId("axis").onchange = drawCharts;
// Each event reaches the document after its control has acted on it.
document.addEventListener("change", rememberChoices);
document.addEventListener("input", (event) => event.target.matches("input") && rememberChoices());
byId("list").addEventListener("click", rememberChoices);
addEventListener("popstate", showAddress);
