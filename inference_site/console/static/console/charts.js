// Draws the dashboard's series with the Chart.js that Unfold ships, again whenever they or the theme change.

const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const UNITS = {
  count: short,
  seconds: (value) => (value && value < 1 ? `${short(value * 1000)} ms` : `${short(value)} s`),
  share: (value) => `${short(value * 100)}%`,
};

function colour(name) {
  return getComputedStyle(document.body).getPropertyValue(name).trim();
}

function datasets({ series, kind }) {
  const main = kind === "alarm" ? "#ef4444" : colour("--c-series-1");
  return Object.entries(series).map(([label, data], index, all) => {
    const own = index ? colour("--c-series-2") : main;
    const alone = ({ dataIndex: at }) => (data[at - 1] == null && data[at + 1] == null ? 2 : 0);
    const line = { borderWidth: 1.5, pointRadius: alone, pointBackgroundColor: own, fill: all.length === 1, backgroundColor: `${own}22`, clip: false };
    return { label, data, borderColor: own, ...(kind === "line" ? line : { backgroundColor: own, borderRadius: 1.5, categoryPercentage: 0.9 }) };
  });
}

function options({ unit, series }) {
  const ticks = { color: colour("--c-muted"), font: { family: "Inter", size: 10 } };
  const format = UNITS[unit];
  const values = Object.values(series).flat();
  return {
    animation: false,
    maintainAspectRatio: false,
    interaction: { mode: "index", intersect: false },
    plugins: {
      legend: { display: false },
      tooltip: { boxPadding: 4, callbacks: { label: ({ dataset, raw }) => `${dataset.label}: ${raw === null ? "none" : format(raw)}` } },
    },
    scales: {
      x: { grid: { display: false }, border: { display: false }, ticks: { ...ticks, maxRotation: 0, maxTicksLimit: 3, autoSkipPadding: 16, align: "start" } },
      y: {
        min: 0,
        suggestedMax: values.some(Boolean) ? undefined : 1,
        grid: { color: colour("--c-line"), drawTicks: false },
        border: { display: false },
        ticks: { ...ticks, padding: 6, maxTicksLimit: 4, callback: (value) => format(value), precision: unit === "count" ? 0 : undefined },
      },
    },
  };
}

function draw() {
  const source = document.getElementById("series");
  if (!source) return;
  const { labels, charts } = JSON.parse(source.textContent);
  document.querySelectorAll(".c-chart canvas").forEach((canvas, index) => {
    const given = charts[index];
    const chart = Chart.getChart(canvas) ?? new Chart(canvas, { type: given.kind === "line" ? "line" : "bar", options: options(given) });
    Object.assign(chart, { data: { labels, datasets: datasets(given) }, options: options(given) }).update();
  });
}

draw();
document.fonts.ready.then(draw);
document.addEventListener("refreshed", draw);
new MutationObserver(draw).observe(document.documentElement, { attributeFilter: ["class"] });
