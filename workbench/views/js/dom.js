// Text only ever enters the page as a text node, never as markup.

const COPIED_MS = 2000;

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat().filter((child) => child || child === 0));
  return made;
}

export function box(name, ...children) {
  return element("div", { className: name }, ...children);
}

export function muted(text) {
  return element("p", { className: "wb-muted" }, text);
}

export function grid(heads, rows, rowClass = () => "") {
  const cells = (tag, texts) => texts.map((text) => element(tag, {}, text));
  const body = rows.map((row, n) => element("tr", { className: rowClass(n) }, cells("td", row)));
  return box("wb-x-scroll", element("table", {}, element("tr", {}, cells("th", heads)), body));
}

// scrollIntoView would move the page too.
export function reveal(item, within) {
  const [inner, outer] = [item, within].map((part) => part.getBoundingClientRect());
  if (inner.top < outer.top + Math.min(30, outer.height / 4) || inner.bottom > outer.bottom) {
    within.scrollTop += inner.top - outer.top - (outer.height - inner.height) / 2;
  }
}

// Gives a function that shows `textOf(event)` beside a pointer or a tap on `target`.
export function tooltip(root) {
  const tip = element("div", { className: "wb-x-tip", role: "tooltip", hidden: true });
  root.append(tip);
  root.addEventListener("pointerdown", () => (tip.hidden = true), { capture: true });
  const show = (event, text) => {
    tip.hidden = !text;
    if (!text) return;
    tip.textContent = text;
    const frame = root.getBoundingClientRect();
    const x = Math.min(event.clientX - frame.left + 14, frame.width - tip.offsetWidth);
    const below = event.clientY + 18 + tip.offsetHeight < Math.min(innerHeight, frame.bottom);
    tip.style.left = `${Math.max(0, x)}px`;
    tip.style.top = `${event.clientY - frame.top + (below ? 18 : -tip.offsetHeight - 10)}px`;
  };
  return (target, textOf) => {
    target.onpointermove = target.onpointerdown = (event) => show(event, textOf(event));
    // A finger leaves as soon as it lifts, so its tip stays until the next tap.
    target.onpointerleave = (event) => event.pointerType !== "touch" && show(event, "");
  };
}

// Without HTTPS or localhost there is no clipboard object, and the selection is copied instead.
export function enableCopying() {
  if (document.documentElement.dataset.wbCopies) return;
  document.documentElement.dataset.wbCopies = "yes";
  document.addEventListener("click", ({ target }) => {
    if (!target.matches?.(".wb-copy")) return;
    const text = target.parentElement.querySelector("pre");
    const done = () => {
      target.textContent = "Copied";
      setTimeout(() => (target.textContent = "Copy"), COPIED_MS);
    };
    const select = () => {
      getSelection().selectAllChildren(text);
      if (document.execCommand("copy")) done();
    };
    if (navigator.clipboard) navigator.clipboard.writeText(text.textContent).then(done, select);
    else select();
  });
}
