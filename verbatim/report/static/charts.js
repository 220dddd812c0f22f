// The curves. Plotly reads markup in its labels, so a run's text is escaped there.

// Plotly's named dashes grow with a line's width. These do not, so the dashes of equal curves line up.
const DASHES = ["solid", "8px,5px", "2px,3px", "8px,3px,2px,3px", "16px,5px"];
const escaped = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");
// A value that is not finite is logged as null. It stays, and breaks the line.
const rowsWith = (run, metric) => run.rows.filter((row) => metric in row);

const AXES = { step: "step", tokens: "sampled tokens", seconds: "seconds of training" };

// Where a step of a run lies on the x axis.
function placeOf(run, step) {
  const axis = byId("axis").value;
  return axis === "step" ? step : run.costs[step]?.[axis];
}

// A run's value at x, on the straight line between its two nearest points.
function valueAt(points, x) {
  const next = points.findIndex((point) => point.x >= x);
  const [before, after] = [points[next - 1], points[next]];
  if (after.x === x) return after.y;
  if (before.y === null || after.y === null) return null;
  return before.y + ((after.y - before.y) * (x - before.x)) / (after.x - before.x);
}

// The mean over seeds and its standard error, on the stretch that all of them cover.
function overSeeds(seeds) {
  const first = Math.max(...seeds.map((points) => points[0].x));
  const last = Math.min(...seeds.map((points) => points.at(-1).x));
  const places = [first, ...seeds[0].map((point) => point.x), last].filter((x) => first <= x && x <= last);
  return [...new Set(places)].map((x) => {
    const values = seeds.map((points) => valueAt(points, x));
    if (values.includes(null)) return { x, y: null, error: 0 };
    const y = values.reduce((sum, value) => sum + value) / values.length;
    const variance = values.reduce((sum, value) => sum + (value - y) ** 2, 0) / (values.length - 1);
    return { x, y, error: Math.sqrt(variance / values.length) };
  });
}

// One for each setting and metric.
function curvesOf(metrics) {
  const curves = [];
  settings.forEach((setting, settingIndex) => {
    metrics.forEach((metric, metricIndex) => {
      const errorOf = (row) => row[`${metric}_stderr`] ?? 0;
      const pointOf = (run, row) => ({ x: placeOf(run, row.step), y: row[metric], error: errorOf(row) });
      const pointsOf = (run) => rowsWith(run, metric).map((row) => pointOf(run, row));
      const seeds = setting.runs.map((index) => pointsOf(runs[index])).filter((points) => points.length);
      const drawn = seeds.length > 1 ? overSeeds(seeds) : (seeds[0] ?? []);
      const points = new Map(drawn.map((point) => [point.x, point.y]));
      if (drawn.length) curves.push({ settingIndex, metric, metricIndex, seedCount: seeds.length, drawn, points });
    });
  });
  return curves;
}

function valueRange(curves) {
  const range = { low: Infinity, high: -Infinity };
  for (const curve of curves) {
    for (const value of curve.points.values()) {
      if (value === null) continue;
      range.low = Math.min(range.low, value);
      range.high = Math.max(range.high, value);
    }
  }
  return range;
}

// Whether `other` lies on nearly all the points of `curve`.
function covers(other, curve, isClose) {
  let covered = 0;
  for (const [step, value] of curve.points) {
    const otherValue = other.points.get(step);
    if (value !== null && otherValue != null && isClose(value, otherValue)) covered += 1;
  }
  return covered >= 0.8 * curve.points.size;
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

function traceOf(curve, width) {
  const values = curve.drawn.map((point) => point.y);
  const errors = curve.drawn.map((point) => point.error);
  const hasBars = errors.some(Boolean) && (curve.seedCount === 1 || values.length === 1);
  // A point between two breaks has no line, so it needs a marker.
  const hasMarker = (place) => values.length < 8 || (values[place - 1] == null && values[place + 1] == null);
  const sizes = values.map((_, place) => (hasMarker(place) ? width + 4 : 0));
  return {
    x: curve.drawn.map((point) => point.x),
    y: values,
    text: values.map(short),
    error_y: { array: errors, visible: hasBars, thickness: 1 },
    mode: sizes.some(Boolean) ? "lines+markers" : "lines",
    marker: { size: sizes, opacity: 1, line: { width: 0 } },
    line: { ...lineStyle(curve), width },
    name: escaped(legendName(curve.metric)),
    hovertemplate: "%{text} at %{x}<extra>%{meta}</extra>",
    meta: escaped(`${settings[curve.settingIndex].name} ${curve.metric}`),
    legendgroup: curve.metric,
  };
}

function bandOf(curve) {
  const points = curve.drawn.filter((point) => point.y !== null);
  const edge = (sign) => points.map((point) => [point.x, point.y + sign * point.error]);
  const outline = [...edge(1), ...edge(-1).reverse()];
  return {
    x: outline.map(([x]) => x),
    y: outline.map(([, y]) => y),
    mode: "none",
    fill: "toself",
    fillcolor: lineStyle(curve).color,
    opacity: 0.18,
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

function plot(card, metrics, logScale) {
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
  traces.push(...curves.filter((curve) => curve.seedCount > 1).map(bandOf));

  const places = curves.flatMap((curve) => [curve.drawn[0].x, curve.drawn.at(-1).x]);
  const hasFewSteps = byId("axis").value === "step" && Math.max(...places) - Math.min(...places) < 8;
  const axis = { gridcolor: "#edf0f3", zeroline: false, automargin: true };
  const drawnSettings = [...new Set(curves.map((curve) => curve.settingIndex))];
  const layout = {
    margin: { l: 40, r: 8, t: 6, b: 34 },
    font: { size: 11, color: "#4b5666", family: "system-ui, sans-serif" },
    xaxis: { ...axis, title: { text: AXES[byId("axis").value], standoff: 2 }, dtick: hasFewSteps ? 1 : undefined },
    yaxis: { ...axis, ...yAxis },
    legend: { orientation: "h", y: 1, yanchor: "bottom" },
    showlegend: metrics.length > 1,
    shapes: drawnSettings.flatMap(changeMarks),
  };
  Plotly.react(card.querySelector(".plot"), traces, layout, { displayModeBar: false, responsive: true });
  if (runs.length > 1) card.querySelector(".run-legend").replaceChildren(...drawnSettings.map(settingName));
  const name = metrics[0].replaceAll(/\W/g, "-");
  card.querySelector(".svg").onclick = async () => download(`${name}.svg`, await asSvg(traces, layout, metrics));
  card.querySelector(".csv").onclick = () => download(`${name}.csv`, asCsv(curves));
}

function changeMarks(settingIndex) {
  const run = runs[settings[settingIndex].runs[0]];
  const places = [...new Set(run.changes.map((change) => placeOf(run, change.step)))].filter((x) => x != null);
  const line = { color: colour(settingIndex), width: 1, dash: "dot" };
  return places.map((x) => ({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line }));
}

// The page's legend of settings is outside the plot, so the file gets one of its own.
function asSvg(traces, layout, metrics) {
  const named = (trace) => ({ ...trace, name: trace.meta, showlegend: Boolean(trace.meta), legendgroup: "" });
  const yaxis = { ...layout.yaxis, title: { text: escaped(metrics.join(", ")) } };
  const figure = { data: traces.map(named), layout: { ...layout, yaxis, showlegend: true } };
  return Plotly.toImage(figure, { format: "svg", width: 640, height: 400 });
}

function asCsv(curves) {
  // A spreadsheet would run a name that starts as a formula does.
  const text = (name) => `"${name.replace(/^[=+\-@]/, "'$&").replaceAll('"', '""')}"`;
  const lines = [["setting", "metric", byId("axis").value, "value", "standard_error", "seeds"]];
  for (const { settingIndex, metric, seedCount, drawn } of curves) {
    const names = [text(settings[settingIndex].name), text(metric)];
    for (const { x, y, error } of drawn) lines.push([...names, x, y, seedCount > 1 || error ? error : "", seedCount]);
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
  const parts = [saving, heading, area, make("div", { className: "run-legend" })];
  return byId("charts").appendChild(make("div", { className: "card" }, parts));
}

const metricMenu = make("select", { id: "metric", ariaLabel: "any metric" });
metricMenu.setAttribute("autocomplete", "off");

const cards = []; // Each chart's element and metrics, and whether it may have a log scale.
let drawnAxis = null;

function drawCharts() {
  if (drawnAxis !== byId("axis").value) cards.forEach((card) => plot(...card));
  drawnAxis = byId("axis").value;
  if (metricMenu.isConnected) plot(metricMenu.parentElement, [metricMenu.value], false);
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
  if (runs[0].stride > 1) {
    byId("thinned").append(`To keep this file small, the curves show one step in ${runs[0].stride}. Raise --max-mb.`);
  }
  for (const chart of charts) {
    const metrics = metricsToDraw(chart);
    if (metrics.length) cards.push([addCard(make("h3", {}, chart.title)), metrics, chart.log_scale]);
  }
  addCard(metricMenu);
  setOptions(metricMenu, names.sort().map((name) => [name, name]));
  pick(metricMenu, "template/rewrites");
}
