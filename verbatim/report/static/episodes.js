// The list of episodes, and the controls that filter it.

let listed = []; // The episodes that pass the filters, each with its row.
let chosenPlace = 0;
const chosenRun = () => runs[byId("run").value];
const chosenEpisodes = () => chosenRun().episodes[byId("step").value] ?? [];

// If the run lacks the step that is wanted, it shows its nearest one, of the same kind if it has any.
function offerSteps(wanted) {
  const names = Object.keys(chosenRun().episodes);
  setOptions(byId("step"), names.map((name) => [name, stepLabel(name)]));
  if (!wanted) return;
  const sameKind = names.filter((name) => isEvaluation(name) === isEvaluation(wanted));
  const distance = (name) => Math.abs(stepNumber(name) - stepNumber(wanted));
  const candidates = sameKind.length ? sameKind : names;
  pick(byId("step"), candidates.sort((first, second) => distance(first) - distance(second))[0]);
}

function offerGroups(wanted) {
  const groups = [...new Set(chosenEpisodes().map((episode) => episode.group))];
  setOptions(byId("group"), [["", "all"], ...groups.map((group) => [group, group])]);
  pick(byId("group"), wanted);
}

// An episode is in a range of rewards if any of its roles is. One that was not scored has none.
function passesFilters(group, rewards) {
  const low = byId("low").value;
  const high = byId("high").value;
  if (byId("group").value && String(group) !== byId("group").value) return false;
  if (!low && !high) return true;
  const [least, most] = [rounded(Number(low || -Infinity)), rounded(Number(high || Infinity))];
  return rewards.map((reward) => rounded(Number(reward))).some((reward) => least <= reward && reward <= most);
}

// Whether the episode gave a gradient, as the run recorded it: a word for the list, and a sentence.
function gradientOf(episode) {
  if (isEvaluation(byId("step").value)) return { word: "no", text: "An evaluation gives no gradient." };
  if (episode.gave_gradient === true) return { word: "yes", text: "This episode gave a gradient." };
  if (episode.gave_gradient === false) return { word: "no", text: "This episode gave no gradient." };
  return { word: "?", text: "The run has not recorded whether this episode gave a gradient." };
}

function episodeRow(episode, place) {
  const turns = episode.restarted ? `${episode.turns.length}\nrestarted` : episode.turns.length;
  const cells = [episode.group, rewardsText(episode.rewards), turns, episode.stop_reason, gradientOf(episode).word];
  const row = tableRow("td", cells);
  row.id = `episode-${place}`;
  row.tabIndex = -1;
  row.onclick = () => openEpisode(place);
  return row;
}

// Only the chosen row is a stop for Tab, so that Tab goes on to its conversation.
function openEpisode(place) {
  chosenPlace = place;
  listed.forEach(({ row }, index) => {
    row.classList.toggle("chosen", index === place);
    row.tabIndex = index === place ? 0 : -1;
  });
  showConversation(listed[place].episode);
  showTokens(chosenRun(), listed[place].episode, gradientOf(listed[place].episode));
}

// The logged episodes are no fair sample, so a filter also counts over all that the step sampled.
function matchText(run, name) {
  const all = counted(run.counts[name].sampled, "episode");
  const isFiltered = ["group", "low", "high"].some((id) => byId(id).value);
  if (!isFiltered) return `${listed.length} of ${all} shown.`;
  if (!run.earned[name]) return `${listed.length} shown. This file cannot tell how many of all ${all} match.`;
  const matching = run.earned[name].filter(([group, rewards]) => passesFilters(group, rewards));
  return `${sum(matching.map(([, , count]) => count))} of ${all} match, and ${listed.length} of those are shown.`;
}

function countText() {
  const run = chosenRun();
  const name = byId("step").value;
  if (!name) return "This file has no episodes of the run.";
  const { sampled, logged, offered } = run.counts[name];
  const leftOut = offered - chosenEpisodes().length;
  const steps = Object.keys(run.episodes).length;
  const sentences = [matchText(run, name)];
  if (logged < sampled) sentences.push(`The run logged ${logged} of the ${sampled} whole.`);
  if (offered < logged) sentences.push(`The report read ${offered} of the ${logged} logged: raise --episodes.`);
  if (leftOut) sentences.push(`This step has ${leftOut} more that did not fit in this file: raise --max-mb.`);
  if (steps < run.episode_files) {
    sentences.push(`The file has ${steps} of the ${run.episode_files} logged steps and evaluations: raise --steps.`);
  }
  return sentences.join(" ");
}

function listEpisodes(wantedPlace = 0) {
  const episodes = chosenEpisodes().filter((episode) => passesFilters(episode.group, Object.values(episode.rewards)));
  listed = episodes.map((episode, place) => ({ episode, row: episodeRow(episode, place) }));
  const heading = tableRow("th", ["group", "reward", "turns", "stop", "gradient"]);
  byId("list").replaceChildren(heading, ...listed.map(({ row }) => row));
  byId("list").parentElement.scrollTop = 0;
  byId("count").textContent = countText();
  if (listed.length) return openEpisode(listed[wantedPlace] ? wantedPlace : 0);
  byId("conversation").replaceChildren(note("No episode matches."));
  clearTokens();
}

byId("list").onkeydown = (event) => {
  const targets = { ArrowDown: chosenPlace + 1, ArrowUp: chosenPlace - 1, Home: 0, End: listed.length - 1 };
  const place = targets[event.key];
  if (!listed[place]) return;
  event.preventDefault();
  listed[place].row.focus();
  listed[place].row.click();
};
byId("run").onchange = () => {
  offerSteps(byId("step").value);
  offerGroups(byId("group").value);
  listEpisodes();
};
byId("step").onchange = () => {
  offerGroups("");
  listEpisodes();
};
byId("group").onchange = () => listEpisodes();
byId("low").oninput = () => listEpisodes();
byId("high").oninput = () => listEpisodes();
