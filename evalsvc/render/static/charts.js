// Draws Plotly charts. The standalone report inlines this module, so it must have no imports.

const MIN_SIDE_LEGEND_WIDTH = 480; // below this width, the legend goes above the plot
const darkMode = matchMedia("(prefers-color-scheme: dark)");

let plotly;
function loadPlotly() {
  // Load lazily, so that Plotly does not delay the first render of the page.
  plotly ??= window.Plotly ?? new Promise((resolve) => {
    const script = Object.assign(document.createElement("script"), { src: new URL("plotly.js", import.meta.url) });
    script.onload = () => resolve(window.Plotly);
    document.head.append(script);
  });
  return plotly;
}

async function drawChart(chart) {
  const library = await loadPlotly();
  const { data, layout } = JSON.parse(chart.dataset.figure);
  const getThemeColor = (name) => getComputedStyle(chart).getPropertyValue(`--${name}`);
  const colorScale = data.map((_, index) => `hsl(204, 75%, ${darkMode.matches ? 82 - (52 * index) / data.length : 24 + (58 * index) / data.length}%)`);
  for (const axis of [layout.xaxis, layout.yaxis]) {
    Object.assign(axis, { gridcolor: getThemeColor("border"), zerolinecolor: getThemeColor("muted"), fixedrange: true });
  }
  const themedLayout = {
    height: 320,
    margin: { t: 10, r: 10, b: 40, l: 50 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { color: getThemeColor("text"), family: "system-ui, sans-serif" },
    colorway: layout.meta === "ordered" ? colorScale : [...["blue", "orange", "green", "red", "muted"].map(getThemeColor), "#cc79a7"],
    legend: chart.clientWidth < MIN_SIDE_LEGEND_WIDTH ? { orientation: "h", yanchor: "bottom", y: 1 } : {},
    ...layout,
  };
  await library.react(chart, data, themedLayout, { responsive: true, displayModeBar: false, showSendToCloud: false });
  chart.removeAllListeners("plotly_click");
  chart.on("plotly_click", ({ points: [{ customdata: url }] }) => url && location.assign(url));
}

export const drawCharts = (root) => root.querySelectorAll(".chart").forEach(drawChart);
darkMode.addEventListener("change", () => drawCharts(document));

document.addEventListener("change", ({ target }) => {
  if (!target.matches("[data-figure-select]")) return;
  const chart = target.closest("label").nextElementSibling;
  chart.dataset.figure = target.selectedOptions[0].dataset.figure;
  drawChart(chart);
});

drawCharts(document);
