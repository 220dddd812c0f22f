// Starts the page. The reader's choices are kept in its address, so Back, a reload and a link all return to them.

const CONTROLS = ["run", "step", "group", "low", "high", "metric", "before", "after"];

function rememberChoices() {
  const choices = new URLSearchParams({ episode: chosenPlace });
  for (const id of CONTROLS) {
    if (byId(id)?.value) choices.set(id, byId(id).value);
  }
  history.replaceState(null, "", `#${choices}`);
}

function showAddress() {
  showChoices(new URLSearchParams(location.hash.slice(1)));
}

function showChoices(choices) {
  pick(metricMenu, choices.get("metric"));
  showChosenMetric();

  pick(byId("run"), choices.get("run") ?? 0);
  offerSteps(choices.get("step"));
  offerGroups(choices.get("group"));
  byId("low").value = choices.get("low") ?? "";
  byId("high").value = choices.get("high") ?? "";
  listEpisodes(Number(choices.get("episode")));

  pick(byId("before"), choices.get("before"));
  pick(byId("after"), choices.get("after"));
  showTasks();
}

// This is a new entry in the history, so that Back returns to the table of tasks.
function goToGroup(run, step, group) {
  const kept = { metric: metricMenu.value, before: byId("before").value, after: byId("after").value };
  const choices = new URLSearchParams({ run, step, group, ...kept });
  history.pushState(null, "", `#${choices}`);
  showChoices(choices); // A browser ignores a change of address that follows many others, as when a key is held down.
  byId("episodes").scrollIntoView();
  listed[0].row.focus();
}

showRuns();
showCharts();
setOptions(byId("run"), runs.map((run, index) => [index, run.name]));
offerEvaluations();
showAddress();

metricMenu.onchange = showChosenMetric;
// Each event reaches the document after its control has acted on it.
document.addEventListener("change", rememberChoices);
document.addEventListener("input", (event) => event.target.matches("input") && rememberChoices());
byId("list").addEventListener("click", rememberChoices);
addEventListener("popstate", showAddress);
