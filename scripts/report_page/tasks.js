// Which tasks got better or worse between two evaluations, of one run or of two.

const evaluations = runs.flatMap((run, runIndex) =>
  Object.entries(run.tasks).map(([name, scores]) => ({ id: `${runIndex}/${name}`, runIndex, name, scores })),
);

// At first, it compares the first and last evaluations of the first run that has two.
function offerEvaluations() {
  byId("by-task").hidden = evaluations.length < 2;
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
function scoreCell(evaluation, score) {
  const text = short(score.reward);
  const title = `the mean of ${counted(score.samples, "scored episode")}`;
  const episodes = runs[evaluation.runIndex].episodes[evaluation.name];
  if (!episodes.some((episode) => episode.group === score.group)) return make("span", { title }, text);
  const onclick = () => goToGroup(evaluation.runIndex, evaluation.name, score.group);
  return make("button", { title, onclick }, text);
}

// The rounding keeps the noise of a sum from counting as a change.
const difference = (earlier, later) => rounded(rounded(later) - rounded(earlier), 9);

function changeCell(change) {
  if (change > 0) return make("span", { className: "better" }, `+${short(change)}`);
  if (change < 0) return make("span", { className: "worse" }, short(change));
  return "0";
}

function showTasks() {
  if (evaluations.length < 2) return;
  const before = evaluations[byId("before").selectedIndex];
  const after = evaluations[byId("after").selectedIndex];
  const earlierScores = scoresByTask(before);
  const laterScores = scoresByTask(after);
  const pairs = [];
  for (const [key, earlier] of earlierScores) {
    const later = laterScores.get(key);
    if (earlier.reward === null || later?.reward == null) continue;
    pairs.push({ earlier, later, change: difference(earlier.reward, later.reward) });
  }
  // The worst come first, and those that did not change come last.
  const changed = pairs.filter((pair) => pair.change).sort((first, second) => first.change - second.change);
  const same = pairs.filter((pair) => !pair.change);
  const rows = [...changed, ...same].map(({ earlier, later, change }) =>
    tableRow("td", [scoreCell(before, earlier), scoreCell(after, later), changeCell(change), earlier.label]),
  );
  byId("tasks").replaceChildren(tableRow("th", ["from", "to", "change", "task"]), ...rows);

  const better = changed.filter((pair) => pair.change > 0).length;
  const unmatched = new Set([...earlierScores.keys(), ...laterScores.keys()]).size - pairs.length;
  let summary = `${better} better, ${changed.length - better} worse, ${same.length} the same`;
  if (unmatched) summary += `, ${unmatched} not scored in both`;
  byId("changes").textContent = `${summary}. Only logged episodes count (--log-episodes).`;
}

byId("before").onchange = showTasks;
byId("after").onchange = showTasks;
