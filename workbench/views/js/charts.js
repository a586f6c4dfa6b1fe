// Curves on a log scale, and heatmaps. Both have a whole number along x, and share their margins.
import "./vendor/uPlot.iife.min.js";
import { number, shade } from "./codes.js";
import { box, element } from "./dom.js";

export const COLOURS = {
  a: "#2b8fc9",
  b: "#e69f00",
  bad: "#cc79a7",
  mark: "#d55e00",
  calm: "#009e73",
};
const MARGIN = 52;
const FONT = "11px system-ui, sans-serif";

function inkOf(root, alpha = 1) {
  const [r, g, b] = getComputedStyle(root)
    .color.match(/[\d.]+/g)
    .map(Number);
  return { dark: r + g + b > 384, colour: `rgba(${r},${g},${b},${alpha})` };
}

function ticks(count, room) {
  const steps = [1, 2, 5].flatMap((n) => [1, 10, 100, 1e3, 1e4].map((scale) => n * scale));
  const step = Math.min(...steps.filter((n) => count / n <= Math.max(room, 2)), count);
  return {
    step,
    at: (first) =>
      Array.from({ length: Math.ceil((count - first) / step) }, (_, n) => first + n * step),
  };
}

function outline(plot, index, colour, width, axis = "x") {
  if (index === null || index === undefined || index < 0) return;
  const { ctx, bbox } = plot;
  const ends = [index - 0.5, index + 0.5].map((x) => plot.valToPos(x, axis, true));
  const size = Math.max(Math.abs(ends[1] - ends[0]), 3 * devicePixelRatio);
  const start = (ends[0] + ends[1] - size) / 2;
  Object.assign(ctx, { strokeStyle: colour, lineWidth: width * devicePixelRatio });
  ctx.setLineDash([]);
  if (axis === "x") ctx.strokeRect(start, bbox.top, size, bbox.height);
  else ctx.strokeRect(bbox.left, start, bbox.width, size);
}

// `spec`: name, title, legend, height, count, label(x), tip(x, y), pick(x, y), marked, selected().
function frame(view, spec, y, series, data, paint) {
  const keys = (spec.legend ?? []).map(([text, colour, shape]) =>
    element(
      "span",
      {},
      element("i", { style: `color:${colour || "inherit"}` }, shape ?? "●"),
      text,
    ),
  );
  const holder = box("wb-x-plot");
  const caption = element("figcaption", {}, element("b", {}, spec.title), keys, spec.key);
  const figure = element("figure", { className: `wb-x-${spec.name}` }, caption, holder);
  const ink = (alpha) => () => inkOf(view.root, alpha).colour;
  const axis = { stroke: ink(0.75), font: FONT, ticks: { show: false }, gap: 3 };
  const first = (plot) =>
    spec.from && ticks(spec.count, plot.width / 44).step > 1 ? spec.from : 0;
  const x = {
    ...axis,
    size: 18,
    grid: { show: false },
    splits: (plot) => ticks(spec.count, plot.width / 44).at(first(plot)),
    values: (_, splits) => splits.map(spec.label ?? String),
  };
  const draw = (plot) => {
    plot.ctx.save();
    paint(plot);
    outline(plot, spec.marked, COLOURS.mark, 2);
    const [column, row] = spec.selected?.() ?? [];
    if (column !== spec.marked) outline(plot, column, ink(0.8)(), 1.2);
    outline(plot, row, ink(0.8)(), 1, "y");
    plot.ctx.restore();
  };
  const options = {
    width: view.width,
    height: spec.height,
    padding: [4, 10, 0, 0],
    legend: { show: false },
    cursor: { show: false },
    scales: { x: { time: false, range: () => [-0.5, spec.count - 0.5] }, y: y.scale },
    axes: [
      x,
      { ...axis, size: MARGIN, grid: { stroke: ink(0.08), width: 1, show: y.grid }, ...y.axis },
    ],
    series: [{}, ...series],
    hooks: { draw: [draw] },
  };
  const plot = new uPlot(
    options,
    [Array.from({ length: spec.count }, (_, n) => n), ...data],
    holder,
  );
  const cell = (event) => {
    const { left, top, width, height } = plot.over.getBoundingClientRect();
    const at = (share, count) => Math.max(0, Math.min(count - 1, Math.floor(share * count)));
    return [
      at((event.clientX - left) / width, spec.count),
      at((event.clientY - top) / height, spec.rows ?? 1),
    ];
  };
  view.tip(plot.over, (event) => spec.tip(...cell(event)));
  if (spec.pick) plot.over.onclick = (event) => spec.pick(...cell(event));
  plot.over.style.cursor = spec.pick ? "pointer" : "crosshair";
  const sizer = new ResizeObserver(() => {
    const width = holder.clientWidth;
    if (width && width !== plot.width)
      plot.setSize({ width: (view.width = width), height: spec.height });
  });
  sizer.observe(holder);
  return {
    figure,
    redraw: () => plot.redraw(false),
    destroy: () => (sizer.disconnect(), plot.destroy()),
  };
}

// `spec` also has `lines` ({label, values, colour, dash, dots, area}), `limits`, `include`, `bad(x)`.
export function curveChart(view, spec) {
  const usable = (x) => x > 0 && Number.isFinite(x);
  const levels = (spec.limits ?? []).filter((limit) => !limit.upright);
  const sizes = [...spec.lines.flatMap((line) => [...line.values]), ...(spec.include ?? [])];
  const logs = [...sizes, ...levels.map((limit) => limit.at)].filter(usable).map(Math.log10);
  const top = logs.reduce((a, b) => Math.max(a, b), logs[0] ?? 0) + 0.3;
  const floor = Math.max(logs.reduce((a, b) => Math.min(a, b), top - 1.3) - 0.3, top - 12);
  const bad = Array.from({ length: spec.count }, (_, x) => x).filter(spec.bad ?? (() => false));
  const range = [floor - 0.06 * (top - floor), top + (bad.length ? 0.2 * (top - floor) : 0)];
  const step = Math.ceil((top - floor) / 3.5);
  const powers = [];
  for (let n = Math.ceil(floor / step) * step; n <= top; n += step) powers.push(n);
  const y = {
    grid: true,
    scale: { range: () => range },
    axis: {
      splits: () => powers,
      values: () => powers.map((n) => (n > 4 ? `1e${n}` : number(10 ** n))),
    },
  };
  const series = spec.lines.map((line) => {
    const stroke = () => line.colour ?? inkOf(view.root, line.dash ? 0.55 : 0.9).colour;
    if (line.area)
      return {
        width: 0,
        stroke: "#0000",
        fill: `${line.colour}2b`,
        fillTo: range[0],
        points: { show: false },
      };
    const size = line.size ?? (spec.count > 200 ? 2.5 : 4.5);
    const points = {
      show: line.dots || (!line.dash && spec.count <= 48),
      size,
      fill: stroke,
      width: 0,
    };
    return {
      stroke,
      width: line.width ?? 1.5,
      dash: line.dash && [4, 3],
      points,
      ...(line.dots && { paths: () => null }),
    };
  });
  const data = spec.lines.map((line) =>
    Array.from(line.values, (x) => (Number.isFinite(x) ? Math.max(Math.log10(x), floor) : null)),
  );
  const paint = (plot) => {
    const { ctx, bbox } = plot;
    const unit = devicePixelRatio;
    Object.assign(ctx, { strokeStyle: inkOf(view.root, 0.8).colour, lineWidth: unit });
    ctx.setLineDash([2 * unit, 3 * unit]);
    ctx.beginPath();
    for (const { at, upright } of spec.limits ?? []) {
      const place = upright
        ? plot.valToPos(at, "x", true)
        : plot.valToPos(Math.log10(at), "y", true);
      ctx.moveTo(...(upright ? [place, bbox.top] : [bbox.left, place]));
      ctx.lineTo(...(upright ? [place, bbox.top + bbox.height] : [bbox.left + bbox.width, place]));
    }
    ctx.stroke();
    ctx.setLineDash([]);
    Object.assign(ctx, { strokeStyle: COLOURS.bad, lineWidth: 2 * unit });
    ctx.beginPath();
    const [lane, arm] = [bbox.top + 6 * unit, (spec.count > 64 ? 2 : 3.2) * unit];
    for (const at of bad.map((x) => plot.valToPos(x, "x", true))) {
      for (const way of [-arm, arm]) {
        ctx.moveTo(at - arm, lane - way);
        ctx.lineTo(at + arm, lane + way);
      }
    }
    ctx.stroke();
  };
  const shapeOf = (line) => (line.area ? "■" : line.dash ? "╌" : "●");
  const legend = [
    ...spec.lines
      .filter((line) => line.label)
      .map((line) => [line.label, line.area ? `${line.colour}66` : line.colour, shapeOf(line)]),
    ...(spec.limits ?? []).filter((limit) => limit.label).map((limit) => [limit.label, null, "┈"]),
    ...(bad.length ? [["inf or NaN", COLOURS.bad, "✕"]] : []),
  ];
  return frame(view, { height: 88, legend, ...spec }, y, series, data, paint);
}

// `spec` also has `rows`, `rowLabel(y)` and `at(x, y)`. A pixel that covers several cells shows the worst.
export function heatmap(view, spec) {
  const y = {
    grid: false,
    scale: { range: () => [-0.5, spec.rows - 0.5], dir: -1 },
    axis: {
      splits: () => ticks(spec.rows, spec.height / 26).at(0),
      values: (_, at) => at.map(spec.rowLabel ?? String),
    },
  };
  let drawn = {};
  const paint = ({ ctx, bbox }) => {
    const width = Math.max(1, Math.min(spec.count, Math.floor(bbox.width)));
    const height = Math.min(spec.rows, Math.floor(bbox.height));
    const { dark } = inkOf(view.root);
    if (drawn.key !== `${width} ${height} ${dark}`) {
      const worst = new Float64Array(width * height).fill(-1);
      for (let x = 0; x < spec.count; x++) {
        for (let row = 0; row < spec.rows; row++) {
          const at =
            Math.floor((row * height) / spec.rows) * width + Math.floor((x * width) / spec.count);
          if (spec.at(x, row) > worst[at]) worst[at] = spec.at(x, row);
        }
      }
      const image = new ImageData(width, height);
      const hue = dark ? [124, 196, 255] : [8, 81, 156];
      worst.forEach((x, n) => {
        const shaded = [...hue, 8 + 247 * shade(x, view.data.calm)];
        image.data.set(
          x === Infinity ? [204, 121, 167, 255] : x < 0 ? [128, 128, 128, 70] : shaded,
          4 * n,
        );
      });
      drawn = { key: `${width} ${height} ${dark}`, canvas: element("canvas", { width, height }) };
      drawn.canvas.getContext("2d").putImageData(image, 0, 0);
    }
    ctx.imageSmoothingEnabled = false;
    ctx.drawImage(drawn.canvas, bbox.left, bbox.top, bbox.width, bbox.height);
  };
  const key = element(
    "span",
    {},
    `≤ ${number(view.data.calm)}`,
    element("i", { className: "wb-x-ramp" }),
    "1",
  );
  const empty = new Array(spec.count).fill(null);
  return frame(
    view,
    { legend: [["inf or NaN", COLOURS.bad, "■"]], key, ...spec },
    y,
    [{}],
    [empty],
    paint,
  );
}
