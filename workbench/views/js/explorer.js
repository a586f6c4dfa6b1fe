// The linked views. They share one selection: a module, and so a layer; a token; and a head.
import { decode } from "./codes.js";
import { box, element, tooltip } from "./dom.js";
import { harmChart, layerCharts } from "./layers.js";
import { modulePanel } from "./module.js";
import { atFault, moduleTable } from "./table.js";
import { lensPanel, tokenText } from "./tokens.js";

function pickers(view) {
  const { data, state } = view;
  const option = (text, value) => element("option", { value }, text);
  const layer = element(
    "select",
    { ariaLabel: "Layer" },
    data.layers.map((one, n) => option(one.title, n)),
  );
  const module = element("select", { ariaLabel: "Module" });
  layer.onchange = () => view.select({ layer: +layer.value });
  module.onchange = () => view.select({ module: +module.value });
  const onclick = () => view.select({ ...data.start, head: undefined });
  const mark =
    data.mark &&
    element(
      "button",
      { className: "wb-x-mark", onclick, title: "Back to the module at fault" },
      data.mark.text,
    );
  return {
    figure: box(
      "wb-x-pickers",
      mark,
      layer,
      module,
      element(
        "span",
        { className: "wb-muted" },
        "Hover for values. Click a layer, a token, a head or a row.",
      ),
    ),
    redraw() {
      const own = [...data.modules.keys()].filter(
        (n) => data.modules[n].layer === data.modules[state.module].layer,
      );
      module.replaceChildren(
        ...own.map((n) =>
          option(`${data.modules[n].name}${atFault(data.modules[n]) ? " (faulty)" : ""}`, n),
        ),
      );
      [layer.value, module.value] = [data.modules[state.module].layer, state.module];
    },
  };
}

// In place of the views of modules, where a side gave only logprobs.
function blank() {
  return { figure: box(""), below: box(""), redraw() {} };
}

// A layer opens on the culprit, or on a faulty module, or else on its own output.
function moduleOf({ modules, start }, layer) {
  const own = [...modules.keys()].filter((n) => modules[n].layer === layer);
  return own.find((n) => n === start.module) ?? own.find((n) => atFault(modules[n])) ?? own.at(-1);
}

// `ask(kind, ...arguments)` fetches what `data` lacks. A report has none. Gives what removes it all.
export function explore(place, data, ask) {
  const root = box(data.logprobs ? "wb-x wb-x-logprobs" : "wb-x");
  // JupyterLab would take "m" as its own command. The mark has to be on the focused element itself.
  root.addEventListener("focusin", ({ target }) => (target.dataset.lmSuppressShortcuts = "true"));
  place.replaceChildren(root);
  const state = { ...data.start, head: undefined };
  const view = { root, data, ask, state, width: 400, tip: tooltip(root) };
  Object.assign(view, {
    map: decode(data.map),
    kl: decode(data.tokens.kl),
    details: data.details ?? {},
    lens: data.lens ?? {},
  });
  view.select = ({ layer, ...chosen }) => {
    if (layer !== undefined && layer !== data.modules[state.module].layer)
      chosen.module = moduleOf(data, layer);
    if ((chosen.module ?? state.module) !== state.module) state.head = undefined;
    Object.assign(state, chosen);
    redraw();
  };
  const hasTokens = view.kl.length > 0;
  const [bar, charts, panel, table] = data.logprobs
    ? [blank(), [], blank(), blank()]
    : [pickers(view), layerCharts(view), modulePanel(view), moduleTable(view)];
  const text = hasTokens ? [tokenText(view)] : [];
  const harm = view.kl.some((kl) => !Number.isNaN(kl)) ? [harmChart(view)] : [];
  const lens = harm.length && data.generates && !data.logprobs ? [lensPanel(view)] : [];
  const parts = [bar, ...charts, ...text, ...harm, ...lens, panel, table];
  const figures = (some) => some.map((part) => part.figure);
  const redraw = () => parts.forEach((part) => part.redraw());
  root.append(
    bar.figure,
    box(
      data.logprobs ? "" : "wb-x-columns",
      box("", figures([...charts, ...text, ...harm])),
      panel.figure,
      box("", figures(lens)),
      panel.below,
    ),
    table.figure,
  );
  // A canvas does not follow the theme, and nothing can be scrolled into view until it is on show.
  const theme = matchMedia("(prefers-color-scheme: dark)");
  const watchers = [new MutationObserver(redraw), new ResizeObserver(redraw)];
  theme.addEventListener("change", redraw);
  watchers[0].observe(document.body, { attributeFilter: ["data-jp-theme-name"] });
  watchers[1].observe(bar.figure);
  redraw();
  return () => {
    theme.removeEventListener("change", redraw);
    watchers.forEach((watcher) => watcher.disconnect());
    parts.forEach((part) => part.destroy?.());
    root.remove();
  };
}
