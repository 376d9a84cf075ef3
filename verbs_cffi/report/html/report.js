// Renders each <figure> from its embedded JSON (see charts.py and trends.py) when it becomes visible.
"use strict";

const PALETTE = ["#2f6fdb", "#e8851c", "#1f9d6b", "#9a5bd1", "#17a2b8",
                 "#d1559a", "#8a9a1b", "#a0683c", "#6b7a90", "#d4b106"];
const getColor = (name) => getComputedStyle(document.body).getPropertyValue("--" + name).trim();

// plotly interprets HTML tags in all text.
const escapeHtml = (text) => typeof text !== "string" ? text
  : text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function buildAxis({title, scale = "linear", ticks = []}, overrides = {}) {
  const tickOptions = ticks.length
    ? {tickvals: ticks.map((tick) => tick[0]), ticktext: ticks.map((tick) => tick[1])}
    : {exponentformat: "none"};
  return {
    title: {text: escapeHtml(title), standoff: 8}, type: scale, automargin: true, zeroline: false,
    gridcolor: getColor("border"), linecolor: getColor("border"), ...tickOptions, ...overrides,
  };
}

function buildPlot(chart) {
  const data = chart.lines.map(([name, points]) => ({
    name: escapeHtml(name),
    x: points.map((point) => escapeHtml(point[0])),
    y: points.map((point) => point[1]),
    hovertemplate: "%{y:,.6~r} " + chart.y.title,
    ...(chart.chart_type === "bars" ? {type: "bar"} :
      {mode: points.length > 100 ? "lines" : "lines+markers", marker: {size: 5},
       line: {width: points.length > 100 ? 1 : 2}}),
  }));
  const layout = {
    xaxis: buildAxis(chart.x), yaxis: buildAxis(chart.y, {rangemode: "tozero"}),
    showlegend: data.some((line) => line.name), bargap: 0.4,
  };
  return [data, layout];
}

function buildHeatMap(chart) {
  const hosts = chart.hosts.map(escapeHtml);
  const data = {
    type: "heatmap", x: hosts, y: hosts, z: chart.percents, customdata: chart.values,
    zmin: 50, zmax: 100, xgap: 1, ygap: 1, hoverongaps: false,
    colorscale: [[0, "#b42323"], [0.6, "#f0a84b"], [0.9, "#cfe0f7"], [1, "#b5cff3"]],
    colorbar: {title: {text: "of the median speed", side: "right"}, ticksuffix: "%", thickness: 12, outlinewidth: 0},
    hovertemplate: "%{y} to %{x}: %{customdata:,.6~r} " + chart.unit + "<extra></extra>",
  };
  const layout = {
    xaxis: buildAxis({title: "to", scale: "category"}, {showgrid: false}),
    yaxis: buildAxis({title: "from", scale: "category"}, {showgrid: false, autorange: "reversed"}),
    height: Math.min(760, Math.max(300, 120 + 16 * hosts.length)),
  };
  return [[data], layout];
}

function buildTrend({started, changes, rows}, element) {
  const {unit, values, slower_indices: slowerIndices, acceptances = []} =
    rows[element.querySelector("select").value];
  const measured = values.filter(Boolean);
  const [minimum, maximum] = [Math.min(...measured), Math.max(...measured)];
  // The minimum padding keeps the axis from magnifying the noise of a stable case.
  const padding = Math.max(0.2 * (maximum - minimum), 0.04 * maximum);
  const hovertemplate = "%{x}: %{y:,.6~r} " + unit + "<extra></extra>";
  const data = [
    {x: started, y: values, hovertemplate, showlegend: false, marker: {size: 5},
     mode: values.length > 60 ? "lines" : "lines+markers", connectgaps: true},
    {name: "slower or inconclusive", x: slowerIndices.map((run) => started[run]),
     y: slowerIndices.map((run) => values[run]),
     hovertemplate, mode: "markers", marker: {color: getColor("bad"), size: 8}},
    {name: "environment changed", x: changes.map(([run]) => started[run]),
     y: changes.map(() => maximum + 0.7 * padding), mode: "markers", hoverinfo: "text",
     text: changes.map(([, changed]) => changed.map(escapeHtml).join("<br>")),
     marker: {color: getColor("warn"), size: 10, symbol: "triangle-down"}},
    {name: "accepted", x: acceptances.map(([run]) => started[run]),
     y: acceptances.map(() => maximum + 0.35 * padding), mode: "markers", hoverinfo: "text",
     text: acceptances.map(([, text]) => escapeHtml(text)),
     marker: {color: getColor("good"), size: 10, symbol: "diamond"}},
  ].filter((trace) => trace.x.length);
  const shapes = changes.map(([run]) => ({
    type: "line", x0: started[run], x1: started[run], yref: "paper", y0: 0, y1: 1, layer: "below",
    line: {color: getColor("warn"), width: 1, dash: "dot"},
  }));
  const layout = {
    xaxis: buildAxis({title: "start of the run (UTC)", scale: "date"}),
    yaxis: buildAxis({title: unit}, {range: [Math.max(0, minimum - padding), maximum + padding]}),
    showlegend: true, shapes,
  };
  return [data, layout];
}

function renderChart(element) {
  element.chart ??= JSON.parse(element.querySelector("script").textContent);
  const builders = {lines: buildPlot, bars: buildPlot, time: buildPlot,
                    heat: buildHeatMap, trends: buildTrend};
  const [data, layout] = builders[element.chart.chart_type](element.chart, element);
  const container = element.querySelector(".chart");
  if (layout.height) container.style.height = layout.height + "px";
  const theme = {
    font: {family: getComputedStyle(document.body).fontFamily, size: 11, color: getColor("muted")},
    paper_bgcolor: getColor("surface"), plot_bgcolor: getColor("surface"), colorway: PALETTE,
    margin: {l: 50, r: 10, t: 10, b: 40}, hoverlabel: {namelength: -1},
    legend: {orientation: "h", x: 0, y: 1, yanchor: "bottom"},
  };
  Plotly.react(container, data, {...theme, ...layout}, {responsive: true, displayModeBar: false});
}

const chartElements = document.querySelectorAll("figure");
const observer = new IntersectionObserver((entries) => {
  for (const {target, isIntersecting} of entries) if (isIntersecting && !target.chart) renderChart(target);
}, {rootMargin: "300px"});
chartElements.forEach((element) => observer.observe(element));
addEventListener("beforeprint", () => chartElements.forEach(renderChart));
addEventListener("change", (event) => renderChart(event.target.closest("figure")));

addEventListener("click", (event) => {
  const sparkline = event.target.closest("td button");
  if (!sparkline) return;
  const select = sparkline.closest("section").querySelector("select");
  select.value = sparkline.value;
  renderChart(select.closest("figure"));
  select.closest("figure").scrollIntoView({block: "nearest"});
});
