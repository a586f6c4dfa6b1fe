// Every module, sortable. Only the rows on screen exist, so a deep model costs a click nothing.
import { number, value } from "./codes.js";
import { box, element } from "./dom.js";

const ROW = 24;
const ROWS = 12;
const STATES = ["clean", "unjudged", "faulty"];

export function sideOf(module, side) {
  const [state, added, allowed, largest, nonfinite, dtype, kernel, why, padded] = module[side];
  return { state, added, allowed, largest, nonfinite, dtype, kernel, why, padded };
}

export function atFault(module) {
  return ["a", "b"].some((side) => sideOf(module, side).state === "faulty");
}

export function counted(data, count) {
  return `${data.estimated && count ? "≥ " : ""}${count.toLocaleString("en")}`;
}

function tableColumns(data) {
  const sized = (title, key, mark = "") => ({
    title,
    key: (m) => value(key(m)),
    text: (m) => (Number.isFinite(key(m)) ? mark : "") + number(key(m)),
  });
  const both = (m, field) => ["a", "b"].map((side) => sideOf(m, side)[field]);
  return [
    { title: "Module", key: (_, n) => -n, text: (m) => m.name },
    {
      title: "State, A / B",
      key: (m) => Math.max(...both(m, "state").map((s) => STATES.indexOf(s))),
      text: (m) => both(m, "state").join(" / "),
    },
    sized("Divergence", (m) => m.sizes[0], data.estimated ? "≈ " : ""),
    sized("Added, A", (m) => sideOf(m, "a").added),
    sized("Added, B", (m) => sideOf(m, "b").added),
    sized("Largest, A", (m) => sideOf(m, "a").largest),
    sized("Largest, B", (m) => sideOf(m, "b").largest),
    {
      title: "inf or NaN",
      key: (m) => Math.max(...both(m, "nonfinite")),
      text: (m) =>
        ["a", "b"]
          .map((side) => sideOf(m, side))
          .map((its) => (its.padded && !its.nonfinite ? "padding" : counted(data, its.nonfinite)))
          .join(" / "),
    },
    ...(data.modules.some((m) => m.sizes[2] !== null)
      ? [sized("Quantising", (m) => m.sizes[2])]
      : []),
  ];
}

export function moduleTable(view) {
  const { modules } = view.data;
  const fields = tableColumns(view.data);
  const body = element("tbody");
  const filter = element("input", {
    type: "search",
    placeholder: "Filter by name",
    ariaLabel: "Filter modules",
  });
  const heads = fields.map((field, n) =>
    element("th", {}, element("button", { onclick: () => sortBy(n) }, field.title)),
  );
  const scroller = box(
    "wb-x-scroll",
    element("table", {}, element("thead", {}, element("tr", {}, heads)), body),
  );
  let [sorted, falling, order, revealed] = [0, true, [], null];

  function open(module) {
    view.select({ module });
    view.root.querySelector(".wb-x-module h3")?.scrollIntoView({ block: "center" });
  }

  function fill() {
    const first = Math.max(0, Math.floor(scroller.scrollTop / ROW) - ROWS);
    const shown = order.slice(first, first + 3 * ROWS);
    const gap = (rows) => element("tr", { style: `height:${rows * ROW}px`, ariaHidden: "true" });
    const rows = shown.map((n) => {
      const className = `${atFault(modules[n]) ? "wb-differs" : ""} ${n === view.state.module ? "wb-x-on" : ""}`;
      const cells = fields.map((field) => element("td", {}, field.text(modules[n])));
      return element("tr", { className, title: modules[n].name, onclick: () => open(n) }, cells);
    });
    if (!order.length)
      rows.push(
        element("tr", {}, element("td", { colSpan: fields.length }, "No module has such a name.")),
      );
    body.replaceChildren(gap(first), ...rows, gap(order.length - first - shown.length));
  }

  function arrange() {
    const keys = modules.map(fields[sorted].key);
    const rank = (n) =>
      Number.isNaN(keys[n]) ? Infinity : Math.atan(keys[n]) * (falling ? -1 : 1);
    const wanted = filter.value.trim().toLowerCase();
    order = [...modules.keys()].filter((n) => modules[n].name.toLowerCase().includes(wanted));
    order.sort((x, y) => rank(x) - rank(y) || 0);
    heads.forEach(
      (head, n) =>
        (head.ariaSort = n !== sorted ? null : falling === n > 0 ? "descending" : "ascending"),
    );
    scroller.scrollTop = 0;
    fill();
  }

  function sortBy(n) {
    [sorted, falling] = [n, n === sorted ? !falling : true];
    arrange();
  }

  // JupyterLab hides the page while it changes theme, and that resets the scroll with no event.
  const shown = new IntersectionObserver(fill);
  shown.observe(scroller);
  scroller.onscroll = fill;
  filter.oninput = arrange;
  arrange();
  return {
    figure: element(
      "figure",
      { className: "wb-x-table" },
      element("figcaption", {}, element("b", {}, "Modules"), filter),
      scroller,
    ),
    destroy: () => shown.disconnect(),
    redraw() {
      const top = order.indexOf(view.state.module) * ROW;
      const hidden = top < scroller.scrollTop || top > scroller.scrollTop + (ROWS - 3) * ROW;
      if (top >= 0 && hidden && revealed !== view.state.module) scroller.scrollTop = top - 4 * ROW;
      if (scroller.clientHeight) revealed = view.state.module;
      fill();
    },
  };
}
