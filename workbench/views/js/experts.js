// An MoE: its error by expert, and the tokens that B sent to other experts than A.
import { COLOURS, curveChart } from "./charts.js";
import { decode, number } from "./codes.js";
import { element, grid, muted } from "./dom.js";
import { tokenName } from "./tokens.js";

function expertName({ ranks }, expert) {
  const held = Object.entries(ranks)
    .filter(([, own]) => expert < own.length)
    .map(([side, own]) => `rank ${own[expert]} in ${side.toUpperCase()}`);
  return `expert ${expert}${held.length ? ` (${held.join(", ")})` : ""}`;
}

export function expertChart(view, moe) {
  const [median, worst] = [moe.median, moe.worst].map(decode);
  if (median.every(Number.isNaN)) return null;
  const top = median.indexOf(Math.max(...median.filter((error) => error >= 0)));
  const loads = (expert) =>
    Object.entries(moe.loads).map(
      ([side, own]) => `tokens in ${side.toUpperCase()}: ${own[expert]}`,
    );
  const size = median.length > 40 ? 4 : 6;
  return curveChart(view, {
    name: "experts",
    title: "Error by expert",
    key: median[top] > view.data.calm && element("span", {}, `Highest: ${expertName(moe, top)}`),
    count: median.length,
    lines: [
      { label: "worst token", values: worst, dots: true, size: size - 2, colour: COLOURS.b },
      { label: "median token", values: median, dots: true, size },
    ],
    include: [view.data.calm],
    bad: (expert) => worst[expert] === Infinity,
    tip: (expert) =>
      [
        expertName(moe, expert),
        `median token: ${number(median[expert])}`,
        `worst token: ${number(worst[expert])}`,
        ...loads(expert),
      ].join("\n"),
  });
}

function changedRoutes(view, { sides, changed, total, rows }) {
  if (sides.length < 2)
    return [muted(`Only ${sides[0].toUpperCase()} recorded its routes, so none is compared.`)];
  if (!changed) return [muted(`All ${total} tokens went to the same experts in A and B.`)];
  const count = `${changed} of ${total} tokens went to other experts in B, and are left out of the error by expert.`;
  const listed = (own, other) =>
    element(
      "span",
      {},
      own.flatMap((n, at) => [at ? ", " : "", element(other.includes(n) ? "span" : "b", {}, n)]),
    );
  const cells = rows.map(([token, a, b, error]) => [
    element("button", { onclick: () => view.select({ token }) }, tokenName(view.data, token)),
    listed(a, b),
    listed(b, a),
    number(error),
  ]);
  return [
    muted(`${count}${rows.length < changed ? ` The ${rows.length} furthest off are listed.` : ""}`),
    grid(["Token", "A's experts", "B's experts", "Error"], cells),
  ];
}

export function routePanel(view, moe) {
  return element(
    "figure",
    { className: "wb-x-routes" },
    element("figcaption", {}, element("b", {}, "Routes")),
    changedRoutes(view, moe),
  );
}
