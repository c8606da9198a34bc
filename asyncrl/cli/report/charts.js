// Curves and the timeline, as SVG.

function scale(values, from, to, whole) {
  let low = Math.min(...values), high = Math.max(...values);
  if (low === high) [low, high] = [low - (Math.abs(low) || 1) / 2, high + (Math.abs(high) || 1) / 2];
  const rough = (high - low) / Math.max(whole ? 6 : 4, Math.abs(to - from) / 100), power = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(whole ? 1 : 0, power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999));
  if (!whole) [low, high] = [Math.floor(low / gap) * gap, Math.ceil(high / gap) * gap];
  const place = (value) => from + ((value - low) / (high - low)) * (to - from);
  const first = Math.ceil(low / gap - 1e-9), count = Math.floor(high / gap + 1e-9) - first + 1;
  place.ticks = Array.from({ length: count }, (_, n) => Number(((first + n) * gap).toPrecision(8)));
  return place;
}

const compact = (tick) => (String(tick).length > 6 ? tick.toExponential() : String(tick));

function chart({ title, series }) {
  const [width, height, left, bottom] = [300, 150, 42, 132], all = series.flatMap((each) => each.points);
  const x = scale(all.map((point) => point[0]), left, width - 14, true);
  const y = scale(all.flatMap((point) => point.slice(2)), bottom, 8, false);
  const through = (points, column) => points.map((point) => `${x(point[0])},${y(point[column])}`).join(" ");
  const picture = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title },
    y.ticks.map((tick) => svg("line", { x1: left, x2: width - 14, y1: y(tick), y2: y(tick) })),
    y.ticks.map((tick) => svg("text", { x: left - 5, y: y(tick) + 3, "text-anchor": "end" }, compact(tick))),
    x.ticks.map((tick) => svg("text", { x: x(tick), y: height - 4, "text-anchor": "middle" }, String(tick))),
    series.map(({ points }, n) => svg("g", { class: `s${n % 6}` },
      svg("polygon", { points: `${through(points, 2)} ${through([...points].reverse(), 3)}` }),
      svg("polyline", { points: through(points, 1) }),
      points.length <= 20 && points.map((point) => svg("circle", { cx: x(point[0]), cy: y(point[1]), r: 2 })))));
  const legend = html("div", { class: "legend" });
  const read = (pick) => legend.replaceChildren(...series.map(({ name, points }, n) => {
    const [step, value] = pick(points);
    return html("span", { class: `key s${n % 6}` }, `${name} ${short(value)} at ${step}`);
  }));
  picture.addEventListener("pointermove", (event) => {
    const box = picture.getBoundingClientRect(), at = ((event.clientX - box.left) / box.width) * width;
    read((points) => points.reduce((a, b) => (Math.abs(x(a[0]) - at) <= Math.abs(x(b[0]) - at) ? a : b)));
  });
  picture.addEventListener("pointerleave", () => read((points) => points.at(-1)));
  read((points) => points.at(-1));
  return html("figure", {}, html("figcaption", {}, title), legend, picture);
}

const TIMELINE_STEPS = 20;

function drawTimeline() {
  const first = Number(byId("from").value), rows = run.timeline.slice(first, first + TIMELINE_STEPS);
  const [width, pitch] = [1200, 11], bottom = rows.length * pitch + 4;
  const x = scale(rows.flatMap((row) => row.slice(1)).filter((time) => time !== null), 60, width - 20, true);
  const bar = (kind, n, step, began, ended) => began !== null && svg("rect",
    { class: kind, x: x(began), y: n * pitch + 2, width: Math.max(1, x(ended) - x(began)), height: pitch - 3, rx: 2 },
    svg("title", {}, `step ${step}: ${short(ended - began)} s`));
  byId("timeline").replaceChildren(svg("svg", { viewBox: `0 0 ${width} ${bottom + 14}`, role: "img" },
    x.ticks.map((tick) => svg("line", { x1: x(tick), x2: x(tick), y1: 0, y2: bottom })),
    x.ticks.map((tick) => svg("text", { x: x(tick), y: bottom + 11, "text-anchor": "middle" }, `${tick} s`)),
    rows.flatMap(([step, leased, arrived, began, ended], n) => [
      svg("text", { x: 0, y: n * pitch + 10 }, `step ${step}`),
      bar("s0", n, step, leased, arrived),
      bar("s1", n, step, began, ended),
    ])));
}

byId("charts").append(...(run.charts.length ? run.charts.map(chart) : ["No step has been taken yet."]));
byId("overlap").hidden = !run.timeline.length;
byId("from").max = Math.max(0, run.timeline.length - TIMELINE_STEPS);
byId("from").addEventListener("input", drawTimeline);
if (run.timeline.length) drawTimeline();
