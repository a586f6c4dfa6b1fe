// The views that have the layers along x, and the harm of each token.
import { COLOURS, curveChart, heatmap } from "./charts.js";
import { number, value } from "./codes.js";
import { tokenLabel, tokenName } from "./tokens.js";

export function layerCharts(view) {
  const { data, state } = view;
  const { layers, curves, range } = data;
  const count = data.tokens.prompt.length;
  const about = data.estimated ? ", estimated" : "";
  const shared = {
    count: layers.length,
    from: 1,
    label: (x) => layers[x].label,
    marked: data.mark?.layer,
    selected: () => [data.modules[state.module].layer],
    pick: (layer) => view.select({ layer }),
    bad: (x) => layers[x].bad.length > 0,
  };
  const line = (label, sent, style) => ({ label, values: sent.map(value), ...style });
  const sides = (sent) =>
    Object.entries(sent).map(([s, values]) =>
      line(s.toUpperCase(), values, { colour: COLOURS[s], width: s === "a" ? 3 : 1.5 }),
    );
  const chart = (spec) => {
    const tip = (x) => {
      const named = spec.lines.filter((one) => one.label && !Number.isNaN(one.values[x]));
      const bad = layers[x].bad.length ? [`inf or NaN in ${layers[x].bad.join(" and ")}`] : [];
      return [
        layers[x].title,
        ...named.map((one) => `${one.label}: ${number(one.values[x])}`),
        ...bad,
      ].join("\n");
    };
    return curveChart(view, { ...shared, tip, ...spec });
  };
  const band = (label, values) => line(label, values, { colour: COLOURS.calm, area: true });
  const some = (sent) => sent.some((x) => x !== null);
  const costs = layers.map((layer) => layer.cost);
  const charts = [
    chart({
      name: "divergence",
      title: `Divergence${about}`,
      include: [data.calm, 0.3],
      lines: [
        curves.band && band("healthy", curves.band),
        line("worst token", curves.worst),
        line("median", curves.median, { dash: true }),
      ].filter(Boolean),
    }),
    Object.keys(curves.added).length > 0 &&
      chart({
        name: "added",
        title: "Added error ÷ allowed",
        include: [0.1, 2],
        lines: [
          band(
            "rounding",
            layers.map(() => 1),
          ),
          ...sides(curves.added),
        ],
      }),
    chart({
      name: "range",
      title: "Largest value",
      limits: range.dtype === "float16" ? [{ at: range.high, label: "float16's limit" }] : [],
      lines: [
        ...sides(curves.largest),
        ...(some(curves.overflow)
          ? [
              line("overflow inside", curves.overflow, {
                colour: COLOURS.mark,
                dots: true,
                size: 7,
              }),
            ]
          : []),
      ],
    }),
    some(costs) &&
      chart({
        name: "cost",
        title: "Cost of quantising",
        include: [0.03, 0.4],
        lines: [line("costliest module", costs, { dots: true })],
      }),
    count > 0 &&
      heatmap(view, {
        ...shared,
        name: "map",
        title: `Divergence by token${about}`,
        height: 150,
        rows: count,
        rowLabel: (token) => tokenLabel(data, token),
        at: (x, token) => view.map[x * count + token],
        selected: () => [data.modules[state.module].layer, state.token],
        tip: (x, token) =>
          `${layers[x].title}\n${tokenName(data, token)}\nerror: ${number(view.map[x * count + token])}`,
        pick: (layer, token) => view.select({ layer, token }),
      }),
  ];
  return charts.filter(Boolean);
}

export function tokenChart(view, name, values, spec) {
  return curveChart(view, {
    count: values.length,
    label: (token) => tokenLabel(view.data, token),
    lines: [{ values, dots: true }],
    bad: (token) => values[token] === Infinity,
    selected: () => [view.state.token],
    tip: (token) => `${tokenName(view.data, token)}\n${name}: ${number(values[token])}`,
    pick: (token) => view.select({ token }),
    ...spec,
  });
}

export function harmChart(view) {
  const title = `Output quality: ${view.data.klName}${view.data.estimated ? ", a lower bound" : ""}`;
  const limits = [{ at: view.data.collapse, label: "a mean past this is a collapse" }];
  return tokenChart(view, "KL", view.kl, { name: "harm", title, limits, include: [1e-3, 1] });
}
