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

function passesFilters(episode) {
  const group = byId("group").value;
  const low = byId("low").value;
  const high = byId("high").value;
  if (group && String(episode.group) !== group) return false;
  if (!low && !high) return true;
  if (!episode.scored) return false;
  const reward = rounded(Number(episode.reward));
  return rounded(Number(low || -Infinity)) <= reward && reward <= rounded(Number(high || Infinity));
}

function episodeRow(episode, place) {
  const reward = episode.scored ? short(episode.reward) : "–";
  const trained = { trained: "yes", "not trained": "no", "not known": "?" }[episode.use.label];
  const row = tableRow("td", [episode.group, reward, episode.turns.length, episode.stop_reason, trained]);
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
  showTokens(chosenRun(), listed[place].episode);
}

function countText() {
  const run = chosenRun();
  const held = Object.keys(run.episodes).length;
  const leftOut = run.left_out[byId("step").value];
  const total = run.totals[byId("step").value] ?? 0;
  let text = `${listed.length < total ? `${listed.length} of ` : ""}${counted(total, "episode")}. `;
  if (leftOut) text += `This step has ${leftOut} more that did not fit in this file: raise --max-mb. `;
  return `${text}The file has ${held} of the ${run.logged} logged steps and evaluations.`;
}

function listEpisodes(wantedPlace = 0) {
  const episodes = chosenEpisodes().filter(passesFilters);
  listed = episodes.map((episode, place) => ({ episode, row: episodeRow(episode, place) }));
  const heading = tableRow("th", ["group", "reward", "turns", "stop", "trained"]);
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
