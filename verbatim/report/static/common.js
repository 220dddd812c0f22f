// What the report's scripts share. Text from a run only ever becomes a text node.
"use strict";
const byId = (id) => document.getElementById(id);
const { runs, settings, final, charts, pictures, stride } = JSON.parse(byId("data").textContent);

// This undoes `_packed` in page.py.
function unpacked({ keys, rows }) {
  return rows.map(([place, ...values]) => Object.fromEntries(keys[place].map((key, index) => [key, values[index]])));
}

for (const run of runs) {
  run.rows = unpacked(run.rows);
  for (const name of Object.keys(run.tasks)) run.tasks[name] = unpacked(run.tasks[name]);
}

const COLOURS = ["#2563eb", "#ea580c", "#059669", "#9333ea", "#dc2626", "#0891b2", "#a16207", "#db2777"];
// Further colours go round the wheel by the golden angle, so none comes twice. They are darker or lighter than those.
const colour = (index) => COLOURS[index] ?? `hsl(${(index * 137.5 + 65) % 360}, 60%, ${index % 2 ? 62 : 24}%)`;
const settingOf = (runIndex) => settings.findIndex((setting) => setting.runs.includes(runIndex));

// Twelve digits hide the noise of a sum, such as 0.30000000000000004.
const MAX_DIGITS = 12;
const rounded = (value, digits = MAX_DIGITS) => Number(value.toPrecision(digits));

// Four digits, and more where those would pass for a whole number: 0.99996 is not 1.
function short(value) {
  if (typeof value !== "number" || Number.isInteger(value)) return asText(value);
  let digits = 4;
  while (digits < MAX_DIGITS && Number.isInteger(rounded(value, digits))) digits += 1;
  return String(rounded(value, digits));
}

const sum = (values) => values.reduce((total, value) => total + value, 0);
const mean = (values) => sum(values) / values.length;

function asText(value) {
  if (value == null) return "–";
  return typeof value === "object" ? JSON.stringify(value) : String(value);
}

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) element.append(child);
  return element;
}

const tableRow = (tag, cells) => make("tr", {}, cells.map((cell) => make(tag, {}, cell)));
const note = (text) => make("div", { className: "quiet" }, text);
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

function withDot(settingIndex, name) {
  const dot = make("span", { className: "dot", style: `background: ${colour(settingIndex)}` });
  return make("span", { className: "run-name" }, dot, name);
}

const runName = (index) => withDot(settingOf(index), runs[index].name);
const settingName = (index) => withDot(index, settings[index].name);

function setOptions(select, pairs) {
  select.replaceChildren(...pairs.map(([value, text]) => new Option(text, value)));
}

// A menu keeps its choice if it does not offer `value`.
function pick(select, value) {
  if ([...select.options].some((option) => option.value === String(value))) select.value = value;
}

// The episodes of a step are named as their file is: step-000002 or eval-000002.
const stepNumber = (name) => Number(name.split("-")[1]);
const isEvaluation = (name) => name.startsWith("eval");
const stepLabel = (name) => (isEvaluation(name) ? `evaluation at ${stepNumber(name)}` : String(stepNumber(name)));

// A value that is not finite is logged as null. It stays, and breaks the line.
const rowsWith = (run, metric) => run.rows.filter((row) => metric in row);

// How often the run changed what a metric measures, after it logged this step.
function breaksAfter(run, step, metric) {
  return metric.startsWith("eval/") ? run.evaluation_breaks.filter((lastOld) => step <= lastOld).length : 0;
}

// What a mean reward over these rows leaves out, as `_unscored` in seeds.py says it. It is empty if that is nothing.
function unscoredText(rows, metric) {
  const isOfEvaluation = /^eval\/(reward$|pass@)/.test(metric);
  if (!isOfEvaluation && metric !== "reward/mean") return "";
  const total = (name) => sum(rows.map((row) => row[name] ?? 0));
  const prefix = isOfEvaluation ? "eval" : "episode";
  const count = total(`${prefix}/failed`) + total(`${prefix}/skipped`);
  const share = isOfEvaluation ? total("eval/unscored") / rows.length : count / total("episode/count");
  if (share) return `${rounded(100 * share, 3)}% not scored`;
  return count ? `${count} not scored` : "";
}

// `rewards` are by role. Several each get a line with the role's name.
function rewardsText(rewards) {
  const entries = Object.entries(rewards);
  if (entries.length < 2) return short(entries[0]?.[1]);
  return entries.map(([role, reward]) => `${role} ${short(reward)}`).join("\n");
}
