// Drawing the curves, and saving them. Plotly reads markup in its labels, so a run's text is escaped there.

// Plotly's named dashes grow with a line's width. These do not, so the dashes of equal curves line up.
const DASHES = ["solid", "8px,5px", "2px,3px", "8px,3px,2px,3px", "16px,5px"];
const escaped = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");
const AXES = { step: "step", tokens: "sampled tokens", seconds: "seconds of training" };

function valueRange(curves) {
  const range = { low: Infinity, high: -Infinity };
  for (const curve of curves) {
    for (const { y } of curve.points) {
      if (y === null) continue;
      range.low = Math.min(range.low, y);
      range.high = Math.max(range.high, y);
    }
  }
  return range;
}

// Whether `other` lies on nearly all the points of `curve`.
function covers(other, curve, isClose) {
  const others = new Map(other.points.map(({ x, y }) => [x, y]));
  const covered = curve.points.filter(({ x, y }) => y !== null && others.get(x) != null && isClose(y, others.get(x)));
  return covered.length >= 0.8 * curve.points.length;
}

// A curve is wider than any that is drawn on top of it, so that equal curves show as stripes.
function lineWidths(curves, isClose) {
  const widths = curves.map(() => 1.8);
  for (let below = curves.length - 1; below >= 0; below--) {
    for (let above = below + 1; above < curves.length; above++) {
      if (covers(curves[above], curves[below], isClose)) widths[below] = Math.max(widths[below], widths[above] + 3);
    }
  }
  return widths;
}

function legendName(metric) {
  if (/^(env|role)\//.test(metric)) return "training";
  if (/^eval\/(env|role)\//.test(metric)) return "evaluation";
  return metric.replace(/^(stop|time)\//, "");
}

// A setting has a colour and a metric has a dash. With a single setting, metrics get the colours.
function lineStyle(curve) {
  if (settings.length === 1) return { color: colour(curve.metricIndex) };
  return { color: colour(curve.settingIndex), dash: DASHES[curve.metricIndex] };
}

function hoverText(point, curve) {
  if (point.y === null) return "";
  const value = point.error ? `${short(point.y)} ± ${rounded(point.error, 2)}` : short(point.y);
  const place = isStepAxis() ? `step ${point.x}` : `${short(point.x)} ${AXES[byId("axis").value]}`;
  const name = `${settings[curve.settingIndex].name} ${curve.metric}`;
  return [name, `${value} at ${place}`, ...remarksOn(point, curve)].map(escaped).join("<br>");
}

function traceOf(curve, width) {
  const values = curve.points.map((point) => point.y);
  // A point between two breaks has no line and no band, so it needs a marker and a bar.
  const isLone = (place) => values[place - 1] == null && values[place + 1] == null;
  const sizes = values.map((_, place) => (values.length < 8 || isLone(place) ? width + 4 : 0));
  const hasBar = (place) => curve.seedCount === 1 || isLone(place);
  const bars = curve.points.map(({ error }, place) => (error && hasBar(place) ? error : NaN));
  const style = lineStyle(curve);
  const symbol = curve.isPartial ? "circle-open" : "circle";
  return {
    x: curve.points.map((point) => point.x),
    y: values,
    text: curve.points.map((point) => hoverText(point, curve)),
    error_y: { array: bars, visible: bars.some(Boolean), thickness: 1, color: style.color },
    mode: sizes.some(Boolean) ? "lines+markers" : "lines",
    marker: { size: sizes, opacity: 1, symbol, line: { width: 1.5, color: style.color } },
    line: { ...style, width },
    opacity: curve.isPartial ? 0.7 : 1,
    name: escaped(legendName(curve.metric)),
    hovertemplate: "%{text}<extra></extra>",
    meta: escaped(`${settings[curve.settingIndex].name} ${curve.metric}${curve.isPartial ? ", fewer seeds" : ""}`),
    legendgroup: curve.metric,
  };
}

// One outline for each unbroken part of the curve.
function bandOf(curve) {
  const parts = [[]];
  for (const point of curve.points) {
    if (point.y === null) parts.push([]);
    else parts.at(-1).push(point);
  }
  const edge = (points, sign) => points.map((point) => [point.x, point.y + sign * point.error]);
  const outline = (points) => [[null, null], ...edge(points, 1), ...edge(points, -1).reverse()];
  const corners = parts.filter((points) => points.length > 1).flatMap(outline).slice(1);
  return {
    x: corners.map(([x]) => x),
    y: corners.map(([, y]) => y),
    mode: "none",
    fill: "toself",
    fillcolor: lineStyle(curve).color,
    opacity: curve.isPartial ? 0.1 : 0.18,
    hoverinfo: "skip",
    showlegend: false,
    legendgroup: curve.metric,
  };
}

function valueAxis(range, logScale) {
  // Plotly gives a constant a range of 1 on each side, in which a learning rate looks like 0.
  const isConstant = range.low !== 0 && range.high - range.low <= 1e-9 * Math.abs(range.low);
  if (isConstant && Math.abs(range.low) < 0.5) {
    return { type: "linear", exponentformat: "e", range: [Math.min(0, 2 * range.low), Math.max(0, 2 * range.low)] };
  }
  // A log axis cannot show 0, and within one power of ten it may have no tick at all.
  const isLog = logScale && range.low > 0 && range.high >= 10 * range.low;
  if (!isLog) return { type: "linear", exponentformat: "e" };
  // With a format, Plotly writes 2e-6 in full, and not as a bare 2. "D2" has ticks at 1, 2 and 5.
  const axis = { type: "log", tickformat: range.low < 1e-3 ? "~e" : "~g" };
  if (range.high < 1000 * range.low) axis.dtick = "D2";
  return axis;
}

// `hasLegend` is for a chart whose title does not name its metrics, even if only one of them is drawn.
function plot(card, metrics, logScale, hasLegend) {
  const curves = curvesOf(metrics);
  const range = valueRange(curves);
  const yAxis = valueAxis(range, logScale);
  const height = yAxis.type === "log" ? Math.log : Number;
  const pixel = (height(range.high) - height(range.low)) / 150;
  const widths = lineWidths(curves, (first, second) => Math.abs(height(first) - height(second)) <= pixel);
  const traces = curves.map((curve, index) => {
    const isFirstOfMetric = curve === curves.find((other) => other.metric === curve.metric);
    return { ...traceOf(curve, widths[index]), showlegend: isFirstOfMetric };
  });
  traces.push(...curves.filter((curve) => curve.seedCount > 1).map(bandOf).filter((band) => band.x.length));

  const places = curves.flatMap((curve) => [curve.points[0].x, curve.points.at(-1).x]);
  const hasFewSteps = isStepAxis() && Math.max(...places) - Math.min(...places) < 8;
  const axis = { gridcolor: "#edf0f3", zeroline: false, automargin: true };
  const drawnSettings = [...new Set(curves.map((curve) => curve.settingIndex))];
  const layout = {
    margin: { l: 40, r: 8, t: 6, b: 34 },
    font: { size: 11, color: "#4b5666", family: "system-ui, sans-serif" },
    xaxis: { ...axis, title: { text: AXES[byId("axis").value], standoff: 2 }, dtick: hasFewSteps ? 1 : undefined },
    yaxis: { ...axis, ...yAxis },
    legend: { orientation: "h", y: 1, yanchor: "bottom" },
    showlegend: Boolean(hasLegend),
    hoverlabel: { font: { size: 11 }, align: "left" },
    shapes: drawnSettings.flatMap((settingIndex) => marksOf(settingIndex, metrics)),
  };
  Plotly.react(card.querySelector(".plot"), traces, layout, { displayModeBar: false, responsive: true });
  if (runs.length > 1) card.querySelector(".run-legend").replaceChildren(...drawnSettings.map(settingName));
  const notes = notesOn(curves);
  card.querySelector(".notes").replaceChildren(...notes.map(note));
  const name = metrics[0].replaceAll(/\W/g, "-");
  card.querySelector(".svg").onclick = async () => download(`${name}.svg`, await asSvg(traces, layout, metrics, notes));
  card.querySelector(".csv").onclick = () => download(`${name}.csv`, asCsv(curves));
}

// A dotted line after each step at which a run changed its flags, and a dashed one where it changed its evaluation.
function marksOf(settingIndex, metrics) {
  const seeds = settings[settingIndex].runs.map((index) => runs[index]);
  const marks = (stepsOf, style) => {
    const places = new Set(seeds.flatMap((run) => stepsOf(run).map((step) => placeOf(run, step))));
    const line = { color: colour(settingIndex), ...style };
    const mark = (x) => ({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line });
    return [...places].filter((x) => x != null).map(mark);
  };
  const isOfEvaluation = metrics.some((metric) => metric.startsWith("eval/"));
  return [
    ...marks((run) => run.changes.map((change) => change.step), { width: 1, dash: "dot" }),
    ...marks((run) => (isOfEvaluation ? run.evaluation_breaks : []), { width: 1.5, dash: "dash" }),
  ];
}

function notesOn(curves) {
  const notes = [];
  if (curves.some((curve) => curve.isPartial)) notes.push("Faint lines and hollow points lack some of the seeds.");
  if (curves.some((curve) => curve.isEarlier)) notes.push("After a dashed line, evaluations measure something else.");
  if (curves.some((curve) => curve.points.some((point) => point.unscored))) {
    notes.push("Some episodes were not scored, and are in no mean.");
  }
  return notes;
}

// The page's legend of settings is outside the plot, so the file gets one of its own. It grows until that fits.
function asSvg(traces, layout, metrics, notes) {
  const names = traces.map((trace) => trace.meta);
  const isFirstOfName = (place) => Boolean(names[place]) && names.indexOf(names[place]) === place;
  const named = (trace, place) => ({ ...trace, name: trace.meta, showlegend: isFirstOfName(place), legendgroup: "" });
  const listed = names.filter((_, place) => isFirstOfName(place));
  const top = 10 + 16 * notes.length;
  const ownLayout = {
    ...layout,
    title: { text: notes.join("<br>"), font: { size: 11 }, x: 0.01, y: 1, yanchor: "top", pad: { t: 16 } },
    margin: { ...layout.margin, t: top },
    yaxis: { ...layout.yaxis, title: { text: escaped(metrics.join(", ")) } },
    legend: { orientation: "v" },
    showlegend: true,
  };
  const width = 640 + 7 * Math.max(...listed.map((name) => name.length));
  const height = top + Math.max(400, 80 + 20 * listed.length);
  return Plotly.toImage({ data: traces.map(named), layout: ownLayout }, { format: "svg", width, height });
}

function asCsv(curves) {
  // A spreadsheet would run a name that starts as a formula does.
  const text = (name) => `"${name.replace(/^[=+\-@]/, "'$&").replaceAll('"', '""')}"`;
  const entries = curves.flatMap((curve) => curve.points.map((point) => ({ ...point, curve })));
  const rank = ({ curve }) =>
    curves.findIndex((one) => one.settingIndex === curve.settingIndex && one.metric === curve.metric);
  entries.sort((first, second) => rank(first) - rank(second) || first.x - second.x);
  const lines = [["setting", "metric", byId("axis").value, "value", "standard_error", "seeds", "remarks"]];
  for (const point of entries.filter((entry) => !entry.isGap)) {
    const { x, y, error, seeds, curve } = point;
    const names = [text(settings[curve.settingIndex].name), text(curve.metric)];
    const remarks = text(remarksOn(point, curve).join("; "));
    lines.push([...names, x, y, seeds.length > 1 || error ? error : "", seeds.length, remarks]);
  }
  return `data:text/csv;charset=utf-8,${encodeURIComponent(`${lines.join("\n")}\n`)}`;
}

const download = (name, address) => make("a", { download: name, href: address }).click();

function addCard(heading) {
  const saveAs = (form) => make("button", { className: form.toLowerCase(), title: `Save as ${form}` }, form);
  const area = make("div", { className: "plot" });
  // Plotly would take a swipe for a zoom. It never hears of the touch, so the page scrolls.
  area.addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });
  const saving = make("div", { className: "save" }, saveAs("SVG"), saveAs("CSV"));
  const parts = [saving, heading, area, make("div", { className: "run-legend" }), make("div", { className: "notes" })];
  return byId("charts").appendChild(make("div", { className: "card" }, parts));
}

const metricMenu = make("select", { id: "metric", ariaLabel: "any metric" });
metricMenu.setAttribute("autocomplete", "off");

const cards = []; // The arguments of `plot` for each chart.
let drawnAxis = null;

function drawCharts() {
  if (drawnAxis !== byId("axis").value) cards.forEach((card) => plot(...card));
  drawnAxis = byId("axis").value;
  if (metricMenu.isConnected) plot(metricMenu.parentElement, [metricMenu.value], false, false);
}

// Of several metrics, those that are always 0 are left out, such as a stop reason that never came.
function metricsToDraw(chart) {
  const present = chart.metrics.filter((metric) => runs.some((run) => rowsWith(run, metric).length));
  const notZero = present.filter((metric) => runs.some((run) => run.rows.some((row) => row[metric])));
  const isOfEnv = chart.title.startsWith("env/");
  return notZero.length && !isOfEnv ? notZero : present;
}

function showCharts() {
  const names = [...new Set(runs.flatMap((run) => run.rows.flatMap(Object.keys)))].filter((name) => name !== "step");
  if (!names.length) return byId("charts").append(note("No step has been logged yet."));
  if (stride > 1) {
    byId("thinned").append(`To keep this file small, the curves show one step in ${stride}. Raise --max-mb.`);
  }
  for (const chart of charts) {
    const metrics = metricsToDraw(chart);
    if (!metrics.length) continue;
    cards.push([addCard(make("h3", {}, chart.title)), metrics, chart.log_scale, chart.metrics.length > 1]);
  }
  addCard(metricMenu);
  setOptions(metricMenu, names.sort().map((name) => [name, name]));
  pick(metricMenu, "template/rewrites");
}
