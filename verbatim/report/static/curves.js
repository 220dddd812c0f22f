// From the runs' rows to curves: which points there are, and which seeds each is the mean of.

const isStepAxis = () => byId("axis").value === "step";

// Where a step of a run lies on the x axis.
const placeOf = (run, step) => (isStepAxis() ? step : run.costs[step]?.[byId("axis").value]);

// The seed's point at each of the sorted `places` where it has one. On the step axis, that is only what it measured.
// No two seeds share their counts of tokens or seconds, so there it is on the line between its two nearest points.
function pointsAt(points, places) {
  const found = new Map(points.map((point) => [point.x, point]));
  if (isStepAxis()) return found;
  let next = 0;
  for (const x of places) {
    while (next < points.length && points[next].x < x) next += 1;
    const [before, after] = [points[next - 1], points[next]];
    if (found.has(x) || !before || !after) continue;
    const isBroken = before.y === null || after.y === null;
    const y = isBroken ? null : before.y + ((after.y - before.y) * (x - before.x)) / (after.x - before.x);
    found.set(x, { ...after, x, y, isInterpolated: true });
  }
  return found;
}

// The mean of the seeds' points at one place, with its standard error.
function pooled(points, metric) {
  const values = points.map((point) => point.y);
  const y = values.includes(null) ? null : mean(values);
  const variance = values.length > 1 ? sum(values.map((value) => (value - y) ** 2)) / (values.length - 1) : 0;
  return {
    x: points[0].x,
    y,
    error: y === null ? 0 : Math.sqrt(variance / values.length),
    seeds: points.map((point) => point.run.name),
    unscored: unscoredText(points.map((point) => point.row), metric),
    isInterpolated: points.some((point) => point.isInterpolated),
  };
}

function overSeeds(seeds, metric) {
  const places = [...new Set(seeds.flat().map((point) => point.x))].sort((first, second) => first - second);
  const byPlace = seeds.map((points) => pointsAt(points, places));
  return places.map((x) => pooled(byPlace.map((points) => points.get(x)).filter(Boolean), metric));
}

// A run that has no other seeds shows the standard error that it logged, which is over tasks.
function alone(points, metric) {
  return points.map((point) => ({ ...pooled([point], metric), error: point.row[`${metric}_stderr`] ?? 0 }));
}

// A setting's points, in stretches that each measured one thing. Its seeds share the newest one, as their records say.
// What a run measured before a break is not recorded, so such a stretch is never pooled.
function stretchesOf(setting, metric) {
  const newest = [];
  const earlier = [];
  for (const run of setting.runs.map((index) => runs[index])) {
    const points = rowsWith(run, metric).map((row) => ({ x: placeOf(run, row.step), y: row[metric], run, row }));
    const pointsBefore = (breaks) => points.filter((point) => breaksAfter(run, point.row.step, metric) === breaks);
    newest.push(pointsBefore(0));
    earlier.push(...run.evaluation_breaks.map((_, place) => [pointsBefore(place + 1)]));
  }
  return [{ seeds: newest, isEarlier: false }, ...earlier.map((seeds) => ({ seeds, isEarlier: true }))];
}

// The points that lack some seeds. A line joins two only if they are neighbours with the same seeds, since a change of
// seeds would look like a change in the score.
function partialPoints(points, seedCount) {
  const partial = [];
  points.forEach((point, place) => {
    if (point.seeds.length === seedCount) return;
    const hasSameSeeds = String(points[place - 1]?.seeds) === String(point.seeds);
    if (partial.length && !hasSameSeeds) partial.push({ x: point.x, y: null, error: 0, isGap: true });
    partial.push(point);
  });
  return partial;
}

// Each stretch of a setting and metric gives a curve of all its seeds, and a partial one of the other points.
function curvesOf(metrics) {
  const curves = [];
  settings.forEach((setting, settingIndex) => {
    const seedCount = setting.runs.length;
    metrics.forEach((metric, metricIndex) => {
      for (const { seeds, isEarlier } of stretchesOf(setting, metric)) {
        const points = seedCount === 1 ? alone(seeds[0], metric) : overSeeds(seeds, metric);
        const curve = { settingIndex, metric, metricIndex, seedCount, isEarlier };
        curves.push({ ...curve, isPartial: false, points: points.filter((point) => point.seeds.length === seedCount) });
        curves.push({ ...curve, isPartial: true, points: partialPoints(points, seedCount) });
      }
    });
  });
  return curves.filter((curve) => curve.points.length);
}

// What a reader must know of a point, besides its value.
function remarksOn(point, curve) {
  const remarks = [];
  if (point.error) remarks.push(`± is one standard error over ${curve.seedCount === 1 ? "tasks" : "seeds"}`);
  if (curve.isPartial) remarks.push(`${point.seeds.length} of ${curve.seedCount} seeds: ${point.seeds.join(", ")}`);
  else if (curve.seedCount > 1) remarks.push(`the mean of ${curve.seedCount} seeds`);
  if (point.isInterpolated) remarks.push("interpolated");
  if (point.unscored) remarks.push(point.unscored);
  if (curve.isEarlier) remarks.push("before the evaluation changed");
  return remarks;
}
