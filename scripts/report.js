// Draws report.html. Text from a run only ever becomes a text node, and is escaped where Plotly would read markup.
"use strict";
const byId = (id) => document.getElementById(id);
const { runs, charts } = JSON.parse(byId("data").textContent);
const COLOURS = ["#2563eb", "#ea580c", "#059669", "#9333ea", "#dc2626", "#0891b2", "#a16207", "#db2777"];
const DASHES = ["solid", "dash", "dot", "dashdot", "longdash"];
const colour = (index) => COLOURS[index % COLOURS.length];
const short = (value) => (value == null ? "–" : String(Number(value.toPrecision(3))));
const escaped = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");
const logged = (run, metric) => run.rows.filter((row) => row[metric] != null);

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) element.append(child);
  return element;
}
const tableRow = (tag, cells) => make("tr", {}, cells.map((cell) => make(tag, {}, cell)));
const note = (text) => make("div", { className: "quiet" }, text);
const setOptions = (select, pairs) => select.replaceChildren(...pairs.map(([value, text]) => new Option(text, value)));

function showRuns() {
  const names = [...new Set(runs.flatMap((run) => Object.keys(run.flags)))].filter((name) => name !== "out");
  const text = (flag) => (flag == null ? "–" : typeof flag === "object" ? JSON.stringify(flag) : String(flag));
  const values = (name) => runs.map((run) => text(run.flags[name]));
  const differing = names.filter((name) => new Set(values(name)).size > 1);
  const shared = ["model", "env"].filter((name) => !differing.includes(name));
  const dashed = (name) => `--${name.replaceAll("_", "-")}`;
  const change = (run, metric) => {
    const rows = logged(run, metric);
    return rows.length ? `${short(rows[0][metric])} → ${short(rows.at(-1)[metric])}` : "–";
  };
  // The first run shows each flag that differs anywhere, and the others show where they part from it.
  const chips = (index) =>
    differing
      .filter((name) => !index || values(name)[index] !== values(name)[0])
      .map((name) => make("code", { className: "chip" }, `${dashed(name)} ${values(name)[index]}`));
  byId("subject").append(shared.map((name) => runs[0].flags[name]).filter(Boolean).join(" · "));
  byId("runs").append(
    tableRow("th", ["run", "steps", "reward", "evaluation", differing.length ? "flags that differ" : ""]),
    ...runs.map((run, index) =>
      tableRow("td", [
        [make("span", { className: "dot", style: `background: ${colour(index)}` }), run.name],
        run.rows.at(-1)?.step ?? 0,
        change(run, "reward/mean"),
        change(run, "eval/reward"),
        chips(index),
      ]),
    ),
  );
  byId("flags").append(
    tableRow("th", ["flag", ...runs.map((run) => run.name)]),
    ...names.map((name) => tableRow("td", [dashed(name), ...values(name)])),
  );
}

// A run has a colour and a metric has a dash. With a single run, metrics get the colours.
function plot(element, metrics, logScale) {
  const traces = runs.flatMap((run, runIndex) =>
    metrics.map((metric, index) => {
      const rows = logged(run, metric);
      const line = runs.length > 1 ? { color: colour(runIndex), dash: DASHES[index] } : { color: colour(index) };
      const errors = rows.map((row) => row[`${metric}_stderr`] ?? 0);
      return {
        x: rows.map((row) => row.step),
        y: rows.map((row) => row[metric]),
        error_y: { array: errors, visible: errors.some(Boolean), thickness: 1 },
        mode: rows.length < 8 && metrics.length < 3 || rows.length < 2 ? "lines+markers" : "lines",
        line: { ...line, width: 1.8 },
        name: escaped(metric.replace(/^(stop|time)\//, "")),
        hovertemplate: `%{y:.4g} at step %{x}<extra>%{meta}</extra>`,
        meta: escaped(`${run.name} ${metric}`),
        legendgroup: metric,
        showlegend: metrics.length > 1 && run === runs.find((other) => logged(other, metric).length),
      };
    }),
  );
  const lastStep = Math.max(...runs.map((run) => run.rows.at(-1)?.step ?? 0));
  const axis = { gridcolor: "#edf0f3", zeroline: false, automargin: true };
  const layout = {
    margin: { l: 40, r: 8, t: 6, b: 34 },
    font: { size: 11, color: "#4b5666", family: "system-ui, sans-serif" },
    xaxis: { ...axis, title: { text: "step", standoff: 2 }, dtick: lastStep < 8 ? 1 : undefined },
    yaxis: { ...axis, type: logScale ? "log" : "linear", exponentformat: "e", dtick: logScale ? "D2" : undefined },
    legend: { orientation: "h", y: 1, yanchor: "bottom" },
    showlegend: metrics.length > 1,
  };
  Plotly.react(element, traces, layout, { displayModeBar: false, responsive: true });
}

function showCharts() {
  const card = (heading) => {
    const element = make("div", { className: "plot" });
    byId("charts").append(make("div", { className: "card" }, heading, element));
    return element;
  };
  for (const chart of charts) {
    const metrics = chart.metrics.filter((metric) => runs.some((run) => run.rows.some((row) => row[metric])));
    const flat = chart.metrics.filter((metric) => runs.some((run) => logged(run, metric).length));
    if (flat.length) plot(card(make("h3", {}, chart.title)), metrics.length ? metrics : flat, chart.log_scale);
  }
  const names = [...new Set(runs.flatMap((run) => run.rows.flatMap(Object.keys)))].filter((name) => name !== "step");
  if (!names.length) return byId("charts").append(note("No step has been logged yet."));
  const select = make("select", { ariaLabel: "any metric", onchange: () => plot(element, [select.value], false) });
  const element = card(select);
  setOptions(select, names.sort().map((name) => [name, name]));
  if (names.includes("template/rewrites")) select.value = "template/rewrites";
  select.onchange();
}

function token(text, logprob) {
  const shown = text.replaceAll("\n", "↵\n") || "∅";
  if (logprob === undefined) return make("span", { className: "token" }, shown);
  const style = `background: rgba(249, 115, 22, ${0.85 * (1 - Math.exp(logprob / 2))})`;
  return make("span", { className: "token trained", style, title: `log-prob ${logprob}` }, shown);
}

function showEpisode(run, episode) {
  const messages = episode.messages.flatMap((message, place) => {
    const number = episode.contexts.findIndex((context) => context.reply === place);
    const turn = episode.turns[number];
    const startsContext = place > 0 && episode.contexts.some((context) => context.start === place);
    const divider = make("div", { className: "rewrite context" }, "A new context: the model sees only what follows.");
    const shown = make(
      "div",
      { className: turn ? "message sampled" : "message" },
      note(message.role + (turn ? ` · turn ${number + 1} · reward ${short(turn.reward)}` : "")),
      make("div", { className: "reasoning" }, message.reasoning_content ?? message.reasoning ?? message.thinking ?? ""),
      message.content,
      (message.tool_calls ?? []).map((call) => make("div", {}, make("code", {}, JSON.stringify(call.function)))),
    );
    return startsContext ? [divider, shown] : [shown];
  });
  if (episode.error) messages.push(make("div", { className: "message error" }, episode.error));
  byId("conversation").replaceChildren(note(episode.env), ...messages);
  byId("tokens").replaceChildren(
    ...episode.turns.map((turn, index) => {
      const rewrite = `History rewritten: ${turn.dropped} tokens are gone, and this turn goes on from token ${turn.kept}.`;
      return make(
        "div",
        { className: "turn" },
        note(`turn ${index + 1} · ${turn.ids.length} sampled · ended by ${turn.finish}`),
        turn.rewritten ? make("div", { className: "rewrite" }, rewrite) : [],
        make(
          "div",
          { className: "ids" },
          turn.prompt.map((id) => token(run.tokens[id])),
          turn.ids.map((id, place) => token(run.tokens[id], turn.logprobs[place])),
        ),
      );
    }),
  );
}

const chosenRun = () => runs[byId("run").value];
const chosenEpisodes = () => chosenRun().episodes[byId("step").value] ?? [];

function listEpisodes() {
  const [run, group] = [chosenRun(), byId("group").value];
  const [low, high] = [byId("low").value || -Infinity, byId("high").value || Infinity].map(Number);
  const episodes = chosenEpisodes().filter((e) => (!group || e.group == group) && low <= e.reward && e.reward <= high);
  const rows = episodes.map((episode) => {
    const failed = ["error", "timeout"].includes(episode.stop_reason);
    const row = tableRow("td", [episode.group, failed ? "–" : short(episode.reward), episode.turns.length, episode.stop_reason]);
    row.tabIndex = 0;
    row.onclick = row.onfocus = () => {
      for (const other of rows) other.classList.toggle("chosen", other === row);
      showEpisode(run, episode);
    };
    return row;
  });
  byId("list").replaceChildren(tableRow("th", ["group", "reward", "turns", "stop"]), ...rows);
  const sets = `${Object.keys(run.episodes).length} of the ${run.logged} logged steps and evaluations are in this file`;
  byId("count").textContent = `${episodes.length} episodes; ${sets}`;
  byId("conversation").replaceChildren(note("No episode matches."));
  byId("tokens").replaceChildren();
  rows[0]?.onclick();
}

byId("run").onchange = () => {
  const label = (name) => `${name.startsWith("eval") ? "evaluation at " : ""}${Number(name.split("-")[1])}`;
  setOptions(byId("step"), Object.keys(chosenRun().episodes).map((name) => [name, label(name)]));
  byId("step").onchange();
};
byId("step").onchange = () => {
  const groups = [...new Set(chosenEpisodes().map((episode) => episode.group))];
  setOptions(byId("group"), [["", "all"], ...groups.map((group) => [group, group])]);
  listEpisodes();
};
byId("group").onchange = byId("low").oninput = byId("high").oninput = listEpisodes;

showRuns();
showCharts();
byId("key").append("Grey is prompt. Trained tokens, by log-prob: ", ...[0, -1, -3, -8].map((n) => token(` ${n} `, n)));
setOptions(byId("run"), runs.map((run, index) => [index, run.name]));
byId("run").onchange();
