// The curves. Plotly reads markup in its labels, so a run's text is escaped there.

// Plotly's named dashes grow with a line's width. These do not, so the dashes of equal curves line up.
const DASHES = ["solid", "8px,5px", "2px,3px", "8px,3px,2px,3px", "16px,5px"];
const escaped = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");
// A value that is not finite is logged as null. It stays, and breaks the line.
const rowsWith = (run, metric) => run.rows.filter((row) => metric in row);

function curvesOf(metrics) {
  const curves = [];
  runs.forEach((run, runIndex) => {
    metrics.forEach((metric, metricIndex) => {
      const rows = rowsWith(run, metric);
      const points = new Map(rows.map((row) => [row.step, row[metric]]));
      if (rows.length) curves.push({ runIndex, metric, metricIndex, rows, points });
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

// A run has a colour and a metric has a dash. With a single run, metrics get the colours.
function lineStyle(curve) {
  if (runs.length === 1) return { color: colour(curve.metricIndex) };
  return { color: colour(curve.runIndex), dash: DASHES[curve.metricIndex] };
}

function traceOf(curve, width) {
  const values = [...curve.points.values()];
  const errors = curve.rows.map((row) => row[`${curve.metric}_stderr`] ?? 0);
  // A point between two breaks has no line, so it needs a marker.
  const hasMarker = (place) => values.length < 8 || (values[place - 1] == null && values[place + 1] == null);
  const sizes = values.map((_, place) => (hasMarker(place) ? width + 4 : 0));
  return {
    x: [...curve.points.keys()],
    y: values,
    text: values.map(short),
    error_y: { array: errors, visible: errors.some(Boolean), thickness: 1 },
    mode: sizes.some(Boolean) ? "lines+markers" : "lines",
    marker: { size: sizes, opacity: 1, line: { width: 0 } },
    line: { ...lineStyle(curve), width },
    name: escaped(legendName(curve.metric)),
    hovertemplate: "%{text} at step %{x}<extra>%{meta}</extra>",
    meta: escaped(`${runs[curve.runIndex].name} ${curve.metric}`),
    legendgroup: curve.metric,
  };
}

function valueAxis(range, logScale) {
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

  const firstStep = Math.min(...curves.map((curve) => curve.rows[0].step));
  const lastStep = Math.max(...curves.map((curve) => curve.rows.at(-1).step));
  const axis = { gridcolor: "#edf0f3", zeroline: false, automargin: true };
  const layout = {
    margin: { l: 40, r: 8, t: 6, b: 34 },
    font: { size: 11, color: "#4b5666", family: "system-ui, sans-serif" },
    xaxis: { ...axis, title: { text: "step", standoff: 2 }, dtick: lastStep - firstStep < 8 ? 1 : undefined },
    yaxis: { ...axis, ...yAxis },
    legend: { orientation: "h", y: 1, yanchor: "bottom" },
    showlegend: metrics.length > 1,
  };
  Plotly.react(card.querySelector(".plot"), traces, layout, { displayModeBar: false, responsive: true });
  if (runs.length > 1) {
    const drawnRuns = new Set(curves.map((curve) => curve.runIndex));
    card.querySelector(".run-legend").replaceChildren(...[...drawnRuns].map(runName));
  }
}

function addCard(heading) {
  const parts = [heading, make("div", { className: "plot" }), make("div", { className: "run-legend" })];
  return byId("charts").appendChild(make("div", { className: "card" }, parts));
}

const metricMenu = make("select", { id: "metric", ariaLabel: "any metric" });
metricMenu.setAttribute("autocomplete", "off");

function showChosenMetric() {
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
    if (metrics.length) plot(addCard(make("h3", {}, chart.title)), metrics, chart.log_scale);
  }
  addCard(metricMenu);
  setOptions(metricMenu, names.sort().map((name) => [name, name]));
  pick(metricMenu, "template/rewrites");
}
