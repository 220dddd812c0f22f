// Which tasks got better or worse between two evaluations, and which training tasks are never or always solved.

const evaluations = runs.flatMap((run, runIndex) =>
  Object.entries(run.tasks).map(([name, scores]) => ({ id: `${runIndex}/${name}`, runIndex, name, scores })),
);

// At first, it compares the first and last evaluations of the first run that has two.
function offerEvaluations() {
  byId("by-task").hidden = !evaluations.length;
  const pairs = evaluations.map(({ id, runIndex, name }) => [id, `${runs[runIndex].name}, step ${stepNumber(name)}`]);
  setOptions(byId("before"), pairs);
  setOptions(byId("after"), pairs);
  const byRun = runs.map((_, index) => evaluations.filter((evaluation) => evaluation.runIndex === index));
  const compared = byRun.find((ofRun) => ofRun.length > 1) ?? evaluations;
  pick(byId("before"), compared[0]?.id);
  pick(byId("after"), compared.at(-1)?.id);
}

// Without an id, a task is known only by its place, which is the same in each evaluation of one run.
function scoresByTask(evaluation) {
  return new Map(evaluation.scores.map((score) => [score.key || `${evaluation.runIndex}/${score.group}`, score]));
}

// A score leads to its episodes, if the page has any.
function scoreCell(evaluation, score, id) {
  if (!score) return "–";
  let text = short(score.reward);
  if (score.reward === null) text = score.failed ? "failed" : "skipped";
  else if (score.failed) text += ` (${score.failed} failed)`;
  const title = `the mean of ${counted(score.samples, "scored episode")}`;
  const episodes = runs[evaluation.runIndex].episodes[evaluation.name] ?? [];
  if (!episodes.some((episode) => episode.group === score.group)) return make("span", { title }, text);
  const onclick = () => goToGroup(evaluation.runIndex, evaluation.name, score.group);
  return make("button", { id, title, onclick }, text);
}

// The rounding keeps the noise of a sum from counting as a change.
const difference = (earlier, later) => rounded(rounded(later) - rounded(earlier), 9);

function changeCell(change) {
  if (change > 0) return make("span", { className: "better" }, `+${short(change)}`);
  if (change < 0) return make("span", { className: "worse" }, short(change));
  return asText(change);
}

function showTasks() {
  if (!evaluations.length) return;
  const before = evaluations[byId("before").selectedIndex];
  const after = evaluations[byId("after").selectedIndex];
  const earlierScores = scoresByTask(before);
  const laterScores = scoresByTask(after);
  const pairs = [];
  for (const key of new Set([...earlierScores.keys(), ...laterScores.keys()])) {
    const earlier = earlierScores.get(key);
    const later = laterScores.get(key);
    const isScored = earlier?.reward != null && later?.reward != null;
    pairs.push({ earlier, later, change: isScored ? difference(earlier.reward, later.reward) : null });
  }
  // Those that lack a score come first, then the worst, and last those that did not change.
  const unscored = pairs.filter(({ earlier, later }) => earlier?.reward === null || later?.reward === null);
  const changed = pairs.filter((pair) => pair.change).sort((first, second) => first.change - second.change);
  const same = pairs.filter((pair) => pair.change === 0);
  const rows = [...unscored, ...changed, ...same].map(({ earlier, later, change }, place) => {
    const scores = [scoreCell(before, earlier, `before-${place}`), scoreCell(after, later, `after-${place}`)];
    return tableRow("td", [...scores, changeCell(change), (earlier ?? later).label]);
  });
  byId("tasks").replaceChildren(tableRow("th", ["from", "to", "change", "task"]), ...rows);

  const better = changed.filter((pair) => pair.change > 0).length;
  const unmatched = pairs.length - changed.length - same.length;
  let summary = `${better} better, ${changed.length - better} worse, ${same.length} the same`;
  if (unmatched) summary += `, ${unmatched} not scored in both`;
  byId("changes").textContent = `${summary}.${caveat(runs[before.runIndex], runs[after.runIndex])}`;
}

function caveat(...shownRuns) {
  const hasAll = shownRuns.every((run) => run.has_all_scores);
  return hasAll ? "" : " Where a run has no scores.jsonl, only its logged episodes count.";
}

function showExtremes() {
  const run = runs[byId("trained-run").value];
  const { tried, pass_reward: passReward } = run.extremes;
  byId("extremes").hidden = runs.every((one) => !one.extremes.tried);
  byId("solving").textContent = `An episode is solved at a reward of ${passReward} (--eval-pass-reward).${caveat(run)}`;
  for (const kind of ["never", "always"]) {
    const { count, listed: tasks } = run.extremes[kind];
    const more = count > tasks.length ? `. These ${tasks.length} were tried most` : "";
    byId(`${kind}-count`).textContent = `${count} of ${counted(tried, "task")} ${kind} solved${more}`;
    const rows = tasks.map((task) => tableRow("td", [task.samples, short(task.reward), task.label]));
    byId(kind).replaceChildren(tableRow("th", ["episodes", "reward", "task"]), ...rows);
  }
}

byId("before").onchange = showTasks;
byId("after").onchange = showTasks;
byId("trained-run").onchange = showExtremes;
