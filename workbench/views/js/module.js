// The open module: its figures, its error by token, head and channel, its values and its operations.
import { COLOURS, curveChart, heatmap } from "./charts.js";
import { decode, number } from "./codes.js";
import { box, element, grid, muted } from "./dom.js";
import { expertChart, routePanel } from "./experts.js";
import { tokenChart } from "./layers.js";
import { counted, sideOf } from "./table.js";
import { tokenLabel, tokenName } from "./tokens.js";

const NEARBY = 24; // powers of two: a limit further than this from every value is not drawn

function facts(view, module) {
  const rows = ["a", "b"].map((side) => {
    const its = sideOf(module, side);
    const ran = [its.dtype, its.kernel].filter(Boolean).join(", ") || "not recorded";
    const added = its.added === null ? "-" : `${number(its.added)} / ${number(its.allowed)}`;
    const state = element("span", { title: its.why }, its.state);
    return [
      element("span", { className: "wb-x-ran" }, `${side.toUpperCase()}: ${ran}`),
      state,
      added,
      number(its.largest),
      counted(view.data, its.nonfinite) + (its.padded ? `, and in ${its.padded} padded rows` : ""),
    ];
  });
  const states = ["a", "b"].map((side) => sideOf(module, side));
  const [code, size, dtype] = module.overflow ?? [];
  const reasons = new Set(states.filter((its) => its.why).map((its) => `Unjudged: ${its.why}.`));
  return [
    grid(["Side", "State", "Added / allowed", "Largest", "inf or NaN"], rows, (n) =>
      states[n].state === "faulty" ? "wb-differs" : "",
    ),
    module.finding && element("p", { className: "wb-x-finding", tabIndex: 0 }, module.finding),
    !module.finding &&
      code &&
      muted(`On clean values, ${code} reaches ${number(size)}, which ${dtype} cannot hold.`),
    [...reasons].map(muted),
  ].flat();
}

function headPicker(view, unit, count) {
  const options = Array.from({ length: count }, (_, value) =>
    element("option", { value }, `${unit} ${value}`),
  );
  const onchange = ({ target }) => view.select({ head: +target.value });
  return element("select", { ariaLabel: "Head", onchange }, options);
}

function headCharts(view, heads, byToken) {
  const { data, state } = view;
  const errors = decode(heads.errors);
  const shared = {
    count: errors.length,
    selected: () => [state.head, state.token],
    pick: (head, token) => view.select({ head, token }),
  };
  const where = heads.where ? `, into ${heads.where}` : "";
  const spoiled = (head) => (heads.bad.includes(head) ? ", and some inf or NaN" : "");
  const overall = curveChart(view, {
    ...shared,
    name: "heads",
    title: `Error by ${heads.unit}${where}`,
    lines: [{ values: errors, dots: true, size: errors.length > 40 ? 4 : 6 }],
    include: [data.calm],
    bad: (head) => heads.bad.includes(head),
    selected: () => [state.head],
    tip: (head) =>
      `${heads.unit} ${head}, over all tokens: ${number(errors[head])}${spoiled(head)}`,
    pick: (head) => view.select({ head }),
  });
  if (!byToken) return [overall];
  const at = (head, token) => byToken[token * errors.length + head];
  const map = heatmap(view, {
    ...shared,
    name: "head-map",
    title: `By ${heads.unit} and token`,
    height: 110,
    rows: data.tokens.prompt.length,
    rowLabel: (token) => tokenLabel(data, token),
    at,
    tip: (head, token) =>
      `${heads.unit} ${head}\n${tokenName(data, token)}\nerror: ${number(at(head, token))}`,
  });
  return [overall, map];
}

function channelChart(view, { count, size, errors, bad }) {
  const values = decode(errors);
  const name = (x) =>
    size > 1 ? `channels ${x * size} to ${Math.min(count, (x + 1) * size) - 1}` : `channel ${x}`;
  return curveChart(view, {
    name: "channels",
    title: `Error by channel${size > 1 ? `, the worst of each ${size}` : ""}`,
    count: values.length,
    label: (x) => String(x * size),
    lines: [{ values, dots: true }],
    include: [view.data.calm],
    bad: (x) => bad.includes(x),
    tip: (x) => `${name(x)}: ${number(values[x])}${bad.includes(x) ? ", and some inf or NaN" : ""}`,
  });
}

function valueChart(view, { low, counts }) {
  const { range } = view.data;
  const high = low + counts[0].length;
  const near = [range.low, range.high]
    .map(Math.log2)
    .filter((n) => n > low - NEARBY && n < high + NEARBY);
  const first = Math.floor(Math.min(low, ...near)) - 1;
  const count = Math.ceil(Math.max(high, ...near)) + 1 - first;
  const padded = counts.map((own) =>
    Array.from({ length: count }, (_, x) => own[x + first - low] || NaN),
  );
  const edge = (x) => number(2 ** (x + first));
  return curveChart(view, {
    name: "values",
    title: "Values by size",
    count,
    label: (x) => (2 ** (x + first + 0.5)).toExponential(0).replace("+", ""),
    lines: ["a", "b"].map((side, n) => ({
      label: side.toUpperCase(),
      values: padded[n],
      colour: COLOURS[side],
      width: 3 - 1.5 * n,
    })),
    limits: near.map((n, order) => ({
      at: n - first - 0.5,
      upright: true,
      label: !order && `${range.dtype}: ${number(range.low)} to ${number(range.high)}`,
    })),
    tip: (x) =>
      `${edge(x)} to ${edge(x + 1)}\nA: ${number(padded[0][x] || 0)} values\nB: ${number(padded[1][x] || 0)} values`,
  });
}

function operationTable({ side, rerun, step, count, rows }) {
  if (!rows.length) return [muted("It ran no floating-point operation.")];
  const how = rerun ? `as ${side} ran them` : `redone by the reference on ${side}'s inputs`;
  const cells = rows.map(([name, dtype, largest, bad, size, code, source]) => [
    ...[name, dtype, number(largest), String(bad), number(size)],
    element("code", { title: source }, code),
  ]);
  const born = (n) => (rows[n][7] ? "wb-nonfinite" : "");
  return [
    muted(
      `${rows.length} of ${count} in step ${step}, ${how}. A marked one makes inf or NaN from finite values.`,
    ),
    grid(["Operation", "Dtype", "Largest", "inf or NaN", "True size", "Code"], cells, born),
  ];
}

function operationPanel(view, index, detail) {
  const figure = element("figure", { className: "wb-x-operations" });
  const ask = (side) => async () => {
    fill([muted(`Running ${side.toUpperCase()} again…`)]);
    try {
      detail.operations = await view.ask("operations", index, side);
      fill(operationTable(detail.operations));
    } catch (error) {
      fill([muted(error.message)]);
    }
  };
  function fill(body) {
    const buttons = ["a", "b"].map(
      (side) =>
        view.ask &&
        element("button", { onclick: ask(side) }, `Operations in ${side.toUpperCase()}`),
    );
    figure.replaceChildren(
      element("figcaption", {}, element("b", {}, "Operations"), buttons),
      ...body,
    );
  }
  const absent =
    view.ask || view.data.estimated
      ? []
      : [muted("They are not in this report. In a notebook: result.inside(module).")];
  fill(detail.operations ? operationTable(detail.operations) : absent);
  return figure;
}

export function modulePanel(view) {
  const { data, state } = view;
  const readout = element("p", { className: "wb-x-readout", ariaLive: "polite" });
  const figure = box("wb-x-module");
  const below = box("wb-x-inside");
  let [open, charts, read, update] = [null, [], () => "", () => {}];

  function fill(index, detail) {
    const module = data.modules[index];
    const tokens = detail.tokens && decode(detail.tokens);
    const heads = detail.heads?.map && decode(detail.heads.map);
    const count = detail.heads ? decode(detail.heads.errors).length : 0;
    const atToken = () => heads.subarray(state.token * count, (state.token + 1) * count);
    const chooseHead = () => {
      const worst = heads ? Math.max(...atToken()) : 0;
      if (worst > 0 && !(state.head < count)) state.head = atToken().indexOf(worst);
    };
    const picker = count > 0 && headPicker(view, detail.heads.unit, count);
    update = () => {
      chooseHead();
      if (picker) picker.value = state.head ?? "";
    };
    update();
    charts.forEach((chart) => chart.destroy());
    charts = [
      tokens &&
        tokenChart(view, "error", tokens, {
          name: "errors",
          title: `Error by token${data.estimated ? ", estimated" : ""}`,
          include: [data.calm],
        }),
      ...(detail.heads ? headCharts(view, detail.heads, heads) : []),
      detail.moe && expertChart(view, detail.moe),
      detail.channels && channelChart(view, detail.channels),
      detail.values?.counts[0].length > 0 && valueChart(view, detail.values),
    ].filter(Boolean);
    read = () => {
      if (!tokens) return "";
      const head =
        heads && state.head < count
          ? `; ${detail.heads.unit} ${state.head}: ${number(atToken()[state.head])}`
          : "";
      const padded = ["a", "b"].some((side) => sideOf(module, side).padded);
      const unseen = padded ? " Padded rows hold inf or NaN, and are not among the tokens." : "";
      return `At ${tokenName(data, state.token)}. Divergence: ${number(tokens[state.token])}${head}.${unseen}`;
    };
    const left =
      !data.estimated && (detail.brief || (detail.heads && !heads))
        ? "To keep this file small, some views of this module are left out. In a notebook: result.site(module)."
        : "";
    const absent = data.estimated
      ? "Fingerprints hold no channels or values. Capture with --level full."
      : module.patches
        ? "This module works on an image's patches. In a notebook: result.site(module)."
        : "Only one side recorded this module, or the two give it other shapes.";
    const note = detail.note ?? (left || (detail.channels ? "" : absent));
    const ranks = detail.ranks?.map(([side, rank, holds, largest, bad, error]) => [
      side,
      String(rank),
      holds,
      number(largest),
      counted(data, bad),
      number(error),
    ]);
    figure.replaceChildren(
      box(
        "",
        element("h3", {}, module.name),
        facts(view, module),
        readout,
        picker,
        charts.map((chart) => chart.figure),
        note && muted(note),
      ),
    );
    below.replaceChildren(
      box(
        "",
        detail.moe && routePanel(view, detail.moe),
        operationPanel(view, index, detail),
        ranks && grid(["Side", "Rank", "Holds", "Largest", "inf or NaN", "Error against A"], ranks),
      ),
    );
    const born = below.querySelector(".wb-nonfinite");
    if (born) born.closest(".wb-x-scroll").scrollTop = born.offsetTop - 60;
    readout.textContent = read();
  }

  async function load(index) {
    if (!view.details[index]) {
      fill(index, { note: "Reading its tensors…" });
      try {
        view.details[index] = await view.ask("module", index);
      } catch (error) {
        return open === index && fill(index, { note: error.message });
      }
    }
    if (open === index) fill(index, view.details[index]);
  }

  return {
    figure,
    below,
    destroy() {
      open = null;
      charts.forEach((chart) => chart.destroy());
    },
    redraw() {
      if (open !== state.module) return void load((open = state.module));
      update();
      charts.forEach((chart) => chart.redraw());
      readout.textContent = read();
    },
  };
}
