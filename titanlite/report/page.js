"use strict";

const element = (id) => document.getElementById(id);
const data = JSON.parse(element("data").textContent);
const COLOURS = ["#3b82f6", "#f08c00", "#12a37f", "#e64980", "#9775fa", "#15aabf", "#b08968", "#82c91e"];
const MARKS = { skipped: "x", resumed: "triangle-right", phase: "diamond", passed_over: "triangle-down" };
const MOST_SMOOTHED = 0.1; // The share of the longest run that the slider's end averages over.
const hiddenGroups = new Set();

const bytesOf = (text) => Uint8Array.from(atob(text), (each) => each.charCodeAt(0));
const unpacked = new Map();
function numbers(text) {
  if (!unpacked.has(text)) unpacked.set(text, Array.from(new Float32Array(bytesOf(text).buffer)));
  return unpacked.get(text);
}

// Plotly reads tags in a label, and %{...} in a template.
const plain = (text) => text.replace(/[&<>%]/g, (each) => `&#${each.charCodeAt(0)};`);
const colourOf = (group) => COLOURS[group] ?? `hsl(${Math.round(group * 137.5) % 360}, 55%, 55%)`;
const style = (name) => getComputedStyle(document.body).getPropertyValue(name);

function fill(select, labels, values = labels) {
  const before = select.value;
  select.replaceChildren(...labels.map((label, n) => new Option(label, values[n])));
  if (values.map(String).includes(before)) select.value = before;
}

// The value of ys at x, or NaN outside the rising xs.
function interpolate(xs, ys, x) {
  let low = 0, high = xs.length - 1;
  if (!(x >= xs[low] && x <= xs[high])) return NaN;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (xs[middle] < x) low = middle + 1; else high = middle;
  }
  if (xs[low] === x) return ys[low];
  return ys[low - 1] + (ys[low] - ys[low - 1]) * (x - xs[low - 1]) / (xs[low] - xs[low - 1]);
}

function placesOf(run, steps) {
  const axis = element("axis").value, known = numbers(run.x.step), xs = numbers(run.x[axis]);
  if (axis === "step") return steps;
  return steps.map((step) => (step < known[0] ? xs[0] * step / known[0] : interpolate(known, xs, step)));
}

// A centred mean, whose window narrows at the ends so that it shifts no curve.
function smoothed(values) {
  const longest = Math.max(...data.runs.map((run) => numbers(run.x.step).length));
  const reach = Math.round(longest * MOST_SMOOTHED / 2 * (element("smoothing").value / 100) ** 2);
  const sums = [0], counts = [0];
  for (const value of values) {
    sums.push(sums.at(-1) + (isNaN(value) ? 0 : value));
    counts.push(counts.at(-1) + !isNaN(value));
  }
  return values.map((value, n) => {
    const near = Math.min(reach, n, values.length - 1 - n);
    return near ? (sums[n + near + 1] - sums[n - near]) / (counts[n + near + 1] - counts[n - near]) : value;
  });
}

function curveOf(run) {
  const metric = element("metric").value;
  if (Object.hasOwn(run.validations, metric)) {
    const steps = numbers(run.validations[metric].step), y = numbers(run.validations[metric].mean);
    return { x: placesOf(run, steps), y, isSparse: true };
  }
  if (!Object.hasOwn(run.series, metric)) return null;
  const series = run.series[metric];
  const [mean, low, high] = ["mean", "low", "high"].map((key) => numbers(series[key] ?? series.mean));
  return { x: numbers(run.x[element("axis").value]), y: smoothed(mean), low, high };
}

function lineOf(run, x, y, isSparse) {
  return {
    x, y, meta: "curve", mode: isSparse && x.length < 100 ? "lines+markers" : "lines", marker: { size: 5 },
    line: { color: colourOf(run.group), width: 1.5 },
    hovertemplate: `${plain(run.folder)}<br>%{x:,}: %{y:.5g}<extra></extra>`,
  };
}

function bandOf(run, { x, low, high }) {
  return {
    x: x.flatMap((each) => [each, each]), y: low.flatMap((each, n) => [each, high[n]]),
    meta: "band", mode: "lines", hoverinfo: "skip", opacity: 0.2,
    line: { color: colourOf(run.group), width: 1 },
  };
}

function marksOf(run, curve) {
  const points = (kind, symbol, steps, y) => ({
    x: placesOf(run, steps), y, customdata: steps, meta: kind, mode: "markers",
    marker: { symbol, size: 10, color: colourOf(run.group), line: { width: 1.5, color: style("--text") } },
    hovertemplate: `${plain(run.folder)}<br>${kind.replace("_", " ")}: step %{customdata}<extra></extra>`,
  });
  const known = curve.y.map((_, n) => n).filter((n) => !isNaN(curve.y[n]));
  const [xs, ys] = [curve.x, curve.y].map((values) => known.map((n) => values[n]));
  const onCurve = (x) => interpolate(xs, ys, Math.min(Math.max(x, xs[0]), xs.at(-1)));
  const traces = Object.entries(MARKS).map(([kind, symbol]) => {
    const steps = numbers(run.marks[kind]);
    return points(kind, symbol, steps, placesOf(run, steps).map(onCurve));
  });
  const heights = run.spikes[element("metric").value];
  if (heights) traces.push(points("spike", "circle", numbers(run.spikes.step), numbers(heights)));
  return traces.filter((trace) => trace.x.length);
}

function draw(id, traces, xTitle, yaxis, view) {
  const axis = { gridcolor: style("--rule"), zerolinecolor: style("--faint"), automargin: true, exponentformat: "SI" };
  const layout = {
    paper_bgcolor: style("--page"), plot_bgcolor: style("--page"), font: { color: style("--text") },
    margin: { l: 50, r: 10, t: 10, b: 40 }, showlegend: false, hovermode: "closest",
    uirevision: view, // The zoom stays for as long as this does.
    xaxis: { ...axis, title: { text: xTitle } }, yaxis: { ...axis, ...yaxis },
  };
  const buttons = [["zoom2d", "pan2d", "resetScale2d", "toImage"]];
  return Plotly.react(id, traces, layout, { responsive: true, displaylogo: false, modeBarButtons: buttons });
}

function drawCurves() {
  const metric = element("metric").value, axis = element("axis").selectedOptions[0].text;
  const shown = data.runs.filter((run) => !hiddenGroups.has(run.group))
    .map((run) => [run, curveOf(run)]).filter(([, curve]) => curve);
  const traces = [
    ...shown.filter(([, curve]) => !curve.isSparse).map(([run, curve]) => bandOf(run, curve)),
    ...shown.map(([run, curve]) => lineOf(run, curve.x, curve.y, curve.isSparse)),
    ...shown.flatMap(([run, curve]) => marksOf(run, curve)),
  ];
  const type = element("log").checked ? "log" : "linear";
  draw("curves", traces, axis, { type, title: { text: plain(metric) } }, metric + axis + type);

  const baseline = curveOf(data.runs[element("baseline").value]);
  const gaps = (baseline ? shown : []).map(([run, { x, y, isSparse }]) =>
    lineOf(run, x, y.map((value, n) => value - interpolate(baseline.x, baseline.y, x[n])), isSparse));
  draw("gaps", gaps, axis, { title: { text: "run less baseline" } }, metric + axis);
}

function drawHeatMap(id, run, steps, rows, cell, title, options) {
  const trace = {
    type: "heatmap", x: placesOf(run, steps), y: rows, z: rows.map((_, row) => steps.map((_, time) => cell(time, row))),
    hovertemplate: `${title} %{y} at %{x:,}: %{z:.3g}<extra></extra>`, ...options,
    colorbar: { thickness: 10, outlinewidth: 0, title: { text: options.name, side: "right" } },
  };
  const axis = element("axis").selectedOptions[0].text;
  draw(id, [trace], axis, { type: "category", title: { text: title } }, run.folder + axis + options.name);
}

function drawLayers() {
  const run = data.runs[element("run").value], loads = run.by_layer.max_expert_load;
  fill(element("statistic"), Object.keys(run.by_layer));
  fill(element("layer"), loads?.layers ?? []);
  const name = element("statistic").value, map = run.by_layer[name];
  element("no-layers").hidden = Boolean(map);
  element("by-layer").hidden = element("statistic").parentNode.hidden = !map;
  element("experts").hidden = element("layer").parentNode.hidden = !loads;
  if (map) {
    const values = numbers(map.values), cell = (time, row) => values[time * map.layers.length + row];
    drawHeatMap("by-layer", run, map.steps, map.layers.map(plain), cell, "layer", { name: plain(name), colorscale: "Viridis" });
  }
  if (loads) {
    const { count } = run.experts, levels = bytesOf(run.experts.levels), layer = element("layer").selectedIndex;
    const level = (time, expert) => levels[(time * loads.layers.length + layer) * count + expert];
    const cell = (time, expert) => (level(time, expert) ? 2 ** ((level(time, expert) - 128) / 16) : 0);
    const experts = Array.from({ length: count }, (_, n) => String(n));
    drawHeatMap("experts", run, loads.steps, experts, cell, "expert", { name: "load over the mean", colorscale: "Viridis", zmin: 0 });
  }
}

function addLegend(label, group) {
  const box = Object.assign(document.createElement("input"), { type: "checkbox", checked: true });
  box.style.accentColor = colourOf(group);
  box.onchange = () => {
    if (box.checked) hiddenGroups.delete(group); else hiddenGroups.add(group);
    drawCurves();
  };
  const entry = document.createElement("label");
  entry.append(box, `${group + 1}: ${label}`);
  element("legend").append(entry);
}

function drawAll() {
  drawCurves();
  drawLayers();
}

data.groups.forEach(addLegend);
fill(element("metric"), [...new Set(data.runs.flatMap((run) => Object.keys({ ...run.series, ...run.validations })))]);
const parent = data.runs[0].folder.replace(/[^/]*$/, "");
const shared = data.runs.every((run) => run.folder.startsWith(parent)) ? parent.length : 0;
for (const id of ["baseline", "run"]) {
  fill(element(id), data.runs.map((run) => run.folder.slice(shared)), data.runs.map((_, n) => n));
  element(id).value = data.baseline;
}
if (data.width > 1) element("thinned").textContent = `A point stands for ${data.width} steps, and the band has their range.`;
for (const id of ["metric", "smoothing", "log", "baseline"]) element(id).onchange = drawCurves;
for (const id of ["run", "statistic", "layer"]) element(id).onchange = drawLayers;
element("axis").onchange = matchMedia("(prefers-color-scheme: dark)").onchange = drawAll;
drawAll();
