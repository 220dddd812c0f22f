// Which tasks got better or worse between two evaluations, and which training tasks stand out.

const evaluations = runs.flatMap((run, runIndex) => {
  const names = Object.keys(run.tasks).filter(isEvaluation).sort();
  return names.map((name) => ({ id: `${runIndex}/${name}`, runIndex, name }));
});

// Such as "15 timed out, 1 failed".
function unscoredOf(task) {
  const words = { timeout: "timed out", error: "failed", skipped: "skipped" };
  return Object.entries(task.unscored).map(([reason, count]) => `${count} ${words[reason]}`).join(", ");
}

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

// A score leads to its episodes, if the page has any.
function scoreCell(evaluation, score, role, id) {
  if (!score) return "–";
  let text = unscoredOf(score) || "–";
  if (role in score.rewards) text = short(score.rewards[role]) + (unscoredOf(score) ? ` (${text})` : "");
  const title = `the mean of ${counted(score.episodes - sum(Object.values(score.unscored)), "scored episode")}`;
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

// One for each task, or for each of its roles.
function pairsOf(before, after) {
  const [earlierScores, laterScores] = [before, after].map(
    ({ runIndex, name }) => new Map(runs[runIndex].tasks[name].map((score) => [score.key, score])),
  );
  const pairs = [];
  for (const key of new Set([...earlierScores.keys(), ...laterScores.keys()])) {
    const earlier = earlierScores.get(key);
    const later = laterScores.get(key);
    const label = runs[(earlier ? before : after).runIndex].labels[key];
    const roles = Object.keys({ ...earlier?.rewards, ...later?.rewards });
    for (const role of roles.length ? roles : [""]) {
      const rewards = [earlier?.rewards[role], later?.rewards[role]];
      const change = rewards.includes(undefined) ? null : difference(...rewards);
      const lacksScore = [earlier, later].some((score) => score && !(role in score.rewards));
      pairs.push({ earlier, later, label, role, change, lacksScore });
    }
  }
  return pairs;
}

function showTasks() {
  if (!evaluations.length) return;
  const before = evaluations[byId("before").selectedIndex];
  const after = evaluations[byId("after").selectedIndex];
  const pairs = pairsOf(before, after);
  const hasRoles = new Set(pairs.map((pair) => pair.role).filter(Boolean)).size > 1;
  // Those that lack a score come first, then the worst, and last those that did not change.
  const changed = pairs.filter((pair) => pair.change).sort((first, second) => first.change - second.change);
  const same = pairs.filter((pair) => pair.change === 0);
  const rows = [...pairs.filter((pair) => pair.lacksScore), ...changed, ...same].map((pair, place) => {
    const from = scoreCell(before, pair.earlier, pair.role, `before-${place}`);
    const to = scoreCell(after, pair.later, pair.role, `after-${place}`);
    return tableRow("td", [from, to, changeCell(pair.change), ...(hasRoles ? [pair.role] : []), pair.label]);
  });
  const heading = tableRow("th", ["from", "to", "change", ...(hasRoles ? ["role"] : []), "task"]);
  byId("tasks").replaceChildren(heading, ...rows);

  const better = changed.filter((pair) => pair.change > 0).length;
  const unmatched = pairs.length - changed.length - same.length;
  let summary = `${better} better, ${changed.length - better} worse, ${same.length} the same`;
  if (unmatched) summary += `, ${unmatched} not scored in both`;
  const sentences = [`${summary}.`];
  if (hasRoles) sentences.push("Each role of a task counts apart.");
  if (spansBreak(before, after)) sentences.push("A run has changed its evaluation, so these two cannot be compared.");
  byId("changes").textContent = [...sentences, ...caveats(runs[before.runIndex], runs[after.runIndex])].join(" ");
}

function spansBreak(...pair) {
  const [first, second] = pair.map(({ runIndex, name }) => breaksAfter(runs[runIndex], stepNumber(name), "eval/"));
  return pair[0].runIndex === pair[1].runIndex ? first !== second : first + second > 0;
}

function caveats(...shownRuns) {
  const sentences = [];
  if (shownRuns.some((run) => !run.has_all_scores)) {
    sentences.push("Where a run has no scores.jsonl, only its logged episodes count.");
  }
  if (shownRuns.some((run) => run.tasks_left_out)) {
    sentences.push("Some tables of tasks did not fit in this file: raise --max-mb.");
  }
  return sentences;
}

const TASK_KINDS = {
  unscored: "with episodes that were not scored",
  never: "never solved",
  always: "always solved",
  "by-role": "with a reward for each of several roles",
};

function trainingList(run, kind) {
  const count = run.task_counts[kind];
  const tasks = run.tasks[kind] ?? [];
  const more = count > tasks.length ? `. The first ${tasks.length} are listed` : "";
  const title = `${count} of ${counted(run.task_counts.tried, "task")} ${TASK_KINDS[kind]}${more}`;
  const cells = (task) => [task.episodes, rewardsText(task.rewards), unscoredOf(task) || "–", run.labels[task.key]];
  const rows = tasks.map((task) => tableRow("td", cells(task)));
  const heading = rows.length ? tableRow("th", ["episodes", "reward", "not scored", "task"]) : [];
  const table = make("table", { id: kind, className: "of-tasks" }, heading, rows);
  return make("div", { className: "card" }, make("h3", { id: `${kind}-count` }, title), table);
}

function showTrainingTasks() {
  const run = runs[byId("trained-run").value];
  const counts = run.task_counts;
  byId("training-tasks").hidden = runs.every((one) => !one.task_counts.tried);
  // Where roles play each other, no one reward says that a task is solved.
  const canBeSolved = !counts["by-role"] || counts.never > 0 || counts.always > 0;
  const isShown = (kind) => (kind === "never" || kind === "always" ? canBeSolved : counts[kind] > 0);
  byId("task-lists").replaceChildren(...Object.keys(TASK_KINDS).filter(isShown).map((kind) => trainingList(run, kind)));
  const solving = canBeSolved ? [`An episode is solved at a reward of ${run.pass_reward} (--eval-pass-reward).`] : [];
  byId("solving").textContent = [...solving, "A reward is the mean of the scored episodes.", ...caveats(run)].join(" ");
}

byId("before").onchange = showTasks;
byId("after").onchange = showTasks;
byId("trained-run").onchange = showTrainingTasks;
