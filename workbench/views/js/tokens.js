// The tokens as text, coloured by KL, and the logit lens of the one that is selected.
import { number, shade } from "./codes.js";
import { box, element, grid, muted, reveal } from "./dom.js";

const PHASES = { p: "prefill", d: "decode", e: "encoder" };
const UNSEEN = /^[\p{M}\p{Cf}]*$/u; // a token with no width could not be clicked
const KL_SCALE = [1e-3, 3];

function quoted(text) {
  return text === null ? "inf or NaN" : JSON.stringify(text);
}

export function tokenName({ tokens }, n) {
  const text = tokens.text[n] ? quoted(tokens.text[n]) : "A byte of the next character";
  return `${text}: prompt ${tokens.prompt[n]}, position ${tokens.position[n]}, ${PHASES[tokens.phase[n]]}`;
}

export function tokenLabel({ tokens }, n) {
  const several = tokens.prompt[0] !== tokens.prompt.at(-1);
  return `${several ? `${tokens.prompt[n]}:` : ""}${tokens.position[n]}`;
}

export function tokenText(view) {
  const { data, kl } = view;
  const { tokens } = data;
  const lines = [];
  const spans = tokens.prompt.map((prompt, n) => {
    const text = tokens.text[n].replaceAll("\n", "↵").replace(UNSEEN, "·$&");
    const span = element(
      "span",
      { className: tokens.phase[n] === "d" ? "wb-x-token wb-x-new" : "wb-x-token" },
      text,
    );
    span.dataset.token = n;
    if (kl[n] === Infinity) span.classList.add("wb-x-spoiled");
    else if (kl[n] > KL_SCALE[0])
      span.style.background = `rgba(230,159,0,${0.85 * shade(kl[n], ...KL_SCALE)})`;
    const under = data.logprobs?.[prompt] ? `(${data.logprobs[prompt]}) ` : "";
    if (prompt !== tokens.prompt[n - 1])
      lines.push(box("", element("small", {}, `${prompt} ${under}`)));
    lines.at(-1).append(span);
    return span;
  });
  const text = element(
    "div",
    { className: "wb-x-text", tabIndex: 0, ariaLabel: "Tokens. Arrow keys select one." },
    lines,
  );
  const tip = (n) =>
    Number.isNaN(kl[n])
      ? tokenName(data, n)
      : `${tokenName(data, n)}\n${data.klName}: ${data.estimated ? "at least " : ""}${number(kl[n])}`;
  view.tip(text, ({ target }) => target.dataset.token && tip(+target.dataset.token));
  text.onclick = ({ target }) =>
    target.dataset.token && view.select({ token: +target.dataset.token });
  text.onkeydown = (event) => {
    const next = view.state.token + { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (spans[next]) view.select({ token: next });
    if (!Number.isNaN(next)) event.preventDefault();
  };
  const about = [
    !kl.every(Number.isNaN) && "orange by KL",
    data.generates && "generated ones are underlined",
    tokens.total > spans.length && `${number(spans.length)} of ${number(tokens.total)} are shown`,
  ];
  const caption = element(
    "figcaption",
    {},
    element("b", {}, "Tokens"),
    about.filter(Boolean).join("; "),
  );
  return {
    figure: element("figure", { className: "wb-x-tokens" }, caption, text),
    redraw() {
      text.querySelector(".wb-x-on")?.classList.remove("wb-x-on");
      spans[view.state.token].classList.add("wb-x-on");
      reveal(spans[view.state.token], text);
    },
  };
}

export function lensPanel(view) {
  const figure = element("figure", { className: "wb-x-lens" });
  const cell = (top, share) =>
    top === null ? quoted(top) : `${quoted(top)} ${Math.round(100 * share)}%`;
  let asked = null;

  function body(token) {
    const rows = view.lens[token];
    if (typeof rows === "string") return muted(rows);
    if (rows) {
      const cells = rows.map(([layer, a, pa, b, pb, kl]) => [
        String(layer),
        cell(a, pa),
        cell(b, pb),
        number(kl),
      ]);
      const marks = (n) => (rows[n][1] === rows[n][3] ? "" : "wb-differs");
      return rows.length
        ? grid(["Layer", "A's top token", "B's top token", "KL"], cells, marks)
        : muted("It has no logits.");
    }
    if (!view.ask) {
      const kept = Object.keys(view.lens).length
        ? "This report has it only for the first wrong token and the worst ones."
        : "It is not in this report.";
      return muted(view.data.estimated ? kept : `${kept} In a notebook: result.logit_lens().`);
    }
    const onclick = async () => {
      asked = token;
      redraw();
      view.lens[token] = await view.ask("lens", token).catch((error) => error.message);
      asked = null;
      redraw();
    };
    return asked === token
      ? muted("Reading the layers…")
      : element("button", { onclick }, "Show the logit lens");
  }

  function redraw() {
    const caption = element(
      "figcaption",
      {},
      element("b", {}, "Logit lens"),
      `after ${tokenName(view.data, view.state.token)}`,
    );
    figure.replaceChildren(caption, body(view.state.token));
  }
  return { figure, redraw };
}
